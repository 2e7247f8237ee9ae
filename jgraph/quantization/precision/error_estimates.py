"""Each quantizer's share of the output error.

Every quantizer's error `e` is added to the float graph as `a * e`. At `a = 0`, the gradient of a random ±1 projection
of the outputs with respect to `a` has a mean square equal to the squared output error that the quantizer causes by
itself, to first order. So one backward pass for each sample weighs all quantizers at once.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jgraph import backends, ops
from jgraph.data import Batch
from jgraph.ir import Graph, GraphBuilder, Node, Op, QuantizedWeight
from jgraph.ir.range_rules import Measured
from jgraph.numerics.arrays import Array, is_float
from jgraph.ops.base import Elementwise
from jgraph.passes.fold_affine import output_channel_axis
from jgraph.quantization.calibration.samples import Samples
from jgraph.quantization.placement.flow import is_mover
from jgraph.quantization.plan import Plan, Slot

# Enough to rank the quantizers.
WEIGHED_SAMPLES = 32
# The samples of one call share its scratch memory, which takes about as long to get from the system as to use.
SAMPLES_IN_TURN = 8


class Source(NamedTuple):
    """A quantizer: a layer's "weights", by node name, or an "activation", by tensor name."""

    kind: str
    name: str


@dataclass(frozen=True)
class Blend(Elementwise):
    """A float tensor, moved by `amount` toward its quantized form."""

    ranges = Measured()

    def __call__(self, exact: Array, quantized: Array, amount: Array) -> Array:
        return exact + amount * jax.lax.stop_gradient(quantized - exact)


@dataclass(frozen=True)
class Detach(Elementwise):
    """Spares the tracing of gradients that `Blend` would stop anyway."""

    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)


def estimate_errors(plan: Plan, samples: Samples, exact: bool = False) -> dict[Source, float]:
    """The noise-to-signal ratio that each quantizer causes alone, averaged over the float outputs.

    With `exact`, each is switched on in turn and measured, which takes a pass over the data for every one.
    """
    graph, amounts = _Blender(plan).run()
    if not amounts or not graph.outputs:
        return {}
    # A dynamic range depends on the whole batch, so both methods must take the same ones.
    program, samples = samples.lower(graph), samples.in_pieces(1) if plan.dynamic else samples
    errors = (_sweep if exact else _backward)(program, tuple(amounts.values()), samples)
    return dict(zip(amounts, errors.tolist()))


def _backward(program: backends.Program, amounts: tuple[str, ...], samples: Samples) -> np.ndarray:
    in_turn = (samples.piece or 1) > 1 and samples.mesh is None
    samples = samples.in_pieces(SAMPLES_IN_TURN if in_turn else 1)
    run = _compiled_gradient(program.key, amounts, in_turn, samples.device, samples.mesh)
    weights = dict.fromkeys(program.key.outputs, np.float32(1))

    def one(batch: Batch) -> Any:
        return run(program.params, samples.place(program, batch), weights, np.uint32(batch.start), batch.size)

    # Several outputs count alike whatever their scale, which takes a first pass to learn.
    for _ in range(1 + (len(weights) > 1)):
        squares, powers = np.zeros(len(amounts)), dict.fromkeys(weights, 0.0)
        for square, power in samples.map(one, "Weighing errors"):
            squares += np.asarray(square)
            powers = {name: total + float(power[name]) for name, total in powers.items()}
        signal = sum(float(weights[name]) ** 2 * power for name, power in powers.items())
        weights = {name: np.float32(power**-0.5 if power else 0) for name, power in powers.items()}
    return squares / (signal or 1)


def _sweep(program: backends.Program, amounts: tuple[str, ...], samples: Samples) -> np.ndarray:
    one = backends.replicate(np.float32(1), samples.device, samples.mesh)

    def powers(batch: Batch) -> np.ndarray:
        """For each output, its own power and then that of each quantizer's error."""
        exact = samples.run(program, batch)
        found = (samples.run(program, batch, {**program.params, amount: one}) for amount in amounts)
        parts = chain([exact.values()], ([outputs[name] - x for name, x in exact.items()] for outputs in found))
        return np.array([[np.square(x, dtype=np.float64).sum() for x in values] for values in parts])

    totals = np.sum(list(samples.map(powers, "Sweeping")), axis=0)
    totals = totals[:, totals[0] > 0]
    return (totals[1:] / totals[0]).sum(1) / max(totals.shape[1], 1)


@functools.lru_cache(maxsize=8)
def _compiled_gradient(
    code: Any, amounts: tuple[str, ...], in_turn: bool, device: Any, mesh: Any
) -> Callable[..., Any]:
    def gradient(params: Mapping[str, Array], inputs: Any, weights: Mapping[str, Array], sample: Array) -> Any:
        outputs, pull_back = jax.vjp(lambda a: code.apply({**params, **a}, inputs), {a: params[a] for a in amounts})
        signs, first = {}, 0
        for name, y in outputs.items():
            signs[name], first = (
                (_signs(first, y.size, sample) * weights[name]).astype(y.dtype).reshape(y.shape),
                first + y.size,
            )
        gradients = pull_back(signs)[0]
        powers = {name: jnp.square(y.astype(np.float32)).sum() for name, y in outputs.items()}
        return jnp.square(jnp.nan_to_num(jnp.stack([gradients[name] for name in amounts]))), powers

    def total(params: Any, inputs: Any, weights: Mapping[str, Array], first: Array, count: Array) -> Any:
        def add(index: Array, sums: Any) -> Any:
            sample = jax.tree.map(lambda x: x[index][None], inputs)
            return jax.tree.map(jnp.add, sums, gradient(params, sample, weights, first + index.astype(np.uint32)))

        zeros = np.zeros(len(amounts), np.float32), dict.fromkeys(weights, np.float32(0))
        return jax.lax.fori_loop(0, count, add, zeros) if in_turn else gradient(params, inputs, weights, first)

    return backends.jit(total, device, mesh=mesh)


