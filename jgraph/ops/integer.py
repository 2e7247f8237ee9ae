"""Products of codes, summed exactly in int32. Zero points are per tensor, or per row, column or output channel."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jgraph.ir import Op
from jgraph.ir.range_rules import NotQuantized
from jgraph.numerics.arrays import Array, along
from jgraph.ops.linear import Conv, Convolution


class MatMulInteger(Op):
    """`(a - a_zero_point) @ (b - b_zero_point)` for 8-bit codes, in int32."""

    ranges = NotQuantized()

    def __call__(self, a: Array, b: Array, a_zero_point: Array = None, b_zero_point: Array = None) -> Array:
        return jnp.matmul(_centre(a, a_zero_point, -2), _centre(b, b_zero_point, -1))

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0 and axis < inputs[0].ndim - 1


@dataclass(frozen=True, kw_only=True)
class ConvInteger(Convolution):
    """A `Conv` of 8-bit codes less their zero points, in int32."""

    ranges = NotQuantized()

    def __call__(self, x: Array, weight: Array, x_zero_point: Array = None, weight_zero_point: Array = None) -> Array:
        weight = _centre(weight, weight_zero_point, self.weight_order(weight.ndim)[0])
        return self.convolve(_centre(x, x_zero_point, 0), weight)

    def convolve(self, x: Array, weight: Array) -> Array:
        """The sums of products of int32 values."""
        return Conv(**vars(self)).convolve(x, weight)


def _centre(codes: Array, zero_point: Array, axis: int) -> Array:
    if codes.dtype not in (np.int8, np.uint8):
        raise TypeError("it needs 8-bit codes")
    if zero_point is None:
        return codes.astype(np.int32)
    spread = along(zero_point, axis, codes.ndim) if zero_point.ndim == 1 else zero_point
    return codes.astype(np.int32) - spread.astype(np.int32)
