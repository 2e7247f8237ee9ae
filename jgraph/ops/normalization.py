"""Normalization layers, as they run at inference."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jgraph.ir import Op
from jgraph.ir.range_rules import Measured
from jgraph.numerics.arrays import Array, namespace
from jgraph.ops.base import check_float
from jgraph.ops.windows import Spatial


@dataclass(frozen=True)
class BatchNormalization(Spatial):
    """Normalizes each channel with stored statistics."""

    epsilon: float = 1e-5
    ranges = Measured()

    def __call__(self, x: Array, scale: Array, bias: Array, mean: Array, variance: Array) -> Array:
        check_float(x)
        channels = x.shape[self.channel_axis]
        if any(vector.shape != (channels,) for vector in (scale, bias, mean, variance)):
            raise ValueError(f"its scale, bias, mean and variance must each have shape [{channels}]")
        shape = (-1,) + (1,) * (x.ndim - 1 - self.channel_axis % x.ndim)
        factor = scale / namespace(variance).sqrt(variance + self.epsilon)
        return ((x - mean.reshape(shape)) * factor.reshape(shape) + bias.reshape(shape)).astype(x.dtype)


@dataclass(frozen=True)
class TrailingNorm(Op):
    """A normalization over all axes from `axis` on, computed in at least float32."""

    axis: int = -1
    epsilon: float = 1e-5
    ranges = Measured()

    def normalize(self, x: Array, centre: bool) -> Array:
        check_float(x)
        axes = tuple(range(np.lib.array_utils.normalize_axis_index(self.axis, x.ndim), x.ndim))
        wide = x.astype(jnp.promote_types(x.dtype, np.float32))
        wide = wide - wide.mean(axes, keepdims=True) if centre else wide
        return (wide * jax.lax.rsqrt(jnp.square(wide).mean(axes, keepdims=True) + self.epsilon)).astype(x.dtype)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0 and axis < self.axis % inputs[0].ndim


class LayerNormalization(TrailingNorm):
    def __call__(self, x: Array, scale: Array, bias: Array = None) -> Array:
        y = self.normalize(x, centre=True) * scale
        return y if bias is None else y + bias


class RMSNormalization(TrailingNorm):
    def __call__(self, x: Array, scale: Array) -> Array:
        return self.normalize(x, centre=False) * scale
