"""Ops that turn real values into codes and back. Their parameters are laid out as `Quantization` describes."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jgraph import numerics
from jgraph.ir import Op
from jgraph.ir.range_rules import NotQuantized
from jgraph.numerics import Quantization
from jgraph.numerics.arrays import Array, divide_exactly, is_float
from jgraph.ops.base import check_float, check_same_dtype


@dataclass(frozen=True)
class Affine(Op):
    """An op whose inputs are a tensor, a scale and a zero point. The zero point's dtype is that of the codes."""

    axis: int = 1
    block_size: int = 0
    ranges = NotQuantized()

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        per_channel_elsewhere = not self.block_size and axis != self.axis % inputs[0].ndim
        return index == 0 and (inputs[1].size == 1 or per_channel_elsewhere)

    def quantization(self, inputs: Sequence[Array]) -> Quantization | None:
        _, scale, zero_point = inputs
        if scale is None or zero_point is None:
            return None
        return Quantization(scale, zero_point, self.axis, self.block_size)


@dataclass(frozen=True)
class Quantize(Affine):
    """Real values to codes: ONNX's QuantizeLinear."""

    def __call__(self, x: Array, scale: Array, zero_point: Array) -> Array:
        check_float(x)
        return numerics.quantize(x, scale, zero_point, zero_point.dtype, axis=self.axis, block_size=self.block_size)


@dataclass(frozen=True)
class Dequantize(Affine):
    """Codes to real values of the scale's dtype: ONNX's DequantizeLinear."""

    def __call__(self, codes: Array, scale: Array, zero_point: Array) -> Array:
        if is_float(codes.dtype):
            raise TypeError("it needs codes, and these values are not quantized")
        check_same_dtype(codes, zero_point)
        values = numerics.dequantize(codes, scale, zero_point, axis=self.axis, block_size=self.block_size)
        return values.astype(scale.dtype)


@dataclass(frozen=True)
class FakeQuant(Affine):
    """Quantize and Dequantize in one, with a straight-through gradient."""

    def __call__(self, x: Array, scale: Array, zero_point: Array) -> Array:
        check_float(x)
        values = numerics.fake_quant(x, scale, zero_point, zero_point.dtype, axis=self.axis, block_size=self.block_size)
        return values.astype(x.dtype)

    def quantization(self, inputs: Sequence[Array]) -> Quantization | None:
        return None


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
