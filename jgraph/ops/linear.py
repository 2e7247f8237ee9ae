"""Convolutions and matrix products."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jgraph.ir import Op
from jgraph.ir.range_rules import Measured
from jgraph.numerics.arrays import Array, along
from jgraph.ops.base import check_float, check_same_dtype
from jgraph.ops.windows import Windowed


@dataclass(frozen=True, kw_only=True)
class Convolution(Windowed):
    """What a convolution and its transpose share."""

    group: int = 1

    def weight_order(self, ndim: int) -> tuple[int, ...]:
        """The weight's axes in the order that they have with channels first."""
        return tuple(range(ndim)) if self.layout == "channels_first" else (ndim - 1, ndim - 2, *range(ndim - 2))

    def add_bias(self, y: Array, bias: Array) -> Array:
        if bias is None:
            return y
        if bias.shape != (y.shape[self.channel_axis],):
            raise ValueError(f"the bias must have shape [{y.shape[self.channel_axis]}]")
        return y + along(bias, self.channel_axis, y.ndim)


class Conv(Convolution):
    """A convolution of any rank. Weights are [out, in / group, ...], or [..., in / group, out] with channels last."""

    ranges = Measured()

    def __call__(self, x: Array, weight: Array, bias: Array = None) -> Array:
        check_float(x, weight, bias)
        return self.add_bias(self.convolve(x, weight), bias)

    def convolve(self, x: Array, weight: Array) -> Array:
        if x.ndim != weight.ndim:
            raise ValueError("the input and the weights must have the same rank")
        spatial = self.spatial_axes(x.ndim)
        data_axes = (0, self.channel_axis % x.ndim, *spatial)
        weight_axes = self.weight_order(x.ndim)
        _, inputs, *kernel = (weight.shape[axis] for axis in weight_axes)
        if x.shape[self.channel_axis] != inputs * self.group:
            raise ValueError(f"the weights need {inputs * self.group} input channels, {self.layout.replace('_', ' ')}")
        window = self.window(x.shape, kernel)
        return jax.lax.conv_general_dilated(
            x,
            weight,
            window.strides,
            window.padding,
            rhs_dilation=window.dilations,
            dimension_numbers=jax.lax.ConvDimensionNumbers(data_axes, weight_axes, data_axes),
            feature_group_count=self.group,
        )

    def weight_axis(self, index: int, ndim: int) -> int | None:
        return self.weight_order(ndim)[0] if index == 1 else None


@dataclass(frozen=True, kw_only=True)
class ConvTranspose(Convolution):
    """The transpose of `Conv`. Weights are [in, out / group, ...], or [..., out / group, in] with channels last."""

    output_padding: tuple[int, ...] = ()
    output_shape: tuple[int, ...] = ()
    ranges = Measured()

    def __call__(self, x: Array, weight: Array, bias: Array = None) -> Array:
        check_float(x, weight, bias)
        spatial = self.spatial_axes(x.ndim)
        weight = weight.transpose(self.weight_order(x.ndim))
        inputs, outputs, *kernel = weight.shape
        if x.shape[self.channel_axis] != inputs:
            raise ValueError(f"the weights need {inputs} input channels, {self.layout.replace('_', ' ')}")
        # The same as a convolution of the spread-out input with mirrored weights, whose channel axes swap per group.
        weight = weight.reshape(self.group, -1, outputs, *kernel).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(self.group * outputs, -1, *kernel), tuple(range(2, x.ndim)))
        window = self.window(x.shape, kernel)
        margins = [(size - 1) * dilation for size, dilation in zip(kernel, window.dilations)]
        data_axes = (0, self.channel_axis % x.ndim, *spatial)
        y = jax.lax.conv_general_dilated(
            x,
            weight,
            (1,) * len(kernel),
            [(margin - before, margin - after) for margin, (before, after) in zip(margins, window.padding)],
            lhs_dilation=window.strides,
            rhs_dilation=window.dilations,
            dimension_numbers=jax.lax.ConvDimensionNumbers(data_axes, tuple(range(x.ndim)), data_axes),
            feature_group_count=self.group,
        )
        return self.add_bias(y, bias)

    def fit(self, axis: int, size: int, pads: tuple[int, int], reach: int, stride: int) -> tuple[int, int, int]:
        """Here the padding is what is cut off the full output; it is negative where the output is extended."""
        extra = self.output_padding[axis] if self.output_padding else 0
        full = (size - 1) * stride + reach + extra
        before, after = pads
        if self.output_shape or self.auto_pad.startswith("SAME"):
            total = full - (self.output_shape[axis] if self.output_shape else min(size * stride, full))
            before = max(total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        return before, after - extra, full - before - after

    def weight_axis(self, index: int, ndim: int) -> int | None:
        """With groups no axis runs along the output channels. The input channels' axis at least tells groups apart."""
        return self.weight_order(ndim)[1 if self.group == 1 else 0] if index == 1 else None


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


@dataclass(frozen=True)
class Einsum(Op):
    """Sums of products, written in NumPy's notation, such as "bij,jk->bik"."""

    equation: str
    ranges = Measured()

    def __call__(self, first: Array, *rest: Array) -> Array:
        check_same_dtype(first, *rest)
        return jnp.einsum(self.equation.replace(" ", ""), first, *rest).astype(first.dtype)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        labels = self.labels(index, inputs[index].ndim)
        return labels[axis] in self.terms[-1] and (labels[axis] == "." or labels.count(labels[axis]) == 1)

    def weight_axis(self, index: int, ndim: int) -> int | None:
        """The last axis that only this operand gives to the output, where two operands are contracted."""
        if len(self.terms) != 3 or ndim < 2:
            return None
        labels, other, output = self.labels(index, ndim), self.terms[1 - index], self.terms[-1]
        own = [axis for axis, label in enumerate(labels) if label in output and label not in other]
        return own[-1] if own and set(labels) - set(output) else None

    @property
    def terms(self) -> list[str]:
        """Each operand's subscripts and then the output's, with one dot for an ellipsis."""
        operands, arrow, output = self.equation.replace(" ", "").replace("...", ".").partition("->")
        implied = "." + "".join(label for label in operands if label.isalpha() and operands.count(label) == 1)
        return [*operands.split(","), output if arrow else implied]

    def labels(self, index: int, ndim: int) -> str:
        """An operand's subscript for each of its axes, with a dot for each axis under the ellipsis."""
        term = self.terms[index]
        return term.replace(".", "." * (ndim - len(term) + 1))
