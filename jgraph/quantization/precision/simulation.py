"""One simulation of a plan in which every quantizer has a switch, so that trying a change compiles nothing.

A switch is an amount `a` that blends a tensor's float values with its quantized ones: 0 is float, and 1 is quantized.
There are three ways to learn each quantizer's own error from it:

- `sweep` switches each on alone, which takes a pass over the samples for every one.
- `bisect` switches on groups, and halves the worst group again and again. A few passes find the few that dominate.
- `estimate` takes one backward pass for each sample, but compiles slowly. At `a = 0`, the gradient of a random ±1
  projection of the outputs with respect to `a` has a mean square equal to the quantizer's squared error.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jgraph import backends, ops
from jgraph.backends.xla.fusion import Store
from jgraph.ir import Graph, Node, Op
from jgraph.ir.graph import nested_nodes
from jgraph.ir.range_rules import Measured
from jgraph.ir.weights import QuantizedWeight
from jgraph.numerics import Format
from jgraph.numerics.arrays import Array, along, is_float
from jgraph.numerics.grids import nearest_value
from jgraph.ops.base import Elementwise
from jgraph.passes.draft import Draft
from jgraph.passes.fold_affine import output_channel_axis
from jgraph.passes.nested import with_weights_outside
from jgraph.progress import track
from jgraph.quantization.calibration.samples import Piece
from jgraph.quantization.emission.emitter import to_graph
from jgraph.quantization.placement.flow import is_mover
from jgraph.quantization.plan import Plan, Slot
from jgraph.quantization.precision.cost import has_integer_subgraphs
from jgraph.quantization.precision.judging import Judge, Score
from jgraph.quantization.precision.outputs import judged_tensors

# The samples of one call share its scratch memory, which takes about as long to get from the system as to use.
SAMPLES_IN_TURN = 8


class Quantizer(NamedTuple):
    """A layer's "weights" or all the activations in its "subgraphs", by node name, or an "activation", by its own."""

    kind: Literal["weights", "activation", "subgraphs"]
    name: str


class Blend(Store):
    """A float tensor, moved by `amount` toward its quantized form. At 1 it is exactly that, so ties stay ties.

    It is stored, since XLA would compute it anew for each tap of the convolution that reads it.
    """

    def __call__(self, exact: Array, quantized: Array, amount: Array) -> Array:  # type: ignore[override]
        return super().__call__((1 - amount) * exact + amount * jax.lax.stop_gradient(quantized))


@dataclass(frozen=True)
class RoundToGrid(Elementwise):
    """Fake-quant with bounds that count steps from zero, and with no gradient. It compiles to one loop."""

    format: Format
    ranges = Measured()

    def __call__(self, x: Array, inverse_scale: Array, scale: Array, least: Array, greatest: Array) -> Array:
        steps = jax.lax.mul(jax.lax.stop_gradient(x), inverse_scale)
        # Plain choices take half the time of `clip`. `Blend` brings back any NaN that they lose.
        for bound, is_inside in ((least, jax.lax.gt), (greatest, jax.lax.lt)):
            steps = jax.lax.select(is_inside(steps, bound), steps, jax.lax.broadcast(bound, steps.shape))
        return jax.lax.mul(nearest_value(steps, self.format), scale)


@dataclass(frozen=True)
class AddError(Elementwise):
    """A tensor plus `amount` times a fixed error, such as a weight's. If `stored`, it is computed once."""

    stored: bool = False
    ranges = Measured()

    def __call__(self, exact: Array, error: Array, amount: Array) -> Array:
        result = exact + amount * error.astype(exact.dtype)
        return jax.lax.optimization_barrier(result) if self.stored else result


@dataclass(frozen=True)
class Detach(Elementwise):
    """Saves tracing the gradients that `Blend` would stop anyway."""

    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)


