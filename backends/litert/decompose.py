"""Rewrites of the float graph, before quantizers are placed, into ops that have integer kernels.

A microcontroller's file must be integer throughout, so norms, GELU and recurrent layers are taken apart for it. Their
inner tensors then get ranges from the data like any others.
"""

import math

import numpy as np

from jgraph import ops
from jgraph.formats.tflite.writing import decomposition, einsum, unrolling
from jgraph.formats.tflite.writing.expansion import Expansion, Rules, expand
from jgraph.ir import Graph
from jgraph.numerics.arrays import is_float

# tanh(u) is 2 * sigmoid(2 * u) - 1, so GELU's tanh form is x * sigmoid(x * (LINEAR + CUBIC * x²)).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def _whole_image_pool(e: Expansion, op: ops.AveragePool, x: str) -> str | None:
    """An average pool's result must keep its input's scale. A mean gets its own, which is much finer."""
    descriptor = e.descriptor(x)
    sizes = tuple(descriptor.dims[axis] for axis in op.spatial_axes(descriptor.ndim))
    if sizes != tuple(op.kernel_shape) or np.any(op.window(descriptor.shape, op.kernel_shape).padding):
        return None
    return e.finish(ops.GlobalAveragePool(layout=op.layout), x)


def _divide(e: Expansion, op: ops.Div, a: str, b: str) -> str | None:
    divisor = e.value(b)
    if divisor is None or not is_float(divisor.dtype) or not divisor.all():
        return None
    return e.finish(ops.Mul(), a, np.asarray(1 / divisor))


def _divide_in_integers(e: Expansion, op: ops.Div, a: str, b: str) -> str | None:
    root = e.builder.producer(b)
    if root and isinstance(root.op, ops.Sqrt):
        return e.finish(ops.Mul(), a, e(ops.Pow(), root.inputs[0], -0.5))
    return _divide(e, op, a, b)


def _reciprocal(e: Expansion, op: ops.Reciprocal, x: str) -> str | None:
    root = e.builder.producer(x)
    return e.finish(ops.Pow(), root.inputs[0], -0.5) if root and isinstance(root.op, ops.Sqrt) else None


def _gelu(e: Expansion, op: ops.Gelu, x: str) -> str:
    """The tanh form, which is within 0.0005 of the exact one."""
    slope = e(ops.Add(), e(ops.Mul(), e(ops.Mul(), x, x), GELU_CUBIC), GELU_LINEAR)
    return e.finish(ops.Mul(), x, e(ops.Sigmoid(), e(ops.Mul(), x, slope)))


def _batch_norm(e: Expansion, op: ops.BatchNormalization, x: str, *statistics: str) -> object:
    """A depthwise convolution has a scale for each channel, where a Mul's constant has one for all."""
    scale, bias, mean, variance = (e.value(name) for name in statistics)
    ndim = e.descriptor(x).ndim
    if ndim not in (3, 4) or scale is None or bias is None or mean is None or variance is None:
        return decomposition.RULES[ops.BatchNormalization](e, op, x, *statistics)
    conv = ops.Conv(layout=op.layout, group=scale.size)
    factors = scale / np.sqrt(variance + np.float32(op.epsilon))
    weight = factors.reshape([-1 if axis == conv.weight_order(ndim)[0] else 1 for axis in range(ndim)])
    return e.finish(conv, x, weight, bias - mean * factors)


def _negate(e: Expansion, op: ops.Neg, x: str) -> str:
    return e.finish(ops.Mul(), x, -1)


_LITERT_RULES: Rules = {ops.AveragePool: _whole_image_pool, ops.Div: _divide, ops.Einsum: einsum.as_matmul}

_AS_IN_FLOAT_FILES = (
    *(ops.LayerNormalization, ops.RMSNormalization, ops.InstanceNormalization, ops.GroupNormalization),
    *(ops.Pow, ops.Max, ops.Min, ops.Gemm, ops.Selu, ops.Celu, ops.Elu, ops.ReduceL1, ops.ReduceSumSquare),
)
_MICRO_RULES: Rules = {
    **_LITERT_RULES,
    **{op: decomposition.RULES[op] for op in _AS_IN_FLOAT_FILES},
    **{op: unrolling.RULES[op] for op in (ops.RNN, ops.GRU, ops.LSTM, ops.Scan)},
    ops.Div: _divide_in_integers,
    ops.Reciprocal: _reciprocal,
    ops.Gelu: _gelu,
    ops.BatchNormalization: _batch_norm,
    ops.Neg: _negate,
}


def for_litert(graph: Graph) -> Graph:
    """A float graph with the ops replaced that LiteRT runs better in another form."""
    return _expand_if_needed(graph, _LITERT_RULES)


def for_micro(graph: Graph) -> Graph:
    """A float graph with every op replaced that integer kernels can compute only in parts."""
    return _expand_if_needed(graph, _MICRO_RULES)


def without_missing_operators(graph: Graph) -> Graph:
    """A graph, float or quantized, without the float GELU that tflite-micro lacks."""
    return _expand_if_needed(graph, {ops.Gelu: _gelu})


def _expand_if_needed(graph: Graph, rules: Rules) -> Graph:
    return expand(graph, rules) if any(type(node.op) in rules for node in graph.nodes) else graph
