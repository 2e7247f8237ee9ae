"""Reductions over axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from jgraph import ops
from jgraph.frontends.layer import Layer, LayerContext


@dataclass(eq=False)
class Reduction(Layer):
    """Reduces an axis, or several."""

    axis: int | Sequence[int]
    keepdims: bool = False
    op: ClassVar[Any]

    def add(self, site: LayerContext) -> tuple[str, ...]:
        axes = tuple(self.axis) if isinstance(self.axis, Sequence) else (self.axis,)
        return site.finish(self.op(axes, self.keepdims), self.operand(site))

    def operand(self, site: LayerContext) -> str:
        return site.x


class ReduceSum(Reduction):
    """The sum over an axis, or several."""

    op = ops.ReduceSum


class ReduceMean(Reduction):
    """The mean over an axis, or several."""

    op = ops.ReduceMean


class ReduceProd(Reduction):
    """The product over an axis, or several."""

    op = ops.ReduceProd


class ReduceMax(Reduction):
    """The greatest value over an axis, or several."""

    op = ops.ReduceMax


class ReduceMin(Reduction):
    """The least value over an axis, or several."""

    op = ops.ReduceMin


class ReduceSumSquare(ReduceSum):
    """The sum of the squares over an axis, or several."""

    def operand(self, site: LayerContext) -> str:
        return site.step(ops.Mul(), site.x, site.x)


@dataclass(eq=False)
class ArgMax(Layer):
    """The index of the first greatest value along an axis."""

    axis: int = -1
    keepdims: bool = False

    def add(self, site: LayerContext) -> tuple[str, ...]:
        return site.finish(ops.ArgMax(axis=self.axis, keepdims=self.keepdims), site.x)


class ArgMin(ArgMax):
    """The index of the first least value along an axis."""

    def add(self, site: LayerContext) -> tuple[str, ...]:
        return site.finish(ops.ArgMin(axis=self.axis, keepdims=self.keepdims), site.x)


@dataclass(eq=False)
class MinMax(Layer):
    """A (minimum, maximum) pair for each item, over the last `axes` axes. An item with a NaN gives NaN."""

    axes: int = 3

    def add(self, site: LayerContext) -> tuple[str, ...]:
        return site.finish(ops.MinMax(self.axes), site.x)
