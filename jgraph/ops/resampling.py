"""Ops that read a signal between its samples."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jgraph.ir import Op
from jgraph.ir.range_rules import Averaged, Measured, RangeRule, SameAsInput
from jgraph.numerics.arrays import Array, along, is_float, namespace
from jgraph.ops.base import check_float, check_length

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]

# ONNX Runtime counts a position this near to the middle between two samples as a tie.
TIE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Stretch:
    """How one axis is resized. `region` is the part that is kept, as fractions of the axis."""

    axis: int
    size: int
    length: int
    scale: np.float32
    region: tuple[float, float]

    @property
    def changes_nothing(self) -> bool:
        return self.length == self.size and self.scale == 1 and self.region == (0, 1)


@dataclass(frozen=True)
class Resize(Op):
    """Resizes by `scales` or to `sizes`, one axis after another. Positions are float32, as in ONNX Runtime."""

    mode: Literal["nearest", "linear", "cubic"] = "nearest"
    coordinate_transformation_mode: Coordinates = "half_pixel"
    nearest_mode: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor"
    axes: tuple[int, ...] | None = None
    antialias: bool = False
    cubic_coeff_a: float = -0.75
    exclude_outside: bool = False
    extrapolation_value: float = 0.0
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch"
    static_inputs = (1, 2, 3)

    @property
    def ranges(self) -> RangeRule:
        if self.mode == "cubic" or self._crops:
            return Measured()
        return SameAsInput() if self.mode == "nearest" else Averaged()

    def __call__(self, x: Array, roi: Array = None, scales: Array = None, sizes: Array = None) -> Array:
        xp = namespace(x)
        y = x if self.mode == "nearest" or is_float(x.dtype) else x.astype(np.float32)
        outside = np.zeros((), bool)
        for stretch in self.stretches(x.shape, roi, scales, sizes):
            positions = self._positions(stretch)
            y = (self._nearest if self.mode == "nearest" else self._interpolate)(y, stretch, positions)
            if self._crops:
                outside = outside | along((positions < 0) | (positions > stretch.size - 1), stretch.axis, x.ndim)
        return (xp.where(outside, self.extrapolation_value, y) if outside.any() else y).astype(x.dtype)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0 and all(stretch.axis != axis for stretch in self.stretches(inputs[0].shape, *inputs[1:]))

    def stretches(
        self, shape: tuple[int, ...], roi: Array = None, scales: Array = None, sizes: Array = None
    ) -> list[Stretch]:
        """What happens to each axis that changes."""
        axes = [normalize_axis_index(axis, len(shape)) for axis in self.axes or range(len(shape))]
        before = np.array([shape[axis] for axis in axes], np.float32)
        given = [value for value in (scales, sizes) if value is not None and value.size]
        if len(given) != 1 or given[0].shape != before.shape:
            raise ValueError(f"it needs either {len(axes)} scales or {len(axes)} sizes")
        if given[0] is scales:
            sizes = np.floor(before * scales)
        else:
            scales = sizes.astype(np.float32) / before
            if self.keep_aspect_ratio_policy != "stretch":
                scales[:] = scales.min() if self.keep_aspect_ratio_policy == "not_larger" else scales.max()
                sizes = np.floor(before * scales + 0.5)
        if self._crops and roi is None:
            raise ValueError("it needs a region to crop to")
        regions = roi.reshape(2, -1).T.tolist() if self._crops else [(0, 1)] * len(axes)
        stretches = [
            Stretch(axis, shape[axis], int(length), np.float32(scale), (start, end))
            for axis, length, scale, (start, end) in zip(axes, sizes, scales, regions, strict=True)
        ]
        return [stretch for stretch in stretches if not stretch.changes_nothing]

    @property
    def _crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    def _positions(self, stretch: Stretch) -> np.ndarray:
        """Where in the input each position of the output lies."""
        size, length, scale = stretch.size, stretch.length, stretch.scale
        check_length(length)
        steps = np.arange(length, dtype=np.float32)
        match self.coordinate_transformation_mode:
            case "asymmetric":
                return steps / scale
            case "tf_half_pixel_for_nn":
                return (steps + 0.5) / scale
            case "align_corners":
                return steps * (size - 1) / max(length - 1, 1)
            case "pytorch_half_pixel" if length == 1:
                return steps
            case "half_pixel_symmetric":
                offset = size / 2 * (1 - length / (scale * size))
                return (offset + (steps.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
            case "tf_crop_and_resize":
                start, end = stretch.region
                if length == 1:
                    return steps + (start + end) / 2 * (size - 1)
                return start * (size - 1) + steps * (end - start) * (size - 1) / (length - 1)
        return (steps + 0.5) / scale - 0.5

    def _nearest(self, x: Array, stretch: Stretch, positions: np.ndarray) -> Array:
        below = np.floor(positions)
        past_middle = positions - below - 0.5
        rounds_up = {
            "floor": False,
            "ceil": positions > below,
            "round_prefer_floor": past_middle > TIE_TOLERANCE,
            "round_prefer_ceil": past_middle >= -TIE_TOLERANCE,
        }[self.nearest_mode]
        sources = np.where(rounds_up, below + 1, below).clip(0, stretch.size - 1).astype(np.int32)
        times = stretch.length // stretch.size
        # Repeating is a broadcast, which is much faster than a gather.
        if np.array_equal(sources, np.repeat(np.arange(stretch.size), times)):
            return namespace(x).repeat(x, times, stretch.axis)
        return _take(x, sources, stretch.axis)

    def _interpolate(self, x: Array, stretch: Stretch, positions: np.ndarray) -> Array:
        squeeze = min(float(stretch.scale), 1) if self.antialias else 1
        radius = math.ceil((1 if self.mode == "linear" else 2) / squeeze)
        check_length(radius * stretch.length)
        taps = np.floor(positions)[:, None] + np.arange(1 - radius, radius + 1)
        weights = _kernel(self.mode, (taps - positions[:, None]) * squeeze, self.cubic_coeff_a)
        if self.exclude_outside:
            weights = weights * ((taps >= 0) & (taps < stretch.size))
        weights = (weights / np.maximum(weights.sum(1, keepdims=True), 1e-30)).astype(x.dtype)
        taps = taps.clip(0, stretch.size - 1).astype(np.int32)
        return sum(
            _take(x, sources, stretch.axis) * along(weight, stretch.axis, x.ndim)
            for sources, weight in zip(taps.T, weights.T)
        )


@dataclass(frozen=True)
class GridSample(Op):
    """Samples images, channels first, at a grid of positions in [-1, 1] whose last axis is (x, y, ...)."""

    mode: Literal["linear", "nearest", "cubic"] = "linear"
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros"
    align_corners: bool = False
    ranges = Measured()

    def __call__(self, x: Array, grid: Array) -> Array:
        check_float(x)
        if grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2:
            raise ValueError(f"its grid needs {x.ndim} axes, the last of length {x.ndim - 2}")
        return jax.vmap(self._sample)(x, grid).astype(x.dtype)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return axis == 0

    def _sample(self, image: Array, grid: Array) -> Array:
        per_axis = [self._taps(grid[..., -1 - axis], size) for axis, size in enumerate(image.shape[1:])]
        corners = (zip(*corner) for corner in itertools.product(*per_axis))
        return sum(image[:, *sources] * math.prod(weights) for sources, weights in corners)

    def _taps(self, coordinate: Array, size: int) -> list[tuple[Array, Array]]:
        """The positions that one axis reads, each with its weight."""
        first, span = (0, size - 1) if self.align_corners else (-0.5, size)
        position = first + (coordinate + 1) / 2 * span
        if self.mode == "nearest":
            sources = [jnp.rint(position)]
        else:
            sources = [jnp.floor(position) + step for step in ((0, 1) if self.mode == "linear" else (-1, 0, 1, 2))]
        taps = []
        for source in sources:
            weight = 1 if self.mode == "nearest" else _kernel(self.mode, source - position, -0.75)
            if self.padding_mode == "zeros":
                weight = weight * ((source >= 0) & (source < size))
            elif self.padding_mode == "reflection" and span:
                source = first + span - abs((source - first) % (2 * span) - span)
            taps.append((source.clip(0, size - 1).astype(np.int32), weight))
        return taps


def _take(x: Array, sources: np.ndarray, axis: int) -> Array:
    return namespace(x).take(x, sources, axis, mode="clip")


def _kernel(mode: str, distance: Array, a: float) -> Array:
    """The weight of a sample at this distance: a triangle, or Keys' cubic with coefficient `a`."""
    xp = namespace(distance)
    d = abs(distance)
    if mode == "linear":
        return xp.maximum(1 - d, 0)
    return xp.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, xp.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))
