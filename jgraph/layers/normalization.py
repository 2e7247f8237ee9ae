"""Normalization layers. A weight that is not given as an array or a number comes from the stream."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from jgraph import ops
from jgraph.frontends.layer import Layer, LayerContext
from jgraph.frontends.stream_weights import filled


@dataclass(eq=False, kw_only=True)
class ScaledAndShifted(Layer):
    """A layer that ends in `* scale + bias`. Each is True for a weight, False for none, a number or an array."""

    scale: ArrayLike | bool = True
    bias: ArrayLike | bool = True

    def scale_and_bias(self, site: LayerContext, size: int) -> tuple[str, str]:
        return _vector(site, "scale", size, self.scale, 1), _vector(site, "bias", size, self.bias, 0)


def _vector(site: LayerContext, role: str, size: int, given: ArrayLike | bool | None, neutral: float) -> str:
    """A weight with a value for each channel: the stream's for True or None, and the neutral value for False."""
    if isinstance(given, bool):
        given = None if given else neutral
    return site.weight(role, (size,), filled(neutral), given)


class Scale(ScaledAndShifted):
    """`x * scale + bias`, for each channel."""

    def add(self, site: LayerContext) -> tuple[str, ...]:
        scale, bias = map(site.along_channels, self.scale_and_bias(site, site.channels))
        return site.finish(ops.Add(), site.step(ops.Mul(), site.x, scale), bias)


@dataclass(eq=False)
class Normalize(Layer):
    """`(x - mean) / std`, for each channel."""

    mean: ArrayLike | None = None
    std: ArrayLike | None = None

    def add(self, site: LayerContext) -> tuple[str, ...]:
        mean = site.along_channels(_vector(site, "mean", site.channels, self.mean, 0))
        std = site.along_channels(_vector(site, "std", site.channels, self.std, 1))
        return site.finish(ops.Div(), site.step(ops.Sub(), site.x, mean), std)


@dataclass(eq=False)
class BatchNorm(ScaledAndShifted):
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias`, with a stored mean and variance for each channel."""

    epsilon: float = 1e-5
    _: KW_ONLY
    mean: ArrayLike | None = None
    variance: ArrayLike | None = None

    def add(self, site: LayerContext) -> tuple[str, ...]:
        size = site.channels
        statistics = _vector(site, "mean", size, self.mean, 0), _vector(site, "variance", size, self.variance, 1)
        op = ops.BatchNormalization(epsilon=self.epsilon, layout=site.layout)
        return site.finish(op, site.x, *self.scale_and_bias(site, size), *statistics)


@dataclass(eq=False)
class InstanceNorm(ScaledAndShifted):
    """Gives each channel of each sample a mean of 0 and a variance of 1, then applies `scale` and `bias`."""

    epsilon: float = 1e-5

    def add(self, site: LayerContext) -> tuple[str, ...]:
        op = ops.InstanceNormalization(epsilon=self.epsilon, layout=site.layout)
        return site.finish(op, site.x, *self.scale_and_bias(site, site.channels))


@dataclass(eq=False)
class GroupNorm(ScaledAndShifted):
    """As `InstanceNorm`, with one mean and variance for each of `groups` groups of channels."""

    groups: int
    epsilon: float = 1e-5

    def add(self, site: LayerContext) -> tuple[str, ...]:
        op = ops.GroupNormalization(num_groups=self.groups, epsilon=self.epsilon, layout=site.layout)
        return site.finish(op, site.x, *self.scale_and_bias(site, site.channels))


@dataclass(eq=False)
class LayerNorm(ScaledAndShifted):
    """Gives the last axis a mean of 0 and a variance of 1, then applies `scale` and `bias`."""

    epsilon: float = 1e-5

    def add(self, site: LayerContext) -> tuple[str, ...]:
        op = ops.LayerNormalization(epsilon=self.epsilon)
        return site.finish(op, site.x, *self.scale_and_bias(site, site.size(-1)))


@dataclass(eq=False)
class RMSNorm(Layer):
    """Divides the last axis by its root mean square, then applies `scale`."""

    epsilon: float = 1e-5
    _: KW_ONLY
    scale: ArrayLike | bool = True

    def add(self, site: LayerContext) -> tuple[str, ...]:
        scale = _vector(site, "scale", site.size(-1), self.scale, 1)
        return site.finish(ops.RMSNormalization(epsilon=self.epsilon), site.x, scale)


@dataclass(eq=False)
class L2Normalize(Layer):
    """`x / sqrt(max(sum(x * x), epsilon))` along an axis, by default that of the channels."""

    axis: int | None = None
    epsilon: float = 1e-12

    def add(self, site: LayerContext) -> tuple[str, ...]:
        axis = site.channel_axis if self.axis is None else self.axis
        total = site.step(ops.ReduceSum((axis,)), site.step(ops.Mul(), site.x, site.x))
        return site.finish(ops.Div(), site.x, site.step(ops.Sqrt(), site.step(ops.Clip(self.epsilon), total)))


@dataclass(eq=False)
class LocalResponseNorm(Layer):
    """`x / (bias + alpha * mean(x * x)) ** beta`, where the mean is over a window of an odd `size`.

    The window lies `across` the "channels", the "width" (the last spatial axis) or all of "space".
    """

    size: int = 5
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0
    across: Literal["channels", "width", "space"] = "channels"

    def add(self, site: LayerContext) -> tuple[str, ...]:
        if self.size % 2 != 1 or self.across not in ("channels", "width", "space"):
            raise ValueError("it needs an odd size, across 'channels', 'width' or 'space'")
        if self.across == "channels":
            op = ops.LRN(size=self.size, alpha=self.alpha, beta=self.beta, bias=self.bias, layout=site.layout)
            return site.finish(op, site.x)
        rank = len(site.spatial_axes)
        kernel = (self.size,) * rank if self.across == "space" else (1,) * (rank - 1) + (self.size,)
        pads = tuple(size // 2 for size in kernel) * 2
        pool = ops.AveragePool(kernel, pads=pads, count_include_pad=True, layout=site.layout)
        mean = site.step(pool, site.step(ops.Mul(), site.x, site.x))
        base = site.step(ops.Add(), site.step(ops.Mul(), mean, site.operand(self.alpha)), site.operand(self.bias))
        return site.finish(ops.Mul(), site.x, site.step(ops.Pow(), base, np.float32(-self.beta)))
