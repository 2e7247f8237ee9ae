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
from jgraph.data import Batch
from jgraph.errors import DataError, GraphError, RecipeError
from jgraph.ir import Graph
from jgraph.ir.report import Report
from jgraph.numerics.arrays import Array, is_float
from jgraph.progress import track
from jgraph.quantization.calibration.samples import Samples
from jgraph.training.augmentation import Augmenter
from jgraph.training.model import Trainable, Values

# Adam's peak step for each kind of value, in the units of `Trainable`, times the root of the number of steps. That is
# how far noise alone moves a value, and a code that it moves by half a step flips for nothing.
RATES = {"codes": 0.2, "scales": 3e-3, "biases": 0.15}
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
        learning_rate: A factor on the default rates, which fall with the root of `steps`.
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
    trainer = _Trainer(graph, reference, loss or _squared_error, optimizer, learning_rate / steps**0.5, samples)
    values = best = backends.replicate(trainer.model.start(), device, mesh)
    state = optimizer.init(values)
    first = least = trainer.mean_loss(values, held_out or fitted)
    batches = _shuffled(fitted, Augmenter(reference) if reference else None, np.random.default_rng(seed))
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


def _shuffled(samples: Samples, augment: Augmenter | None, random: np.random.Generator) -> Iterator[Batch]:
    """Batches without end, in a random order, from a buffer of fixed size."""
    stream = itertools.chain.from_iterable(samples.read("Reading") for _ in itertools.count())
    buffer = list(itertools.islice(stream, SHUFFLED_BATCHES))
    for fresh in stream:
        index, other = random.integers(len(buffer), size=2)
        batch, buffer[index] = buffer[index], fresh
        yield augment(batch, buffer[other], random) if augment else batch


def _updated(report: Report, graph: Graph, note: str) -> Report:
    """The report with the trained scales, and without the SQNR from before training."""
    tensors = []
    for record in report.tensors:
        codes = graph.descriptors.get(f"{record.name}/codes")
        growth = codes.quantization.scale.item() / record.scale if codes and codes.quantization else 1
        tensors.append(replace(record, low=record.low * growth, high=record.high * growth, scale=record.scale * growth))
    return replace(report, tensors=tuple(tensors), sqnr={}, steps=(*report.steps, note))
