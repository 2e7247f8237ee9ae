"""Ops that move values without changing them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jgraph.ir import Op
from jgraph.ir.range_rules import SameAsInput, UnionOfInputs
from jgraph.numerics.arrays import Array, namespace
from jgraph.ops.base import check_same_dtype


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
    """A size of -1 takes the rest, and 0 copies the input's size unless `allowzero` is set."""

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
    axes: tuple[int, ...] | None = None

    def __call__(self, x: Array) -> Array:
        return x.squeeze(self.axes)


@dataclass(frozen=True)
class Unsqueeze(Reshaping):
    axes: tuple[int, ...]

    def __call__(self, x: Array) -> Array:
        return namespace(x).expand_dims(x, self.axes)


@dataclass(frozen=True)
class Transpose(Op):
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
        parts = [-(-length // self.num_outputs)] * (self.num_outputs - 1) + [-1] if sizes is None else sizes.tolist()
        if parts.count(-1) == 1:
            parts[parts.index(-1)] = length - sum(parts) - 1
        if sum(parts) != length or min(parts) < 0:
            raise ValueError(f"the sizes {parts} must add up to {length}, with at most one -1")
        return tuple(namespace(x).split(x, np.cumsum(parts[:-1], dtype=int).tolist(), self.axis))

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0 and axis != self.axis % inputs[0].ndim


class Slice(Op):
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