class Simulation:
    """A plan's switchable simulation, scored by a judge.

    Attributes:
        quantizers: Those that can reach an output, in the order of the amounts that `scores` takes.
    """

    def __init__(self, plan: Plan, judge: Judge) -> None:
        self.judge = judge
        graph, switches = _Builder(plan).build(judged_tensors(judge.parts))
        self.quantizers = tuple(switches)
        self._switches = tuple(switches.values())
        self._program = judge.samples.lower(graph, keep=self._switches)  # Kept constants are not folded.
        self.is_differentiable = not _has_open_loop(graph)

    def scores(self, amounts: np.ndarray, quick: bool = False) -> list[Score]:
        """The judge's scores, with each quantizer switched on by its amount."""
        samples = self.judge.samples
        switches = dict(zip(self._switches, amounts.astype(np.float32)))
        params = {**self._program.params, **backends.replicate(switches, samples.device, samples.mesh)}
        return self.judge.scores(lambda piece: samples.run(self._program, piece, params), quick)

    def sweep(self) -> list[list[Score]]:
        """The scores with each quantizer alone switched on, which takes a pass over the samples for every one."""
        return [self.scores(amounts) for amounts in track(np.eye(len(self.quantizers)), "Sweeping")]

    def bisect(self, error: Callable[[Score], float], passes: int, negligible: float = 0.0) -> np.ndarray:
        """Each quantizer's error in each part, as [quantizer, part], from about so many quick passes.

        A group is halved only while its error in some part is above `negligible`. Its quantizers get even shares.
        """

        def measured(group: np.ndarray) -> np.ndarray:
            nonlocal passes
            passes -= 1
            return np.array([error(score) for score in self.scores(np.isin(numbers, group), quick=True)])

        numbers = np.arange(len(self.quantizers))
        is_weights = np.array([quantizer.kind == "weights" for quantizer in self.quantizers])
        groups = [(group, measured(group)) for group in (numbers[is_weights], numbers[~is_weights]) if group.size]
        while passes > 0:
            groups.sort(key=lambda item: item[1].max() if len(item[0]) > 1 else -1)
            group, whole = groups[-1]
            if len(group) == 1 or whole.max() <= negligible:
                break
            first, second = np.array_split(group, 2)
            part = measured(first)
            # Errors add up, so the second half has the rest. A small rest would be lost in the first's noise, though.
            rest = np.maximum(whole - part, 0) if part.sum() < whole.sum() / 2 else measured(second)
            groups[-1:] = [(first, part), (second, rest)]
        errors = np.zeros((len(numbers), len(self.judge.parts)))
        for group, whole in groups:
            errors[group] = whole / len(group)
        return errors

    def estimate(self, importance: Mapping[str, float]) -> np.ndarray:
        """Each quantizer's error energy, summed over some float tensors with a factor for each."""
        samples, program = self.judge.samples, self._program
        in_turn = samples.resizable and samples.mesh is None
        samples = samples.in_pieces(min(SAMPLES_IN_TURN, samples.piece or 1) if in_turn else 1)
        run = _compiled_gradient(program.key, self._switches, in_turn, samples.device, samples.mesh)
        amplitudes = {name: np.float32(factor**0.5) for name, factor in importance.items()}
        firsts = dict(zip(samples.numbers.tolist(), range(len(samples))))

        def squares(piece: Piece) -> Array:
            inputs = samples.place(program, piece)
            return run(program.params, inputs, amplitudes, np.uint32(firsts[piece.start]), piece.size)

        return np.array(list(samples.map(squares, "Weighing errors")), np.float64).sum(0)


def relative_errors(plan: Plan, judge: Judge, exact: bool = False) -> dict[Quantizer, float]:
    """The noise that each quantizer causes alone against the spread, averaged over the parts that have one."""
    spreads = {name: spread for name, spread in judge.spreads.items() if spread}
    simulation = Simulation(plan, judge) if spreads else None
    if simulation is None or not simulation.quantizers:
        return {}
    if exact or not simulation.is_differentiable:
        by_tensor = [{score.part.measured: score.noise for score in scores} for scores in simulation.sweep()]
        errors = [sum(noises[name] for name in spreads) for noises in by_tensor]
    else:
        errors = simulation.estimate({name: 1 / spread for name, spread in spreads.items()}).tolist()
    return {quantizer: error / len(spreads) for quantizer, error in zip(simulation.quantizers, errors)}


def with_weights_only(plan: Plan) -> Plan:
    """A plan to simulate, with no quantizer of activations."""
    return replace(plan, sites={}, readers={}, dynamic=frozenset(), bodies={})


def weight_errors(plan: Plan, judge: Judge) -> dict[str, float]:
    """The `relative_errors` of the weights alone, by layer."""
    errors = relative_errors(with_weights_only(plan), judge)
    return {quantizer.name: error for quantizer, error in errors.items()}


