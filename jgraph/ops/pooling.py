"""Pools."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jgraph.ir.range_rules import Averaged, Measured, SameAsInput
from jgraph.numerics.arrays import Array, along, is_float
from jgraph.ops.base import check_float, widen
from jgraph.ops.windows import Spatial, Window, Windowed


@dataclass(frozen=True)
class Pool(Windowed):
    """A reduction over each window of each channel."""

    kernel_shape: tuple[int, ...]
    ceil_mode: bool = False

    def positions(self, size: int, before: int, after: int, reach: int, stride: int) -> int:
        if not self.ceil_mode:
            return super().positions(size, before, after, reach, stride)
        count = math.ceil((size + before + after - reach) / stride) + 1
        # The last window must start inside the input or its leading padding.
        return count if (count - 1) * stride < size + before else count - 1

    def full_padding(self, shape: tuple[int, ...], window: Window) -> list[tuple[int, int]]:
        """The padding of each spatial axis, with what `ceil_mode` adds for the last window."""
        sizes = [shape[axis] for axis in self.spatial_axes(len(shape))]
        return [
            (before, max((count - 1) * stride + (kernel - 1) * dilation + 1 - size - before, 0))
            for size, (before, _), count, stride, kernel, dilation in zip(
                sizes, window.padding, window.output, window.strides, window.kernel, window.dilations
            )
        ]

    def sums(self, x: Array) -> Array:
        """The sum of each window."""
        return self.reduce(x, np.zeros((), x.dtype), jax.lax.add)

    def reduce(self, x: Array, start: Array, combine: Array) -> Array:
        """`combine` folded over each window, with `start` in the padding."""
        window = self.window(x.shape, self.kernel_shape)

        def on_all_axes(spatial: Array, other: Array) -> tuple[Array, ...]:
            return (other, other, *spatial) if self.layout == "channels_first" else (other, *spatial, other)

        return jax.lax.reduce_window(
            x,
            start,
            combine,
            on_all_axes(window.kernel, 1),
            on_all_axes(window.strides, 1),
            on_all_axes(self.full_padding(x.shape, window), (0, 0)),
            window_dilation=on_all_axes(window.dilations, 1),
        )


class MaxPool(Pool):
    """The greatest value in each window of each channel."""

    ranges = SameAsInput()

    def __call__(self, x: Array) -> Array:
        least = -np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
        return self.reduce(x, np.array(least, x.dtype), jax.lax.max)


@dataclass(frozen=True)
class AveragePool(Pool):
    """The mean of each window of each channel. Padding counts as zeros only if `count_include_pad` is set."""

    count_include_pad: bool = False
    ranges = Averaged()

    def __call__(self, x: Array) -> Array:
        check_float(x)
        sums = self.sums(widen(x))
        return (sums / self.counts(x.shape).astype(sums.dtype)).astype(x.dtype)

    def counts(self, shape: tuple[int, ...]) -> np.ndarray:
        """What each window's sum is divided by, shaped to broadcast against the output."""
        window = self.window(shape, self.kernel_shape)
        factors = []
        for index, axis in enumerate(self.spatial_axes(len(shape))):
            before, after = window.padding[index]
            starts = np.arange(window.output[index]) * window.strides[index] - before
            taps = starts[:, None] + np.arange(window.kernel[index]) * window.dilations[index]
            first, end = (-before, shape[axis] + after) if self.count_include_pad else (0, shape[axis])
            counts = np.maximum(((taps >= first) & (taps < end)).sum(1), 1)
            factors.append(along(counts, axis, len(shape)))
        return np.asarray(math.prod(factors))


@dataclass(frozen=True)
class LpPool(Pool):
    """`sum(abs(x) ** p) ** (1 / p)` over each window of each channel."""

    p: int = 2
    ranges = Measured(0, 15)

    def __call__(self, x: Array) -> Array:
        check_float(x)
        return (self.sums(jnp.abs(widen(x)) ** self.p) ** (1 / self.p)).astype(x.dtype)


class GlobalAveragePool(Spatial):
    """The mean of each channel over all spatial axes, which keep a size of 1."""

    ranges = Averaged()

    def __call__(self, x: Array) -> Array:
        check_float(x)
        return jnp.mean(x, self.spatial_axes(x.ndim), keepdims=True)


class GlobalMaxPool(Spatial):
    """The greatest value of each channel over all spatial axes, which keep a size of 1."""

    ranges = SameAsInput()

    def __call__(self, x: Array) -> Array:
        return jnp.max(x, self.spatial_axes(x.ndim), keepdims=True)
