"""Ops that move values without changing them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jgraph.ir import Op
from jgraph.ir.range_rules import SameAsInput, UnionOfInputs
from jgraph.numerics.arrays import Array, namespace
from jgraph.ops.base import check_length, check_same_dtype

# The end of a Slice that runs to the end of its axis, however long that is.
NO_END = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Reshaping(Op):
    """An op that changes only the shape.

    Values keep their order, so slices stay apart if the sizes before their axis multiply to the same in the output.
    That takes the output's shape, and is for the caller of `keeps_apart` to check.
    """

    ranges = SameAsInput()

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0


@dataclass(frozen=True)
class Reshape(Reshaping):
    """The same values in a new shape. A size of -1 takes the rest, and 0 copies the input's unless `allowzero`."""

    allowzero: bool = False
    static_inputs = (1,)

    def __call__(self, x: Array, shape: np.ndarray) -> Array:
        sizes = shape.tolist()
        return x.reshape([size if size or self.allowzero else x.shape[axis] for axis, size in enumerate(sizes)])


@dataclass(frozen=True)
class Flatten(Reshaping):
    """A matrix whose rows are the axes before `axis`."""

    axis: int = 1

    def __call__(self, x: Array) -> Array:
        return x.reshape(math.prod(x.shape[: self.axis]), math.prod(x.shape[self.axis :]))


@dataclass(frozen=True)
class Squeeze(Reshaping):
    """Removes these axes of size 1, or all such axes if `axes` is None."""

    axes: tuple[int, ...] | None = None

    def __call__(self, x: Array) -> Array:
        return x.squeeze(self.axes)


@dataclass(frozen=True)
class Unsqueeze(Reshaping):
    """Inserts axes of size 1, which lie at `axes` in the output."""

    axes: tuple[int, ...]

    def __call__(self, x: Array) -> Array:
        return namespace(x).expand_dims(x, self.axes)


@dataclass(frozen=True)
class Transpose(Op):
    """Reorders the axes: axis `i` of the output is axis `perm[i]` of the input."""

    perm: tuple[int, ...]
    ranges = SameAsInput()

    def __call__(self, x: Array) -> Array:
        return x.transpose(self.perm)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return True


class Expand(Op):
    """Broadcasts against a shape."""

    ranges = SameAsInput()
    static_inputs = (1,)

    def __call__(self, x: Array, shape: np.ndarray) -> Array:
        return namespace(x).broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape.tolist())))

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0


@dataclass(frozen=True)
class Concat(Op):
    """Joins its inputs along `axis`."""

    axis: int
    ranges = UnionOfInputs()

    def __call__(self, first: Array, *rest: Array) -> Array:
        check_same_dtype(first, *rest)
        return namespace(first, *rest).concatenate((first, *rest), self.axis)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return axis != self.axis % inputs[0].ndim


@dataclass(frozen=True)
class Split(Op):
    """Splits into the given sizes, of which one may be -1 for the rest.

    With no sizes it gives `num_outputs` equal parts, of which the last may be smaller.
    """

    axis: int = 0
    num_outputs: int = 0
    ranges = SameAsInput()
    static_inputs = (1,)

    def __call__(self, x: Array, sizes: np.ndarray | None = None) -> tuple[Array, ...]:
        length = x.shape[normalize_axis_index(self.axis, x.ndim)]
        if sizes is None:
            parts = [math.ceil(length / self.num_outputs)] * (self.num_outputs - 1) + [-1]
        else:
            parts = sizes.tolist()
        if parts.count(-1) == 1:
            parts[parts.index(-1)] = length - sum(parts) - 1
        if sum(parts) != length or min(parts) < 0:
            raise ValueError(f"the sizes {parts} must add up to {length}, with at most one -1")
        return tuple(namespace(x).split(x, np.cumsum(parts[:-1], dtype=int).tolist(), self.axis))

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0 and axis != self.axis % inputs[0].ndim


