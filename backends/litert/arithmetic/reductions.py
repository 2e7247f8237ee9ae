"""Means, sums and average pools of codes."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jgraph import ops
from jgraph.backends.integer.rounding import rounded
from jgraph.backends.litert.arithmetic.fixed_point import Multiplier
from jgraph.backends.litert.arithmetic.kernel import Kernel
from jgraph.backends.litert.arithmetic.rescale import RealRescale
from jgraph.backends.xla.kernels import recast
from jgraph.ir.range_rules import NotQuantized
from jgraph.numerics.arrays import Array
from jgraph.ops.reductions import Reduce


def mean_or_sum(k: Kernel) -> None:
    """MEAN and SUM."""
    op, x, output = k.op, k.grid(0), k.output
    if isinstance(op, ops.GlobalAveragePool):
        op = ops.ReduceMean(op.spatial_axes(k.graph.descriptors[k.codes(0)].ndim))
    assert isinstance(op, Reduce)
    attributes = (op.axes, op.keepdims, isinstance(op, ops.ReduceMean))
    if k.library == "xnnpack":
        ratio = x.scale / output.scale
        k.finish_with_codes(k.add(FloatReduce(*attributes), k.codes(0), x.zero_point, ratio, output.zero_point))
    elif k.library == "builtin" and isinstance(op, ops.ReduceSum):
        k.finish(k.add(RealRescale(), k.add(op, k.centred(0)), x.scale / output.scale))
    else:
        multiplier = Multiplier.of(np.float64(x.scale) / np.float64(output.scale))
        k.finish(k.add(FixedReduce(*attributes), k.codes(0), x.zero_point, *multiplier))


def average_pool(k: Kernel) -> None:
    """AVERAGE_POOL_2D, whose output has the scale of its input."""
    k.finish_with_codes(k.add(recast(k.op, CodeAveragePool, ops.AveragePool), k.codes(0)))


@dataclass(frozen=True)
class CodeReduce(Reduce):
    """The sum or the mean of codes. How many there are is known only from the shape that it is called with."""

    is_mean: bool = False
    ranges = NotQuantized()

    def total(self, codes: Array) -> tuple[Array, int]:
        """The sums of the codes, and how many each one has."""
        axes = range(codes.ndim) if self.axes is None else self.axes
        sums = jnp.sum(codes, tuple(axes), np.int32, keepdims=self.keepdims)
        return sums, math.prod(codes.shape[axis] for axis in axes)


class FloatReduce(CodeReduce):
    """XNNPACK's, which gives codes as whole floats."""

    def __call__(self, codes: Array, zero_point: Array, ratio: Array, output_zero_point: Array) -> Array:  # type: ignore[override]
        sums, count = self.total(codes)
        factor = rounded(ratio * (np.float32(1) / np.float32(count))) if self.is_mean else ratio
        offset = output_zero_point.astype(np.float32) - rounded(count * zero_point.astype(np.float32) * factor)
        return jnp.rint(rounded(sums.astype(np.float32) * factor) + offset)


class FixedReduce(CodeReduce):
    """The builtin one, which gives steps from zero. A mean divides the multiplier by the count."""

    def __call__(self, codes: Array, zero_point: Array, fraction: Array, exponent: Array) -> Array:  # type: ignore[override]
        sums, count = self.total(codes)
        if self.is_mean:
            bits = jnp.minimum(count.bit_length() - 1, 31 + exponent)
            with jax.enable_x64(True):
                fraction = ((jnp.asarray(fraction, np.int64) << bits.astype(np.int64)) // count).astype(np.int32)
            exponent = exponent - bits
        return Multiplier(fraction, exponent).apply(sums - count * zero_point.astype(np.int32))


@dataclass(frozen=True)
class CodeAveragePool(ops.AveragePool):
    """The mean of the codes in each window, as int32 with ties away from zero."""

    def __call__(self, codes: Array) -> Array:
        sums = self.reduce(codes.astype(np.int32), np.zeros((), np.int32), jax.lax.add)
        counts = self.counts(codes.shape).astype(np.int32)
        return jnp.sign(sums) * ((abs(sums) + counts // 2) // counts)