@functools.lru_cache(maxsize=8)
def _compiled_gradient(
    code: Any, switches: tuple[str, ...], in_turn: bool, device: Any, mesh: Any
) -> Callable[..., Array]:
    def squared_gradient(params: Any, inputs: Any, amplitudes: Mapping[str, Array], sample: Array) -> Array:
        def projection(amounts: Mapping[str, Array]) -> Array:
            outputs = code.apply({**params, **amounts}, inputs)
            total, first = jnp.float32(0), 0
            for name, amplitude in amplitudes.items():
                values = outputs[name].astype(np.float32).ravel()
                total += amplitude * jnp.sum(values * _signs(first, values.size, sample))
                first += values.size
            return total

        gradients = jax.grad(projection)({name: params[name] for name in switches})
        return jnp.square(jnp.nan_to_num(jnp.stack([gradients[name] for name in switches])))

    def total(params: Any, inputs: Any, amplitudes: Mapping[str, Array], first: Array, count: Array) -> Array:
        if not in_turn:
            return squared_gradient(params, inputs, amplitudes, first)

        def add(index: Array, sums: Array) -> Array:
            sample = jax.tree.map(lambda x: x[index][None], inputs)
            return sums + squared_gradient(params, sample, amplitudes, first + index.astype(np.uint32))

        return jax.lax.fori_loop(0, count, add, np.zeros(len(switches), np.float32))

    return backends.jit(total, device, mesh=mesh)


def _signs(first: int, count: int, sample: Array) -> Array:
    """Random signs times a row of a Hadamard matrix.

    Samples then look in orthogonal directions, which lowers the variance for an error that they all share.
    """
    fixed = jax.random.rademacher(jax.random.key(first), (count,), np.float32)
    columns = jnp.arange(first, first + count, dtype=np.uint32)
    return jnp.where(jax.lax.population_count(columns & sample) % 2, -fixed, fixed)


def _has_open_loop(graph: Graph) -> bool:
    """Whether there is a Loop, whose length may depend on the data. JAX has no backward pass for those."""
    return any(isinstance(node.op, ops.Loop) for node in nested_nodes(graph.nodes))


