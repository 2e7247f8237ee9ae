"""Turns the quantizers that a model's code holds into Quantize, Dequantize and integer weights.

While a model is translated, an activation's quantizer is a FakeQuant node, and a quantized weight is a float constant
that stands in for its codes, so that layers are recovered and named around it as around any weight. `with_codes` puts
the codes in at the end.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jgraph import numerics, ops
from jgraph.frontends.jaxpr.emitter import Emitter, NoOpError, Value
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.ir.evaluator import fold
from jgraph.numerics import Format
from jgraph.passes.pairs import to_pairs

# The ops that rearrange a weight on its way to a layer. A Gather with fixed indices takes one layer from a stack.
WEIGHT_MOVERS = (ops.Identity, ops.Transpose, ops.Reshape, ops.Slice, ops.Gather)


@dataclass(frozen=True, eq=False)
class Codes:
    """A quantized constant. The scale and the zero point have the codes' shape, so that they move as the codes do."""

    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    format: Format

    def map(self, move: Callable[[np.ndarray], np.ndarray]) -> "Codes":
        return Codes(move(self.codes), move(self.scale), move(self.zero_point), self.format)


def fake_quant(e: Emitter, x: Value, scale: Value, zero_point: Value, format: Format) -> Value:
    """A call of `jg.numerics.fake_quant`. With scales that depend on the inputs, it has no op."""
    if not (e.is_constant(scale) and e.is_constant(zero_point)):
        raise NoOpError
    scales, zero_points = e.bake(scale.name), e.bake(zero_point.name)
    stored = zero_points.astype(format.storage)
    if (stored.astype(np.float32) != zero_points).any():
        raise NoOpError  # A learned zero point may lie between two codes.
    if not e.is_constant(x):
        return quantized_activation(e, x, scales, stored, format)
    codes = numerics.quantize(e.bake(x.name), scales, stored, format)
    return replace(quantized_constant(e, x.name, codes, scales, stored, format), shape=x.shape)


def quantized_activation(e: Emitter, x: Value, scale: np.ndarray, zero_point: np.ndarray, format: Format) -> Value:
    """`x` rounded to a format, with one scale or one for each channel."""
    scale, zero_point = np.broadcast_arrays(scale.astype(np.float32), zero_point)
    scale, zero_point, axis, block_size = _compact(scale, zero_point)
    if block_size or e.dtype(x) != np.float32 or not (scale > 0).all():
        raise NoOpError
    op = ops.FakeQuant.of(format, axis % x.ndim if scale.ndim else 1)
    result = Value.of(e.emit(op, e.full(x), scale.copy(), zero_point.copy()), x.shape)
    e.meanings["quantized", result.name] = None
    return result


def quantized_constant(
    e: Emitter, source: str, codes: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, format: Format
) -> Value:
    """The stand-in for these codes, named after the largest weight that the tensor `source` was computed from."""
    codes, scale, zero_point = np.broadcast_arrays(codes, scale.astype(np.float32), zero_point)
    found = Codes(codes, scale, zero_point, format)
    origin = max(e.weights_behind(source), key=lambda name: (e.builder.constants[name].size, name), default="constant")
    values = numerics.dequantize(codes, scale, zero_point, format)
    name = e.builder.constant(values, e.builder.fresh(f"{origin}_quantized"))
    e.weights.add(name)
    e.meanings["quantized", name] = found
    return Value.of(name, values.shape)


def with_codes(e: Emitter, graph: Graph) -> Graph:
    """The traced graph with codes for each stand-in, and a Quantize and a Dequantize for each FakeQuant."""
    pending = {name: found for name in graph.constants if (found := e.meanings.get(("quantized", name)))}
    if not pending:
        return to_pairs(graph)
    constants = {name: value for name, value in graph.constants.items() if name not in pending}
    builder = GraphBuilder.like(replace(graph, constants=constants))
    for node in graph.nodes:
        # Runtimes look for a Dequantize right before the layer, so the codes are what gets rearranged.
        is_fixed = node.input(0) in pending and all(name in constants for name in node.inputs[1:] if name)
        if is_fixed and isinstance(node.op, WEIGHT_MOVERS) and node.output not in graph.outputs:
            pending[node.output] = _moved(pending[node.inputs[0]], node, constants)
            continue
        for name in node.inputs:
            if name in pending and name not in builder:
                _dequantize(builder, name, pending[name])
        builder.append(node)
    return to_pairs(builder.build(graph.outputs))


def _moved(codes: Codes, node: Node, constants: dict[str, np.ndarray]) -> Codes:
    settings = [constants.get(name) for name in node.inputs[1:]]
    # The op moves positions, since it need not know the codes' type.
    positions = fold(node.op, [np.arange(codes.codes.size).reshape(codes.codes.shape), *settings])[0]
    return codes.map(lambda array: array.ravel()[positions])


def _dequantize(builder: GraphBuilder, name: str, found: Codes) -> None:
    scale, zero_point, axis, block_size = _compact(found.scale, found.zero_point)
    parts = {"codes": found.codes, "scale": scale, "zero_point": zero_point}
    inputs = [builder.constant(value.copy(), builder.fresh(f"{name}/{role}")) for role, value in parts.items()]
    op = ops.Dequantize.of(found.format, axis % found.codes.ndim if scale.ndim else 1, block_size)
    builder.add(op, *inputs, name=builder.fresh(f"{name}/dequantize"), output=name)


def _compact(scale: np.ndarray, zero_point: np.ndarray) -> tuple[np.ndarray, np.ndarray, int, int]:
    """The fewest scales and zero points that spread to these, their axis counted from the end, and their block size."""
    # Along each axis, the length of the runs in which neither changes.
    runs = {}
    for axis in range(-scale.ndim, 0):
        changes = (np.diff(scale, axis=axis) != 0) | (np.diff(zero_point.astype(np.float32), axis=axis) != 0)
        starts = 1 + np.flatnonzero(np.moveaxis(changes, axis, 0).any(axis=tuple(range(1, scale.ndim))))
        runs[axis] = int(np.gcd.reduce(starts)) or scale.shape[axis]
    varying = [axis for axis, run in runs.items() if run < scale.shape[axis]]
    if len(varying) <= 1:
        index = tuple(slice(None) if axis in varying else 0 for axis in runs)
        return np.asarray(scale[index]), np.asarray(zero_point[index]), varying[0] if varying else -1, 0
    axis = max(runs, key=runs.__getitem__)
    firsts = np.arange(0, scale.shape[axis], runs[axis])
    return scale.take(firsts, axis), zero_point.take(firsts, axis), axis, runs[axis]
