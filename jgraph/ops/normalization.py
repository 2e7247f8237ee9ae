"""Normalization layers, as they run at inference."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jgraph.ir import Op
from jgraph.ir.range_rules import Bounded, Measured
from jgraph.numerics.arrays import Array, along, namespace
from jgraph.ops.base import AlongAxis, check_float, widen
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
        factor = scale / namespace(variance).sqrt(variance + self.epsilon)
        mean, factor, bias = (along(vector, self.channel_axis, x.ndim) for vector in (mean, factor, bias))
        return ((x - mean) * factor + bias).astype(x.dtype)


@dataclass(frozen=True)
class TrailingNorm(Op):
    """A normalization over all axes from `axis` on."""

    axis: int = -1
    epsilon: float = 1e-5
    ranges = Measured()

    def normalize(self, x: Array, centre: bool) -> Array:
        axes = tuple(range(np.lib.array_utils.normalize_axis_index(self.axis, x.ndim), x.ndim))
        return _standardize(x, axes, self.epsilon, centre)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0 and axis < self.axis % inputs[0].ndim


class LayerNormalization(TrailingNorm):
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with statistics over the axes from `axis` on."""

    def __call__(self, x: Array, scale: Array, bias: Array = None) -> Array:
        y = self.normalize(x, centre=True) * scale
        return y if bias is None else y + bias


class RMSNormalization(TrailingNorm):
    """`x / sqrt(mean(x ** 2) + epsilon) * scale`, with the mean over the axes from `axis` on."""

    def __call__(self, x: Array, scale: Array) -> Array:
        return self.normalize(x, centre=False) * scale


@dataclass(frozen=True)
class InstanceNormalization(Spatial):
    """Normalizes each channel of each sample."""

    epsilon: float = 1e-5
    ranges = Measured()

    def __call__(self, x: Array, scale: Array, bias: Array) -> Array:
        y = _standardize(x, self.spatial_axes(x.ndim), self.epsilon)
        return y * along(scale, self.channel_axis, x.ndim) + along(bias, self.channel_axis, x.ndim)


@dataclass(frozen=True)
class GroupNormalization(Spatial):
    """Normalizes each group of channels of each sample. The scale and bias are per channel."""

    num_groups: int
    epsilon: float = 1e-5
    ranges = Measured()

    def __call__(self, x: Array, scale: Array, bias: Array) -> Array:
        axis = self.channel_axis % x.ndim
        groups = x.reshape(*x.shape[:axis], self.num_groups, x.shape[axis] // self.num_groups, *x.shape[axis + 1 :])
        y = _standardize(groups, tuple(other for other in range(1, groups.ndim) if other != axis), self.epsilon)
        return y.reshape(x.shape) * along(scale, axis, x.ndim) + along(bias, axis, x.ndim)


@dataclass(frozen=True)
class LRN(Spatial):
    """Local response normalization across `size` neighbouring channels."""

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0
    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        check_float(x)
        window, padding = [1] * x.ndim, [(0, 0)] * x.ndim
        window[self.channel_axis], padding[self.channel_axis] = self.size, ((self.size - 1) // 2, self.size // 2)
        squares = jax.lax.reduce_window(widen(x) ** 2, 0.0, jax.lax.add, window, (1,) * x.ndim, padding)
        return (x * (self.bias + self.alpha / self.size * squares) ** -self.beta).astype(x.dtype)


@dataclass(frozen=True)
class LpNormalization(AlongAxis):
    """Divides by the norm along an axis. A vector of zeros stays zero."""

    p: int = 2
    ranges = Bounded(-1, 1)

    def __call__(self, x: Array) -> Array:
        check_float(x)
        norm = jnp.linalg.norm(widen(x), self.p, self.axis, keepdims=True)
        return (x / jnp.where(norm == 0, 1, norm)).astype(x.dtype)


def _standardize(x: Array, axes: tuple[int, ...], epsilon: float, centre: bool = True) -> Array:
    """Unit variance over these axes, computed in at least float32."""
    check_float(x)
    wide = widen(x)
    wide = wide - wide.mean(axes, keepdims=True) if centre else wide
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(axes, keepdims=True) + epsilon)).astype(x.dtype)