class _Builder:
    """Builds a plan's float graph with a `Blend` for each quantizer."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.graph = plan.graph
        self.draft = Draft.of(plan.graph)
        self.switches: dict[Quantizer, str] = {}
        # What the layers that read codes get in place of each tensor, and the quantizer that rounded it.
        self.blended: dict[str, str] = {}
        self.rounded_by: dict[str, Quantizer] = {}

    def build(self, outputs: tuple[str, ...]) -> tuple[Graph, dict[Quantizer, str]]:
        """The graph, and the name of the constant that is each quantizer's switch."""
        for name in (*self.graph.inputs, *self.graph.constants):
            if name in self.plan.sites:
                self._blend_site(name, name)
        for node in self.graph.nodes:
            self._visit(node)
        graph = self.draft.build(outputs)
        return graph, {quantizer: name for quantizer, name in self.switches.items() if name in graph.constants}

    def _visit(self, node: Node) -> None:
        plan = self.plan
        read = plan.readers.get(node.name, ())
        inputs = [self.blended[name] if index in read else name for index, name in enumerate(node.inputs)]
        if node.name in plan.dynamic:
            inputs[0] = self._blend_dynamic(node)
        # Moving codes rounds nothing.
        moves_codes = bool(read) and is_mover(self.graph, node)
        sites = [name for name in node.outputs if name in plan.sites]
        moved = [name for name in sites if moves_codes and plan.sites[name].group != name]
        # A tensor that no consumer sees in float keeps its name for its quantized values, as in the emitted graph.
        renamed = {name: self._like(name) for name in sites if name not in moved and plan.sites[name].exclusive}
        outputs = tuple(renamed.get(name, name) for name in node.outputs)
        for index in range(len(inputs)):
            if weight := plan.weights.get(Slot(node.name, index)):
                inputs[index] = self._blend_weight(node, index, weight)
        if has_integer_subgraphs(plan, node.name):
            self._blend_subgraphs(node, inputs, outputs)
        elif node.name in plan.corrections:
            self._append_corrected(replace(node, inputs=tuple(inputs), outputs=outputs))
        else:
            self.draft.append(replace(node, inputs=tuple(inputs), outputs=outputs))
        for name in sites:
            if name in moved:
                self.blended[name] = name
                self.rounded_by[name] = self.rounded_by[node.inputs[0]]
            else:
                self._blend_site(name, renamed.get(name, name))

    def _blend_site(self, name: str, exact: str) -> None:
        format, (scale, zero_point) = self.plan.sites[name].format, self.plan.parameters(name)
        grid = [1 / scale, scale, *(np.float32(bound) - zero_point.astype(np.float32) for bound in format.bounds)]
        # All integer formats round alike, and so share their compilation.
        op = RoundToGrid(format if format.is_float else Format())
        rounded = self._add(op, name, exact, *map(self._constant, grid))
        self.rounded_by[name] = Quantizer("activation", name)
        output = name if exact != name else self._like(name)
        self.blended[name] = self.draft.write(output, Blend(), exact, rounded, self._switch(self.rounded_by[name]))

    def _blend_dynamic(self, layer: Node) -> str:
        name = layer.inputs[0]
        rounded = self._add(self.plan.dynamic_quantizer(layer), name, self._add(Detach(), name, name))
        return self._add(Blend(), name, name, rounded, self._switch(Quantizer("activation", name)))

    def _blend_weight(self, layer: Node, index: int, weight: QuantizedWeight) -> str:
        name = layer.inputs[index]
        exact = self.graph.constants[name]
        # A tied table's codes are a transposed view, on which arithmetic is slow.
        rounded = replace(weight, codes=np.ascontiguousarray(weight.codes)).dequantize()
        # An error needs few digits, and bfloat16 halves its memory.
        error = np.subtract(rounded, exact, out=rounded).astype(ml_dtypes.bfloat16)
        switch = self._switch(Quantizer("weights", layer.name))
        if not isinstance(layer.op, ops.Conv):
            return self._add(AddError(stored=True), name, name, self._constant(error), switch)
        # The sum is taken in the order that convolution kernels read. XLA cancels the Transpose against their own.
        outputs, inputs, *taps = layer.op.weight_order(exact.ndim)
        order = (*taps, inputs, outputs)
        reordered = [self._constant(np.ascontiguousarray(x.transpose(order))) for x in (exact, error)]
        blended = self._add(AddError(stored=True), reordered[0], *reordered, switch)
        return self._add(ops.Transpose(tuple(np.argsort(order).tolist())), name, blended)

    def _blend_subgraphs(self, node: Node, inputs: list[str], outputs: tuple[str, ...]) -> None:
        """Runs an If, Loop or Scan twice: with its subgraphs in float, and as they are emitted."""
        exact, rounded = (tuple(map(self._like, node.outputs)) for _ in range(2))
        self.draft.append(replace(node, inputs=tuple(inputs), outputs=exact))
        bodies = [to_graph(self.plan.bodies[node.name, index]) for index in range(len(node.op.subgraphs))]
        emitted = with_weights_outside(self.draft, node, bodies)
        self.draft.append(replace(emitted, name=self.draft.fresh(node.name), outputs=rounded))
        for name, before, after in zip(outputs, exact, rounded):
            if is_float(self.draft.descriptors[name].dtype):
                self.draft.write(name, Blend(), before, after, self._switch(Quantizer("subgraphs", node.name)))
            else:
                self.draft.write(name, ops.Identity(), before)

    def _append_corrected(self, layer: Node) -> None:
        """Adds a layer with its bias corrections. Each comes and goes with the error that it cancels."""
        correction, original = self.plan.corrections[layer.name], self.graph.node(layer.name)
        ndim = self.graph.descriptors[original.output].ndim
        shifts = {Quantizer("weights", layer.name): correction.for_weights}
        if layer.name in self.plan.readers:
            shifts[self.rounded_by[original.inputs[0]]] = correction.for_input
        result = self.draft.append(replace(layer, outputs=(self._like(layer.output),))).output
        for quantizer, shift in shifts.items():
            error = self._constant(along(shift, output_channel_axis(layer, ndim), ndim))
            result = self._add(AddError(), result, result, error, self._switch(quantizer))
        self.draft.write(layer.output, ops.Identity(), result)

    def _switch(self, quantizer: Quantizer) -> str:
        if quantizer not in self.switches:
            self.switches[quantizer] = self.draft.constant(np.float32(0), self.draft.fresh("switch"))
        return self.switches[quantizer]

    def _constant(self, value: np.ndarray) -> str:
        value = np.asarray(value).view()
        value.flags.writeable = False  # So that the builder makes no copy.
        return self.draft.constant(value)

    def _like(self, tensor: str) -> str:
        """A new tensor with the shape and type of another."""
        return self.draft.describe("simulated", self.draft.descriptors[tensor])

    def _add(self, op: Op, like: str, *inputs: str) -> str:
        return self.draft.write(self._like(like), op, *inputs)
