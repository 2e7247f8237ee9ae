"""Reductions over axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from jgraph.ir import Op
from jgraph.ir.range_rules import Averaged, Measured, SameAsInput
from jgraph.numerics.arrays import Array, namespace


@dataclass(frozen=True)
class Reduce(Op):
    """A NumPy reduction over `axes`, or over all axes if that is None."""

    axes: tuple[int, ...] | None = None
    keepdims: bool = True
    function: ClassVar[str]

    def __call__(self, x: Array) -> Array:
        return getattr(namespace(x), self.function)(x, axis=self.axes, keepdims=self.keepdims).astype(x.dtype)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return self.axes is not None and axis not in [reduced % inputs[0].ndim for reduced in self.axes]


class ReduceSum(Reduce):
    function = "sum"
    ranges = Measured()


class ReduceProd(Reduce):
    function = "prod"
    ranges = Measured()


class ReduceMean(Reduce):
    function = "mean"
    ranges = Averaged()


class ReduceMax(Reduce):
    function = "max"
    ranges = SameAsInput()


class ReduceMin(Reduce):
    function = "min"
    ranges = SameAsInput()
