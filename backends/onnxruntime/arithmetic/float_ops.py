"""The ops that ONNX Runtime leaves in float between integer ones, with its order of steps and sums."""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jgraph import ops
from jgraph.backends.integer.rounding import divide, fused, rounded, sum_in_order
from jgraph.backends.onnxruntime.arithmetic import floats
from jgraph.backends.xla.kernels import MOST_TAPS, MOST_THIN_TERMS, recast
from jgraph.backends.xla.slices import shifted_slices
from jgraph.ir import Graph, Node, Op
from jgraph.ir.range_rules import Measured
from jgraph.numerics.arrays import Array, namespace
from jgraph.ops.base import Elementwise

# How many terms the runtime sums before it adds them to the result: in 1×1 convolutions, and with constant weights.
POINTWISE_TERMS = 128
PACKED_TERMS = 256
UNROLLED_TERMS = 16

_ELEMENTWISE = (ops.Mul, ops.Div, ops.Sigmoid, ops.Silu, ops.HardSigmoid, ops.HardSwish, ops.LeakyRelu)


def is_stepwise(op: Op) -> bool:
    """Whether `Stepwise` knows an elementwise op."""
    return type(op) in _ELEMENTWISE or op == ops.Gelu()


def in_runtime_order(graph: Graph, node: Node, constant_weight: bool) -> Op:
    """A float node's op as the runtime computes it, or the op itself where that is not known."""
    op, result = node.op, graph.descriptors[node.output]
    if result.dtype != np.float32:
        return op
    if is_stepwise(op):
        return Stepwise(op)
    match op:
        case ops.Softmax() if op.axis % result.ndim == result.ndim - 1:
            return OrderedSoftmax()
        case ops.LayerNormalization() if op.axis % result.ndim == result.ndim - 1:
            return OrderedLayerNormalization(op.epsilon)
        case ops.GlobalAveragePool():
            return OrderedGlobalAveragePool(layout=op.layout)
        case ops.MatMul() | ops.Gemm() if all(graph.descriptors[name].ndim > 1 for name in node.inputs[:2]):
            return OrderedProduct(getattr(op, "transB", False), constant_weight)
        case ops.Conv() if constant_weight:
            shape = graph.descriptors[node.inputs[1]].shape
            outputs, inputs, *kernel = (shape[axis] for axis in op.weight_order(len(shape)))
            if op.group == 1 or (inputs == 1 and outputs == op.group and math.prod(kernel) <= MOST_TAPS):
                return recast(op, OrderedConv, ops.Conv)
    return op


@dataclass(frozen=True)
class Stepwise(Elementwise):
    """An elementwise op whose result is a float32 of its own, and is not fused into the next sum."""

    op: Op
    ranges = Measured()

    def __call__(self, x: Array, other: Array = None) -> Array:
        match op := self.op:
            case ops.Mul():
                return rounded(x * other)
            case ops.Div():
                return divide(x, other)
            case ops.Sigmoid():
                return floats.sigmoid(x)
            case ops.Silu():
                return rounded(x * floats.sigmoid(x))
            case ops.HardSigmoid():
                return floats.hard_sigmoid(x, op.alpha, op.beta)
            case ops.HardSwish():
                return rounded(x * floats.hard_sigmoid(x, 1 / 6, 0.5))
            case ops.LeakyRelu():
                return namespace(x).where(x < 0, x * np.float32(op.alpha), x)
        return floats.gelu(x)


class OrderedSoftmax(Op):
    """A softmax along the last axis."""

    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        return floats.softmax(x)


@dataclass(frozen=True)
class OrderedLayerNormalization(Op):
    """A layer normalization along the last axis."""

    epsilon: float
    ranges = Measured()

    def __call__(self, x: Array, scale: Array, bias: Array = None) -> Array:
        return floats.layer_normalization(x, scale, bias, self.epsilon)


@dataclass(frozen=True, kw_only=True)
class OrderedGlobalAveragePool(ops.GlobalAveragePool):
    """With channels last."""

    def __call__(self, x: Array) -> Array:
        positions = jnp.moveaxis(x.reshape(len(x), -1, x.shape[-1]), 1, 0)
        mean = divide(sum_in_order(positions, 0)[0], np.float32(len(positions)))
        return jnp.expand_dims(mean, self.spatial_axes(x.ndim))


@dataclass(frozen=True)
class OrderedProduct(Op):
    """A MatMul or Gemm. XLA sums each short run of terms from first to last, as the runtime does."""

    transB: bool
    packed: bool
    ranges = Measured()

    def __call__(self, a: Array, b: Array, bias: Array = None) -> Array:
        b = b.T if self.transB else b
        # A computed `b` is copied in panels of 128 × 128 values, whose width is a power of two from 16 to 128.
        width = min(max(2 ** math.ceil(math.log2(max(b.shape[-1], 1))), 16), 128)
        run = PACKED_TERMS if self.packed else 128 * 128 // width
        parts = [a[..., at : at + run] @ b[..., at : at + run, :] for at in range(0, max(a.shape[-1], 1), run)]
        return functools.reduce(jnp.add, parts if bias is None else [bias, *parts])


@dataclass(frozen=True, kw_only=True)
class OrderedConv(ops.Conv):
    """With channels last. Blocks of input channels are summed apart, tap by tap, and the bias comes last."""

    def __call__(self, x: Array, weight: Array, bias: Array = None) -> Array:
        slices = shifted_slices(x, self.window(x.shape, weight.shape[:-2]))
        inputs, lanes = weight.shape[-2], floats.vector_lanes()
        weight = weight.reshape(len(slices), inputs, -1)
        if self.group > 1:
            return self.add_bias(floats.fused_sum(zip(slices, weight[:, 0])), bias)
        if inputs < lanes and inputs * len(slices) <= MOST_THIN_TERMS:
            planes = ([part[..., channel, None] for part in slices] for channel in range(inputs))
            sums = (floats.fused_sum(zip(parts, weight[:, channel])) for channel, parts in enumerate(planes))
            return self.add_bias(functools.reduce(jnp.add, sums), bias)
        if inputs < lanes:
            size = 1
        elif len(slices) > 1 or any(self.pads):
            size = lanes
        else:
            size = min(inputs, POINTWISE_TERMS)
        patches = jnp.stack([part.reshape(-1, inputs).T for part in slices])
        y = _sum_blocks(patches, weight, size)
        return self.add_bias(y.reshape(*slices[0].shape[:-1], -1), bias)


def _sum_blocks(patches: Array, weights: Array, size: int) -> Array:
    """The product of two arrays [taps, channels, n] as loops, because XLA's own orders its terms by the shapes."""
    zeros = jnp.zeros((patches.shape[-1], weights.shape[-1]), np.float32)
    channels = weights.shape[1]

    def add_term(total: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
        return fused(term[0][:, None], term[1], total), None

    def add_block(total: Array, first: Array) -> tuple[Array, None]:
        # A last, short block starts early and zeroes what it repeats, since padding would copy all the weights.
        start = jnp.minimum(first, channels - size)
        rows, columns = (jax.lax.dynamic_slice_in_dim(x, start, size, 1) for x in (patches, weights))
        rows = jnp.where(np.arange(size)[:, None] < first - start, 0, rows)
        block = jax.lax.collapse(rows, 0, 2), jax.lax.collapse(columns, 0, 2)
        return total + jax.lax.scan(add_term, zeros, block, unroll=UNROLLED_TERMS)[0], None

    return jax.lax.scan(add_block, zeros, np.arange(0, channels, size))[0]
