"""Quantization-aware training."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jgraph import backends
from jgraph.analysis.evaluation import check_comparable
from jgraph.analysis.trainable import Trainable, Values
from jgraph.data import Batch
from jgraph.errors import DataError, GraphError, RecipeError
from jgraph.ir import Graph
from jgraph.ir.report import Report
from jgraph.numerics.arrays import Array, is_float
from jgraph.passes.masks import masked_tensors
from jgraph.progress import track
from jgraph.quantization.samples import Samples

# Adam's peak step for each kind of value, in the units of `Trainable`.
RATES = {"codes": 1e-2, "scales": 5e-4, "biases": 2e-2}
SHUFFLED_BATCHES = 32
CHECKS = 10


def finetune(
    graph: Graph,
    data: Any,
    *,
    reference: Graph | None = None,
    loss: Callable[[Any, Any], Array] | None = None,
    labels: Any = None,
    steps: int = 500,
    learning_rate: float = 1.0,
    optimizer: optax.GradientTransformation | None = None,
    seed: int = 0,
    device: Any = None,
    mesh: Any = None,
) -> Graph:
    """Trains a quantized graph's weights, biases and scales, and returns it as it did best on held-out samples.

    Args:
        graph: The quantized graph.
        data: Training samples, of which an eighth are held out.
        reference: The float graph, whose outputs are the targets.
        loss: `loss(outputs, targets)`, a JAX function that gives one number. The targets are the reference's outputs,
            or the labels if there is no reference. By default it is the squared error.
        steps: How many batches to train on.
        learning_rate: A factor on the default rates.
        optimizer: In place of Adam with a cosine decay. Its updates are multiplied by the default rates.
    """
    if reference is None and loss is None:
        raise RecipeError("finetune needs the float graph as reference=, or a loss= of the outputs and labels.")
    if not graph.weights:
        raise GraphError("finetune trains a graph with quantized weights. Call jg.quantize first.")
    if steps < 1:
        raise RecipeError(f"steps must be at least 1, not {steps}.")
    if reference is not None:
        check_comparable(graph, reference)
    samples = Samples.of(reference or graph, data, device, mesh, labels)
    fitted, held_out = samples.split()
    optimizer = optimizer or optax.adam(optax.warmup_cosine_decay_schedule(0.1, 1, steps // 20, steps + 1))
    trainer = _Trainer(graph, reference, loss or _squared_error, optimizer, learning_rate, samples)
    values = best = backends.replicate(trainer.model.start(), device, mesh)
    state = optimizer.init(values)
    first = least = trainer.mean_loss(values, held_out or fitted)
    batches = _shuffled(graph, fitted, np.random.default_rng(seed), mix=reference is not None)
    for step, batch in enumerate(track(itertools.islice(batches, steps), "Training", steps), 1):
        values, state = trainer.step(values, state, batch)
        if step * CHECKS % steps < CHECKS and (found := trainer.mean_loss(values, held_out or fitted)) < least:
            best, least = values, found
    where = "held-out" if held_out else "the training"
    note = f"Trained for {steps} steps: the loss on {where} samples went from {first:.4g} to {least:.4g}."
    trained = trainer.model.to_graph(best)
    return replace(trained, report=graph.report and _updated(graph.report, trained, note))


class _Trainer:
    def __init__(
        self,
        graph: Graph,
        reference: Graph | None,
        loss: Callable[[Any, Any], Array],
        optimizer: optax.GradientTransformation,
        learning_rate: float,
        samples: Samples,
    ) -> None:
        self.samples, device, mesh = samples, samples.device, samples.mesh
        self.model = Trainable(graph, device, mesh)
        self.teacher = reference and backends.compile(reference, outputs=graph.outputs, device=device, mesh=mesh)

        def objective(values: Values, params: Any, inputs: Any, targets: Any) -> Array:
            outputs = self.model.apply(values, params, inputs)
            return jnp.mean(loss(outputs if len(outputs) > 1 else outputs[graph.outputs[0]], targets))

        def update(values: Values, state: Any, *batch: Any) -> tuple[Values, Any]:
            gradients = jax.tree.map(jnp.nan_to_num, jax.grad(objective)(values, *batch))
            updates, state = optimizer.update(gradients, state, values)
            scaled = {kind: optax.tree.scale(learning_rate * rate, updates[kind]) for kind, rate in RATES.items()}
            return optax.apply_updates(values, scaled), state

        self._objective, self._update = (backends.jit(function, device, mesh=mesh) for function in (objective, update))

    def step(self, values: Values, state: Any, batch: Batch) -> tuple[Values, Any]:
        return jax.block_until_ready(self._update(values, state, *self._arguments(batch)))

    def mean_loss(self, values: Values, samples: Samples) -> float:
        losses = [
            float(self._objective(values, *self._arguments(batch))) * batch.size for batch in samples.read("Checking")
        ]
        return sum(losses) / len(samples)

    def _arguments(self, batch: Batch) -> tuple[Any, Any, Any]:
        if self.teacher:
            targets = self.teacher(batch.inputs)
        elif batch.labels is None:
            raise DataError("a loss without a reference needs labels.")
        else:
            # A short batch was filled up by repeating its samples.
            rows = np.arange(len(next(iter(batch.inputs.values())))) % batch.size
            labels = batch.labels[rows] if len(batch.labels) == batch.size else batch.labels
            targets = backends.place(labels, self.samples.device, self.samples.mesh)
        return self.model.program.params, self.samples.place(self.model.program, batch), targets


def _squared_error(outputs: Any, targets: Any) -> Array:
    """The noise-to-signal ratio, so that several outputs count alike."""
    pairs = [(y, x) for y, x in zip(*map(jax.tree.leaves, (outputs, targets))) if is_float(y.dtype)]
    return sum(jnp.square(y - x).mean() / (jnp.square(x).mean() + 1e-12) for y, x in pairs) / len(pairs)


def _shuffled(graph: Graph, samples: Samples, random: np.random.Generator, mix: bool) -> Iterator[Batch]:
    """Batches without end, in a random order, from a buffer of fixed size.

    With `mix`, each is blended with another. The reference can label any input, so this is more data for free.
    """
    masked = masked_tensors(graph)
    mix = mix and all(is_float(graph.descriptors[name].dtype) and name not in masked for name in graph.inputs)
    stream = itertools.chain.from_iterable(samples.read("Reading") for _ in itertools.count())
    buffer = list(itertools.islice(stream, SHUFFLED_BATCHES))
    for fresh in stream:
        index, other = random.integers(len(buffer), size=2)
        batch, buffer[index] = buffer[index], fresh
        partner = buffer[other].inputs
        if mix and all(x.shape == partner[name].shape for name, x in batch.inputs.items()):
            # Weights whose squares add up to 1 keep the inputs' variance.
            angle = random.uniform(0, np.pi / 4)
            blend = {name: _blend(x, partner[name], angle) for name, x in batch.inputs.items()}
            batch = replace(batch, inputs=blend)
        yield batch


def _blend(x: np.ndarray, other: np.ndarray, angle: float) -> np.ndarray:
    mean = x.mean(dtype=np.float32)
    mixed = mean + float(np.cos(angle)) * (x - mean) + float(np.sin(angle)) * (other - other.mean(dtype=np.float32))
    return np.clip(mixed, x.min(), x.max()).astype(x.dtype)


def _updated(report: Report, graph: Graph, note: str) -> Report:
    """The report with the trained scales, and without the SQNR from before training."""
    tensors = []
    for record in report.tensors:
        codes = graph.descriptors.get(f"{record.name}/codes")
        growth = codes.quantization.scale.item() / record.scale if codes and codes.quantization else 1
        tensors.append(replace(record, low=record.low * growth, high=record.high * growth, scale=record.scale * growth))
    return replace(report, tensors=tuple(tensors), sqnr={}, steps=(*report.steps, note))
