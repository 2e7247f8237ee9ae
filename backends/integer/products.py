"""Sums of products of codes, exact in int32 at any length.

An input is multiplied as int8, with its zero point left in. `ZeroPointOffset` is what takes that out again, and is
computed ahead where the weights and the zero point are constants. Sums wrap around at 2^31, as the runtime's do.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jgraph import ops
from jgraph.backends.xla.convolution import product, signed
from jgraph.backends.xla.kernels import direct_kernel, recast
from jgraph.ir import Op
from jgraph.ir.range_rules import NotQuantized
from jgraph.numerics.arrays import Array, namespace

# Up to this many products of two int8 values, every partial sum is an integer that float32 holds.
MOST_FLOAT_TERMS = 2**24 // 128**2


def centred(codes: np.ndarray, zero_point: np.ndarray) -> np.ndarray | None:
    """Weights less their zero points, if int8 holds them. That saves summing the inputs as well."""
    if codes.dtype == np.int8 and not zero_point.any():
        return codes
    steps = codes.astype(np.int16) - zero_point.astype(np.int16)
    return steps.astype(np.int8) if steps.min(initial=0) >= -128 and steps.max(initial=0) <= 127 else None


@dataclass(frozen=True, kw_only=True)
class ConvSums(ops.Conv):
    """A convolution with channels last, whose padding holds the input's zero point."""

    def __call__(self, x: Array, weight: Array, x_zero_point: Array, zero_point: Array = None) -> Array:  # type: ignore[override]
        kernel = direct_kernel(recast(self, ops.Conv, ops.Conv), weight.shape, on_codes=True)
        multiply = functools.partial(kernel.accumulate, signed(x), fill=signed(x_zero_point))
        return _sums(multiply, weight, zero_point, 1 if self.group == 1 else weight.shape[-1])


@dataclass(frozen=True)
class MatMulSums(Op):
    """A matrix product of codes, less the share of `b`'s zero point if it has one."""

    ranges = NotQuantized()

    def __call__(self, a: Array, b: Array, zero_point: Array = None) -> Array:
        def multiply(b: Array) -> Array:
            if b.ndim == 2:
                return product(signed(a), b)
            dtype = np.float32 if a.shape[-1] <= MOST_FLOAT_TERMS else np.int32
            return jnp.matmul(signed(a).astype(dtype), b.astype(dtype))

        return _sums(multiply, b, zero_point, 1 if b.ndim > 1 else len(b))


def _sums(multiply: Callable[[Array], Array], weight: Array, zero_point: Array, columns: int) -> Array:
    """The products with `weight - zero_point`. The zero point's share is a product with `columns` columns of ones."""
    sums = multiply(signed(weight)).astype(np.int32)
    if zero_point is None:
        return sums
    ones = jnp.ones((*weight.shape[:-1], columns), np.int8)
    return sums - multiply(ones).astype(np.int32) * signed(zero_point).astype(np.int32)


@dataclass(frozen=True)
class ZeroPointOffset(Op):
    """What the input's zero point adds to each sum over these axes of the weight, negated."""

    axes: tuple[int, ...]
    ranges = NotQuantized()

    def __call__(self, weight: Array, x_zero_point: Array, zero_point: Array = None) -> Array:
        total = namespace(weight).sum(signed(weight), self.axes, np.int32)
        if zero_point is not None:
            total = total - math.prod(weight.shape[axis] for axis in self.axes) * signed(zero_point).astype(np.int32)
        return -total * signed(x_zero_point).astype(np.int32)
