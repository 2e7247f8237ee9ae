"""Scales and zero points: how they come from a range, and how they spread over a tensor."""

from dataclasses import dataclass

import numpy as np

from jgraph.errors import RecipeError
from jgraph.numerics.arrays import Array, namespace
from jgraph.numerics.formats import Format

# XLA flushes subnormal numbers to zero, and a bias's scale is the product of two scales.
SMALLEST_SCALE = 2.0**-60


@dataclass(frozen=True, eq=False)
class Quantization:
    """The map `real = (code - zero_point) * scale`, in ONNX's representation.

    The scale is a scalar (per tensor), a vector along `axis` (per channel), or has the tensor's rank with one entry
    for every `block_size` values along `axis` (per block). The zero point has its shape, and the codes' dtype.
    """

    scale: np.ndarray
    zero_point: np.ndarray
    axis: int = 1
    block_size: int = 0

    @property
    def format(self) -> Format:
        return Format.of(self.zero_point.dtype)

    def __repr__(self) -> str:
        if self.scale.size == 1:
            return f"Quantization({self.format}, scale={self.scale.item():.6g}, zero_point={self.zero_point.item():g})"
        spread = f"blocks of {self.block_size}" if self.block_size else "per channel"
        return f"Quantization({self.format}, {self.scale.size} scales, {spread} along axis {self.axis})"


def scale_and_zero_point(low: Array, high: Array, format: Format | str = "uint8") -> tuple[np.ndarray, np.ndarray]:
    """The parameters that cover [low, high], widened to hold zero exactly. Arrays of bounds give arrays.

    >>> scale, zero_point = scale_and_zero_point(-5, 15, "uint8")
    >>> round(float(scale) * 255), int(zero_point)
    (20, 64)
    """
    format = Format.of(format)
    low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
    if not (np.isfinite(low) & np.isfinite(high) & (low <= high)).all():
        raise RecipeError(f"a range must be finite, with its minimum first; got ({low}, {high}).")
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    high = np.where(low == high, 1.0, high)
    least, greatest = format.bounds
    if format.symmetric:
        middle = 0 if least else (greatest + 1) // 2
        scale = np.maximum(-low, high) / (greatest - middle)
        zero_point = np.full(scale.shape, middle)
    else:
        scale = (high - low) / (greatest - least)
        zero_point = np.rint(-low / (high - low) * (greatest - least)) + least
    return np.asarray(np.maximum(scale, SMALLEST_SCALE), np.float32), np.asarray(zero_point).astype(format.storage)


def spread(parameter: Array, shape: tuple[int, ...], axis: int | None, block_size: int = 0) -> Array:
    """A scale or zero point, reshaped to broadcast against a tensor. With no axis it must broadcast as it is."""
    xp = namespace(parameter)
    parameter = xp.asarray(parameter)
    if parameter.size == 1:
        return parameter.reshape(())
    if axis is None:
        return parameter
    if block_size:
        return xp.take(parameter, np.arange(shape[axis]) // block_size, axis=axis)
    if parameter.shape != (shape[axis],):
        raise ValueError(f"axis {axis} needs {shape[axis]} scales and zero points, not {parameter.size}")
    return parameter.reshape([-1 if index == axis % len(shape) else 1 for index in range(len(shape))])