def _signs(first: int, count: int, sample: Array) -> Array:
    """Random signs times a row of a Hadamard matrix. Samples then look in orthogonal directions, which lowers the
    variance for an error that they all share."""
    fixed = jax.random.rademacher(jax.random.key(first), (count,))
    columns = jnp.arange(first, first + count, dtype=np.uint32)
    return jnp.where(jax.lax.population_count(columns & sample) % 2, -fixed, fixed)


class _Blender:
    """Builds the float graph with a `Blend` for each quantizer."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.graph = plan, plan.graph
        self.builder = GraphBuilder.like(plan.graph)
        self.amounts: dict[Source, str] = {}
        self.blended: dict[str, str] = {}
        # The quantizer that rounded each tensor's values.
        self.sources: dict[str, Source] = {}

    def run(self) -> tuple[Graph, dict[Source, str]]:
        for name in (*self.graph.inputs, *self.graph.constants):
            self._blend_activation(name)
        for node in self.graph.nodes:
            self._visit(node)
        floats = [name for name in self.graph.outputs if is_float(self.graph.descriptors[name].dtype)]
        if not floats:
            return replace(self.graph, outputs=()), {}
        graph = self.builder.build([self._seen(name, False) for name in dict.fromkeys(floats)])
        return graph, {source: name for source, name in self.amounts.items() if name in graph.constants}

    def _seen(self, name: str, reads_codes: bool) -> str:
        is_blended = name in self.blended and (
            reads_codes or (name in self.plan.sites and self.plan.sites[name].exclusive)
        )
        return self.blended[name] if is_blended else name

    def _visit(self, node: Node) -> None:
        plan = self.plan
        if node.name in plan.dynamic and node.inputs[0] not in self.blended:
            codes = self.builder.add_node(ops.DynamicQuantize(), self._add(Detach(), node.inputs[0])).outputs
            self._blend(Source("activation", node.inputs[0]), node.inputs[0], self._add(ops.Dequantize(), *codes))
        read = (0,) if node.name in plan.dynamic else plan.readers.get(node.name, ())
        inputs = [self._seen(name, index in read) for index, name in enumerate(node.inputs)]
        weights = {
            i: plan.weights[Slot(node.name, i)] for i in range(len(inputs)) if Slot(node.name, i) in plan.weights
        }
        if not weights:
            self.builder.append(replace(node, inputs=tuple(inputs)))
        else:
            self._blend_weights(node, inputs, weights)
        for name in node.outputs:
            # Moving codes rounds nothing.
            if name in plan.sites and plan.sites[name].group != name and is_mover(self.graph, node) and read:
                self.sources[name] = self.sources[node.inputs[0]]
            else:
                self._blend_activation(name)

    def _blend_weights(self, node: Node, inputs: list[str], weights: Mapping[int, QuantizedWeight]) -> None:
        others = [weights[i].dequantize() if i in weights else self._detached(x) for i, x in enumerate(inputs)]
        exact, rounded = (
            list(self.builder.add_node(node.op, *operands, name=self.builder.fresh(f"{node.name}/{kind}")).outputs)
            for kind, operands in (("exact", inputs), ("rounded", others))
        )
        if correction := self.plan.corrections.get(node.name):
            ndim = self.graph.descriptors[node.output].ndim
            shape = (-1,) + (1,) * (ndim - 1 - output_channel_axis(node, ndim))
            rounded[0] = self._add(ops.Add(), rounded[0], correction.for_weights.reshape(shape))
            if node.name in self.plan.readers:
                # This part cancels some of the input's error, so it comes and goes with that error.
                amount = self._amount(self.sources[node.inputs[0]])
                shift = self._add(ops.Mul(), correction.for_input.reshape(shape), amount)
                exact[0] = self._add(ops.Add(), exact[0], shift)
        for name, before, after in zip(node.outputs, exact, rounded):
            if is_float(self.graph.descriptors[name].dtype):
                self.builder.add(Blend(), before, after, self._amount(Source("weights", node.name)), output=name)
            else:
                self.builder.add(ops.Identity(), before, output=name)

    def _detached(self, name: str) -> str:
        is_live = name and name not in self.graph.constants and is_float(self.builder.descriptors[name].dtype)
        return self._add(Detach(), name) if is_live else name

    def _blend_activation(self, name: str) -> None:
        if name in self.plan.sites:
            rounded = self._add(ops.FakeQuant(), self._detached(name), *self.plan.parameters(name))
            self._blend(Source("activation", name), name, rounded)

    def _blend(self, source: Source, exact: str, rounded: str) -> None:
        self.sources[exact] = source
        self.blended[exact] = self._add(Blend(), exact, rounded, self._amount(source))

    def _amount(self, source: Source) -> str:
        if source not in self.amounts:
            self.amounts[source] = self.builder.constant(np.float32(0), self.builder.fresh("amount"))
        return self.amounts[source]

    def _add(self, op: Op, *inputs: Any) -> str:
        return self.builder.add(op, *inputs)
