"""Convolutions and matrix products."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jgraph.ir import Op
from jgraph.ir.range_rules import Measured
from jgraph.numerics.arrays import Array
from jgraph.ops.base import check_float, check_same_dtype
from jgraph.ops.windows import Windowed


@dataclass(frozen=True, kw_only=True)
class Conv(Windowed):
    """A convolution of any rank. Weights are [out, in / group, ...], or [..., in / group, out] with channels last."""

    group: int = 1
    ranges = Measured()

    def __call__(self, x: Array, weight: Array, bias: Array = None) -> Array:
        check_float(x, weight, bias)
        if x.ndim != weight.ndim:
            raise ValueError("the input and the weights must have the same rank")
        spatial = self.spatial_axes(x.ndim)
        data_axes = (0, self.channel_axis % x.ndim, *spatial)
        weight_axes = self.weight_order(x.ndim)
        outputs, inputs, *kernel = (weight.shape[axis] for axis in weight_axes)
        if x.shape[self.channel_axis] != inputs * self.group:
            raise ValueError(f"the weights need {inputs * self.group} input channels, {self.layout.replace('_', ' ')}")
        window = self.window(x.shape, kernel)
        y = jax.lax.conv_general_dilated(
            x,
            weight,
            window.strides,
            window.padding,
            rhs_dilation=window.dilations,
            dimension_numbers=jax.lax.ConvDimensionNumbers(data_axes, weight_axes, data_axes),
            feature_group_count=self.group,
        )
        if bias is None:
            return y
        if bias.shape != (outputs,):
            raise ValueError(f"the bias must have shape [{outputs}]")
        return y + jnp.expand_dims(bias, (0, *spatial))

    def weight_order(self, ndim: int) -> tuple[int, ...]:
        """The weight's axes in the order output channels, input channels, kernel."""
        return tuple(range(ndim)) if self.layout == "channels_first" else (ndim - 1, ndim - 2, *range(ndim - 2))

    def weight_axis(self, index: int, ndim: int) -> int | None:
        return self.weight_order(ndim)[0] if index == 1 else None


@dataclass(frozen=True)
class Gemm(Op):
    """A dense layer on a matrix: `x @ weight + bias`, or with the weight transposed."""

    transB: bool = False
    ranges = Measured()

    def __call__(self, x: Array, weight: Array, bias: Array = None) -> Array:
        check_same_dtype(x, weight, bias)
        if x.ndim != 2 or weight.ndim != 2:
            raise ValueError("it multiplies matrices; flatten first")
        y = jnp.matmul(x, weight.T if self.transB else weight)
        return y if bias is None else y + jnp.broadcast_to(bias, y.shape)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0 and axis == 0

    def weight_axis(self, index: int, ndim: int) -> int | None:
        return {0: 0, 1: 0 if self.transB else 1}.get(index)


@dataclass(frozen=True)
class MatMul(Op):
    """NumPy's matrix product, which broadcasts leading axes."""

    ranges = Measured()

    def __call__(self, a: Array, b: Array) -> Array:
        check_same_dtype(a, b)
        return jnp.matmul(a, b)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        ndim = inputs[index].ndim
        return ndim > 1 and axis != ndim - 1 - index

    def weight_axis(self, index: int, ndim: int) -> int | None:
        return ndim - 2 + index if ndim > 1 else None
