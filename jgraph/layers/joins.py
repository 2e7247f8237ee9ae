"""Layers that join branches, and the one that splits them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from jgraph import ops
from jgraph.frontends.layer import Layer, LayerContext
from jgraph.frontends.stream import Stream
from jgraph.ir import Op


class Combination(Layer):
    """Given one operand, it combines the stream's last tensor with it. Given more, it combines just those.

    An operand is a stream, a number or an array. Shapes broadcast.
    """

    op: ClassVar[Op]

    def __init__(self, *operands: Stream | ArrayLike, name: str | None = None) -> None:
        self.operands = operands
        self.name = name

    def add(self, site: LayerContext) -> tuple[str, ...]:
        if not self.operands:
            raise ValueError("it needs a branch or a constant to combine with")
        *leading, last = map(site.operand, self.operands)
        first = functools.reduce(functools.partial(site.step, self.op), leading or [site.x])
        return site.finish(self.op, first, last)


class Add(Combination):
    """The sum. `Add(a)` adds a branch, number or array to the stream, and `Add(a, b, ...)` sums just those."""

    op = ops.Add()


class Sub(Combination):
    """The first operand less the others, with operands as for `Add`."""

    op = ops.Sub()


class Mul(Combination):
    """The product of each position, with operands as for `Add`."""

    op = ops.Mul()


class Div(Combination):
    """The first operand divided by the others, with operands as for `Add`."""

    op = ops.Div()


class Maximum(Combination):
    """The greatest value at each position, with operands as for `Add`."""

    op = ops.Max()


class Minimum(Combination):
    """The least value at each position, with operands as for `Add`."""

    op = ops.Min()


class MatMul(Combination):
    """The matrix product, with operands as for `Add`."""

    op = ops.MatMul()


class Join(Layer):
    """Joins just the given branches, in their order. To include the stream itself, pass it."""

    def __init__(self, *branches: Any, axis: int | None = None, name: str | None = None) -> None:
        is_one_list = len(branches) == 1 and isinstance(branches[0], list | tuple)
        self.branches = branches[0] if is_one_list else branches
        self.axis = axis
        self.name = name

    def tensors(self, site: LayerContext) -> list[str]:
        if not self.branches:
            raise ValueError("it needs the branches to join")
        return [site.operand(branch) for branch in self.branches]


class Concat(Join):
    """Joins the given branches along an axis, by default that of the channels. One branch adds no node."""

    def add(self, site: LayerContext) -> str | tuple[str, ...]:
        tensors = self.tensors(site)
        if len(tensors) == 1:
            return tensors[0]
        layouts = {branch.layout for branch in self.branches if hasattr(branch, "layout")} or {site.layout}
        if self.axis is None and len(layouts) > 1:
            raise ValueError("its branches differ in layout")
        has_channels_first = layouts == {"channels_first"} and site.builder.descriptors[tensors[0]].ndim > 1
        channel_axis = 1 if has_channels_first else -1
        return site.finish(ops.Concat(channel_axis if self.axis is None else self.axis), *tensors)


class Stack(Join):
    """Joins the given branches along a new axis, by default the one after the batch."""

    def add(self, site: LayerContext) -> tuple[str, ...]:
        axis = 1 if self.axis is None else self.axis
        return site.finish(ops.Concat(axis), *(site.step(ops.Unsqueeze((axis,)), x) for x in self.tensors(site)))


@dataclass(eq=False)
class Split(Layer):
    """Splits into a number of equal parts, or into sizes of which one may be -1. The default axis is the channels'.

    Unpack the stream to get a branch for each part: `left, right = stream << Split(2)`.
    """

    parts: int | Sequence[int]
    axis: int | None = None

    def add(self, site: LayerContext) -> tuple[str, ...]:
        axis = site.channel_axis if self.axis is None else self.axis
        length = site.size(np.lib.array_utils.normalize_axis_index(axis, site.ndim))
        if isinstance(self.parts, int | np.integer):
            if self.parts < 1 or length % self.parts:
                raise ValueError(f"{length} values do not split into {self.parts} equal parts")
            sizes = [length // self.parts] * self.parts
        else:
            rest = length - sum(size for size in self.parts if size != -1)
            sizes = [rest if size == -1 else size for size in self.parts]
            if list(self.parts).count(-1) > 1 or sum(sizes) != length or min(sizes) < 1:
                raise ValueError(f"the sizes {list(self.parts)} must add up to {length}, with at most one -1")
        return site.finish(ops.Split(axis), site.x, np.array(sizes, np.int64))