class Slice(Op):
    """`x[start:end:step]` along each of `axes`, or along the first axes if that is left out."""

    ranges = SameAsInput()
    static_inputs = (1, 2, 3, 4)

    def __call__(self, x: Array, starts: Array, ends: Array, axes: Array = None, steps: Array = None) -> Array:
        index = [slice(None)] * x.ndim
        axes = range(len(starts)) if axes is None else axes.tolist()
        steps = [1] * len(starts) if steps is None else steps.tolist()
        for start, end, axis, step in zip(starts.tolist(), ends.tolist(), axes, steps, strict=True):
            size = x.shape[axis]
            # Unlike Python's, a backward slice that starts before the first element starts at it.
            start, end, _ = slice(max(start, -size), end, step).indices(size)
            index[axis] = slice(start, None if end < 0 else end, step)
        return x[tuple(index)]

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        axes = inputs[3] if len(inputs) > 3 and inputs[3] is not None else np.arange(inputs[1].size)
        return index == 0 and axis not in axes % inputs[0].ndim


class Tile(Op):
    """Repeats the whole input, `repeats[i]` times along axis `i`."""

    ranges = SameAsInput()
    static_inputs = (1,)

    def __call__(self, x: Array, repeats: np.ndarray) -> Array:
        if repeats.shape != (x.ndim,):
            raise ValueError("it needs one repeat count for each axis")
        return namespace(x).tile(x, repeats.tolist())

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0 and inputs[1][axis] == 1


@dataclass(frozen=True)
class Pad(Op):
    """Adds values around its input. `pads` lists all the starts, then all the ends; a negative one cuts values off."""

    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant"
    static_inputs = (1, 3)

    @property
    def ranges(self) -> SameAsInput | UnionOfInputs:
        return UnionOfInputs((0, 2)) if self.mode == "constant" else SameAsInput()

    def __call__(self, x: Array, pads: np.ndarray, constant_value: Array = None, axes: Array = None) -> Array:
        widths = self.widths(x.ndim, pads, axes)
        if any(size + before + after < 0 for size, (before, after) in zip(x.shape, widths)):
            raise ValueError("it cuts off more than there is")
        added = [(max(before, 0), max(after, 0)) for before, after in widths]
        kept = tuple(slice(max(-before, 0), after if after < 0 else None) for before, after in widths)
        xp = namespace(x, constant_value)
        if self.mode == "constant":
            return xp.pad(x, added, constant_values=0 if constant_value is None else constant_value.reshape(()))[kept]
        x = x[kept]
        for axis, width in enumerate(added):
            if any(width):
                check_length(x.shape[axis] + sum(width))
                x = xp.take(x, np.pad(np.arange(x.shape[axis]), width, self.mode), axis)
        return x

    @staticmethod
    def widths(ndim: int, pads: np.ndarray, axes: np.ndarray | None = None) -> list[tuple[int, int]]:
        """The padding before and after each axis."""
        widths = [(0, 0)] * ndim
        starts, ends = pads.reshape(2, -1).tolist()
        for axis, before, after in zip(range(ndim) if axes is None else axes.tolist(), starts, ends, strict=True):
            widths[axis] = (before, after)
        return widths

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0 and not any(self.widths(inputs[0].ndim, inputs[1], *inputs[3:])[axis])


@dataclass(frozen=True)
class BlockShuffle(Op):
    """Trades channels for square blocks of pixels, in images with channels first.

    In mode "DCR" a channel's index counts the block's row, its column and then the depth. In "CRD" depth is first.
    """

    blocksize: int
    mode: Literal["DCR", "CRD"] = "DCR"
    ranges = SameAsInput()

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return axis == 0


class DepthToSpace(BlockShuffle):
    """Spreads the channels of each pixel over a block of `blocksize` × `blocksize` pixels."""

    def __call__(self, x: Array) -> Array:
        batch, channels, height, width = x.shape
        block = self.blocksize
        depth = channels // block**2
        if self.mode == "DCR":
            blocks = x.reshape(batch, block, block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
        else:
            blocks = x.reshape(batch, depth, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
        return blocks.reshape(batch, depth, height * block, width * block)


class SpaceToDepth(BlockShuffle):
    """Gathers each block of `blocksize` × `blocksize` pixels into the channels of one pixel."""

    def __call__(self, x: Array) -> Array:
        batch, depth, height, width = x.shape
        block = self.blocksize
        blocks = x.reshape(batch, depth, height // block, block, width // block, block)
        blocks = blocks.transpose((0, 3, 5, 1, 2, 4) if self.mode == "DCR" else (0, 1, 3, 5, 2, 4))
        return blocks.reshape(batch, depth * block**2, height // block, width // block)
