"""Layers that reshape, cut, pad and resize. Axes count from the batch, which is axis 0."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from jgraph import ops
from jgraph.frontends.layer import Layer, LayerContext, parse_layout
from jgraph.layers.windows import Sizes, padding_pairs
from jgraph.ops.movement import NO_END


@dataclass(eq=False)
class Reshape(Layer):
    """A whole new shape, in which None keeps that axis's size and -1 takes the rest: `Reshape((None, -1, 85))`."""

    shape: Sequence[int | str | None]

    def add(self, site: LayerContext) -> tuple[str, ...]:
        sizes = [0 if size is None or isinstance(size, str) else size for size in self.shape]
        varying = [axis for axis, name in enumerate(site.descriptor.dynamic) if name]
        if -1 not in sizes and any(sizes[axis : axis + 1] != [0] for axis in varying):
            raise ValueError("its shape includes the batch, and needs None or -1 for each size that varies")
        return site.finish(ops.Reshape(), site.x, np.array(sizes, np.int64))


class Flatten(Layer):
    """One row for each sample, in the order in which the values lie."""

    def add(self, site: LayerContext) -> tuple[str, ...]:
        return site.finish(ops.Flatten(), site.x)


@dataclass(eq=False)
class Permute(Layer):
    """Reorders the axes. The stream's layout stays as it was: see `ToLayout`."""

    axes: Sequence[int]

    def add(self, site: LayerContext) -> tuple[str, ...]:
        axes = np.lib.array_utils.normalize_axis_tuple(tuple(self.axes), site.ndim)
        return site.finish(ops.Transpose(axes), site.x)


@dataclass(eq=False)
class ToLayout(Layer):
    """Moves the channels first or last, for all the layers that follow."""

    layout: str

    def add(self, site: LayerContext) -> str | tuple[str, ...]:
        if parse_layout(self.layout) == site.layout:
            return site.x
        channels = site.channel_axis
        spatial = site.spatial_axes
        site.layout = parse_layout(self.layout)
        order = (0, channels, *spatial) if site.layout == "channels_first" else (0, *spatial, channels)
        return site.finish(ops.Transpose(order), site.x)


@dataclass(eq=False)
class Slice(Layer):
    """`x[start:end:step]` on each of `axes`, by default the leading ones. None is no bound, as in Python."""

    starts: Sequence[int | None]
    ends: Sequence[int | None]
    steps: Sequence[int] | None = None
    axes: Sequence[int] | None = None

    def add(self, site: LayerContext) -> tuple[str, ...]:
        steps = [1] * len(self.starts) if self.steps is None else self.steps
        axes = range(len(self.starts)) if self.axes is None else self.axes
        if not len(self.starts) == len(self.ends) == len(steps) == len(axes):
            raise ValueError("it needs as many starts, ends, steps and axes")
        starts = [(0 if step > 0 else -1) if start is None else start for start, step in zip(self.starts, steps)]
        ends = [(NO_END if step > 0 else -NO_END) if end is None else end for end, step in zip(self.ends, steps)]
        return site.finish(ops.Slice(), site.x, *(np.array(part, np.int64) for part in (starts, ends, axes, steps)))


@dataclass(eq=False)
class Pad(Layer):
    """Pads the spatial axes by one amount or by one entry each, or every axis by one entry each.

    An entry is an amount or a (before, after) pair.
    """

    padding: Any
    value: float = 0
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant"

    def add(self, site: LayerContext) -> tuple[str, ...]:
        if self.mode not in ("constant", "reflect", "edge", "wrap"):
            raise ValueError(f"its mode must be 'constant', 'reflect', 'edge' or 'wrap', not {self.mode!r}")
        value = None
        if codes := site.descriptor.quantization:
            value = np.asarray(ops.Quantize()(np.float32(self.value), codes.scale, codes.zero_point))
        elif self.value:
            value = np.asarray(self.value, site.descriptor.dtype)
        return site.finish(ops.Pad(mode=self.mode), site.x, pad_amounts(site, self.padding), value)


def pad_amounts(site: LayerContext, padding: Any) -> np.ndarray:
    """The amounts before each axis, then those after each."""
    if isinstance(padding, Sequence) and len(padding) == site.ndim:
        return np.array(padding_pairs(padding), np.int64).T.ravel()
    pairs = np.zeros((site.ndim, 2), np.int64)
    pairs[list(site.spatial_axes)] = padding_pairs(site.per_axis(padding, "padding"))
    return pairs.T.ravel()


@dataclass(eq=False)
class Resize(Layer):
    """Resizes the spatial axes to a `size`, or by a `scale`. Pixels are sampled at their centres."""

    size: Sizes | None = None
    scale: float | Sequence[float] | None = None
    method: Literal["nearest", "linear", "bilinear", "cubic"] = "nearest"
    align_corners: bool = False

    def add(self, site: LayerContext) -> tuple[str, ...]:
        if (self.size is None) == (self.scale is None):
            raise ValueError("it needs either a size or a scale")
        if self.method not in ("nearest", "linear", "bilinear", "cubic"):
            raise ValueError(f"its method must be 'nearest', 'linear' or 'cubic', not {self.method!r}")
        op = ops.Resize(
            mode="linear" if self.method == "bilinear" else self.method,
            coordinate_transformation_mode="align_corners" if self.align_corners else "half_pixel",
            nearest_mode="round_prefer_ceil",
            axes=site.spatial_axes,
        )
        if self.size is None:
            return site.finish(op, site.x, None, np.array(site.per_axis(self.scale, "scale"), np.float32))
        return site.finish(op, site.x, None, None, np.array(site.per_axis(self.size, "size"), np.int64))


@dataclass(eq=False)
class Upsample(Layer):
    """A `Resize` by a scale."""

    scale: float | Sequence[float] = 2
    method: Literal["nearest", "linear", "bilinear", "cubic"] = "nearest"

    def add(self, site: LayerContext) -> tuple[str, ...]:
        return Resize(scale=self.scale, method=self.method).add(site)
