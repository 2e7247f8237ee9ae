"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from jgraph.ir import Op
from jgraph.numerics.arrays import Array
from jgraph.ops.base import Layout


@dataclass(frozen=True)
class Window:
    """A sliding window with every default filled in; each field has an entry per spatial axis."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    output: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Spatial(Op):
    """An op on a batch of images, or of signals of any rank, in either layout."""

    layout: Layout = "channels_first"

    @property
    def channel_axis(self) -> int:
        return 1 if self.layout == "channels_first" else -1

    def spatial_axes(self, ndim: int) -> tuple[int, ...]:
        if ndim < 3:
            raise ValueError("it needs a batch axis, a channel axis and at least one spatial axis")
        return tuple(range(2, ndim) if self.layout == "channels_first" else range(1, ndim - 1))

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0 and axis == 0


@dataclass(frozen=True, kw_only=True)
class Windowed(Spatial):
    """An op that slides a window, with ONNX's attributes: `pads` lists all the starts, then all the ends."""

    strides: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    auto_pad: Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"] = "NOTSET"

    def window(self, shape: Sequence[int], kernel: Sequence[int]) -> Window:
        """The geometry for an input of this whole shape."""
        sizes = [shape[axis] for axis in self.spatial_axes(len(shape))]
        rank = len(sizes)
        strides, dilations = self.strides or (1,) * rank, self.dilations or (1,) * rank
        pads = self.pads if self.pads and self.auto_pad == "NOTSET" else (0,) * 2 * rank
        if not len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank:
            raise ValueError(f"its kernel, strides, dilations and pads must each cover {rank} spatial axes")
        if min(*kernel, *strides, *dilations) < 1:
            raise ValueError("its kernel, strides and dilations must be positive")
        padding, output = [], []
        for axis, (size, stride) in enumerate(zip(sizes, strides)):
            reach = (kernel[axis] - 1) * dilations[axis] + 1
            before, after, count = self.fit(axis, size, (pads[axis], pads[rank + axis]), reach, stride)
            padding.append((before, after))
            output.append(count)
        if min(output) < 1:
            raise ValueError(f"its window {tuple(kernel)} is larger than the padded input")
        return Window(tuple(kernel), tuple(strides), tuple(dilations), tuple(padding), tuple(output))

    def fit(self, axis: int, size: int, pads: tuple[int, int], reach: int, stride: int) -> tuple[int, int, int]:
        """One spatial axis's padding before and after, and its output size."""
        before, after = pads
        if self.auto_pad.startswith("SAME"):
            total = max((-(-size // stride) - 1) * stride + reach - size, 0)
            before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        return before, after, self.positions(size, before, after, reach, stride)

    def positions(self, size: int, before: int, after: int, reach: int, stride: int) -> int:
        """How many windows fit along one axis."""
        return (size + before + after - reach) // stride + 1
