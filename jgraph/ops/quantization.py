"""Ops that turn real values into codes and back. Their parameters are laid out as `Quantization` describes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from jgraph import numerics
from jgraph.ir import Op
from jgraph.ir.range_rules import NotQuantized
from jgraph.numerics import Format, Quantization
from jgraph.numerics.arrays import Array, divide_exactly, is_float
from jgraph.numerics.formats import ScaleType
from jgraph.numerics.grids import pass_gradient
from jgraph.ops.base import check_float, check_same_dtype


@dataclass(frozen=True)
class Affine(Op):
    """An op whose inputs are a tensor, a scale and a zero point. The zero point's dtype is that of the codes.

    Attributes:
        axis: The axis that the scales or the blocks lie along.
        block_size: How many values share a scale; 0 for no blocks.
        format: The name of the codes' format, such as "int3" or "nf4", if it is not that of their dtype.
        scale_type: What values the scales keep to. It matters to training and to sizes, and not to the arithmetic.
    """

    axis: int = 1
    block_size: int = 0
    format: str = ""
    scale_type: ScaleType = "float32"
    ranges = NotQuantized()

    @classmethod
    def of(cls, format: Format, axis: int = 1, block_size: int = 0) -> Self:
        """The op for codes of this format."""
        return cls(axis, block_size, "" if format.name == format.dtype else format.name, format.scale_type)

    def code_format(self, dtype: DTypeLike) -> Format:
        """The format of this op's codes, which are stored as `dtype`."""
        return replace(Format.of(self.format or dtype).stored_as(dtype), scale_type=self.scale_type)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        per_channel_elsewhere = not self.block_size and axis != self.axis % inputs[0].ndim
        return index == 0 and (inputs[1].size == 1 or per_channel_elsewhere)

    def quantization(self, inputs: Sequence[Array]) -> Quantization | None:
        _, scale, zero_point = inputs
        if scale is None or zero_point is None:
            return None
        is_plain = not self.format and self.scale_type == "float32"
        format = None if is_plain else self.code_format(zero_point.dtype)
        return Quantization(scale, zero_point, self.axis, self.block_size, format)


@dataclass(frozen=True)
class Quantize(Affine):
    """Real values to codes, `clip(round(x / scale) + zero_point)`: ONNX's QuantizeLinear."""

    def __call__(self, x: Array, scale: Array, zero_point: Array) -> Array:
        check_float(x)
        format = self.code_format(zero_point.dtype)
        return numerics.quantize(x, scale, zero_point, format, axis=self.axis, block_size=self.block_size)


@dataclass(frozen=True)
class Dequantize(Affine):
    """Codes to real values of the scale's dtype, `(codes - zero_point) * scale`: ONNX's DequantizeLinear."""

    def __call__(self, codes: Array, scale: Array, zero_point: Array) -> Array:
        if is_float(codes.dtype):
            raise TypeError("it needs codes, and these values are not quantized")
        check_same_dtype(codes, zero_point)
        format = self.format or None
        values = numerics.dequantize(codes, scale, zero_point, format, axis=self.axis, block_size=self.block_size)
        return values.astype(scale.dtype)


@dataclass(frozen=True)
class FakeQuant(Affine):
    """Quantize and Dequantize in one, with a straight-through gradient."""

    def __call__(self, x: Array, scale: Array, zero_point: Array) -> Array:
        check_float(x)
        format = self.code_format(zero_point.dtype)
        values = numerics.fake_quant(x, scale, zero_point, format, axis=self.axis, block_size=self.block_size)
        return values.astype(x.dtype)

    def quantization(self, inputs: Sequence[Array]) -> Quantization | None:
        return None


@dataclass(frozen=True)
class DynamicFakeQuant(Op):
    """Rounds real values to a format, with scales that it takes from those values. The gradient passes through.

    Attributes:
        format: The format's name.
        symmetric: Whether zero sits in the middle of the codes.
        scale_type: What values the scales may take.
        per: What has a scale of its own: the whole tensor, each sample (along the first axis), each token (all of
            `axis`), or each block along `axis`.
        axis: The axis of the channels.
        block_size: The length of a block.
    """

    format: str = "uint8"
    symmetric: bool = False
    scale_type: ScaleType = "float32"
    per: Literal["tensor", "sample", "token", "block"] = "tensor"
    axis: int = -1
    block_size: int = 32
    ranges = NotQuantized()

    @property
    def code_format(self) -> Format:
        return replace(Format.of(self.format), symmetric=self.symmetric, scale_type=self.scale_type)

    def __call__(self, x: Array) -> Array:
        check_float(x)
        if self.block_size < 1:
            raise ValueError("its block size must be positive")
        if not x.size:
            return x
        axis, block_size = None, 0
        if self.per == "sample":
            axis = 0
        elif self.per != "tensor":
            axis, length = self.axis, x.shape[self.axis]
            block_size = length if self.per == "token" else min(self.block_size, length)
        fixed, format = jax.lax.stop_gradient(jnp.asarray(x, np.float32)), self.code_format
        scale, zero_point = numerics.fit_parameters(fixed, format, axis=axis, block_size=block_size)
        rounded = numerics.fake_quant(fixed, scale, zero_point, format, axis=axis, block_size=block_size)
        return pass_gradient(x, rounded.astype(x.dtype))

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        # Float8 scales are relative to the largest in the whole tensor.
        if self.per == "tensor" or self.scale_type == "float8":
            return False
        return axis == 0 if self.per == "sample" else axis != self.axis % inputs[0].ndim


@dataclass(frozen=True)
class DynamicQuantize(Op):
    """uint8 codes, scale and zero point from the range of the whole batch: ONNX's DynamicQuantizeLinear."""

    ranges = NotQuantized()

    def __call__(self, x: Array) -> tuple[Array, Array, Array]:
        check_float(x)
        scale, zero_point = dynamic_parameters(x)
        return numerics.quantize(x, scale, zero_point, "uint8"), scale, zero_point


def dynamic_parameters(x: Array) -> tuple[Array, Array]:
    """The uint8 scale and zero point of a whole tensor, in ONNX Runtime's float32 arithmetic."""
    low, high = numerics.min_max(x, x.ndim)
    low, high = jnp.minimum(low, 0), jnp.maximum(high, 0)
    scale = jnp.where(high == low, np.float32(1), divide_exactly(high - low, np.float32(255)))
    return scale, numerics.quantize(-low, scale, 0, "uint8")


@dataclass(frozen=True)
class MinMax(Op):
    """One (minimum, maximum) pair per item, over the last `axes` axes. An item with a NaN gives NaN."""

    axes: int = 3
    ranges = NotQuantized()

    def __call__(self, x: Array) -> Array:
        if x.ndim < self.axes:
            raise ValueError(f"it reduces the last {self.axes} axes")
        return numerics.min_max(x, self.axes)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return axis < inputs[0].ndim - self.axes
