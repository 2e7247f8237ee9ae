"""Reductions, searches and running totals along axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jgraph.ir import Op
from jgraph.ir.range_rules import Averaged, Measured, NotQuantized, SameAsInput
from jgraph.numerics.arrays import Array, is_float, namespace
from jgraph.ops.base import AlongAxis, as_indices, position_of, widen


@dataclass(frozen=True)
class Reduce(Op):
    """A NumPy reduction over `axes`, or over all axes if that is None."""

    axes: tuple[int, ...] | None = None
    keepdims: bool = True
    function: ClassVar[str]

    def __call__(self, x: Array) -> Array:
        return getattr(namespace(x), self.function)(widen(x), axis=self.axes, keepdims=self.keepdims).astype(x.dtype)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return self.axes is not None and axis not in [reduced % inputs[0].ndim for reduced in self.axes]


class ReduceSum(Reduce):
    """The sum over `axes`."""

    function = "sum"
    ranges = Measured()


class ReduceProd(Reduce):
    """The product over `axes`."""

    function = "prod"
    ranges = Measured()


class ReduceMean(Reduce):
    """The mean over `axes`."""

    function = "mean"
    ranges = Averaged()


class ReduceMax(Reduce):
    """The greatest value over `axes`."""

    ranges = SameAsInput()

    def __call__(self, x: Array) -> Array:
        return namespace(x).max(x, self.axes, keepdims=self.keepdims, initial=_extremes(x.dtype)[0])


class ReduceMin(Reduce):
    """The least value over `axes`."""

    ranges = SameAsInput()

    def __call__(self, x: Array) -> Array:
        return namespace(x).min(x, self.axes, keepdims=self.keepdims, initial=_extremes(x.dtype)[1])


class ReduceL1(Reduce):
    """`sum(abs(x))` over `axes`."""

    function = "sum"
    ranges = Measured(0, 15)

    def __call__(self, x: Array) -> Array:
        return super().__call__(abs(x))


class ReduceSumSquare(Reduce):
    """`sum(x ** 2)` over `axes`."""

    function = "sum"
    ranges = Measured(0, 15)

    def __call__(self, x: Array) -> Array:
        return super().__call__(widen(x) ** 2).astype(x.dtype)


class ReduceL2(Reduce):
    """`sqrt(sum(x ** 2))` over `axes`."""

    function = "sum"
    ranges = Measured(0, 15)

    def __call__(self, x: Array) -> Array:
        return namespace(x).sqrt(super().__call__(widen(x) ** 2)).astype(x.dtype)


class ReduceLogSum(Reduce):
    """`log(sum(x))` over `axes`."""

    function = "sum"
    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        return namespace(x).log(super().__call__(widen(x))).astype(x.dtype)


class ReduceLogSumExp(Reduce):
    """`log(sum(exp(x)))` over `axes`."""

    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        return jax.nn.logsumexp(widen(x), self.axes, keepdims=self.keepdims).astype(x.dtype)


@dataclass(frozen=True)
class ArgExtreme(AlongAxis):
    """The position of the first extreme value along an axis, or of the last."""

    axis: int = 0
    keepdims: bool = True
    select_last_index: bool = False
    function: ClassVar[Literal["max", "min"]]
    ranges = NotQuantized()

    def __call__(self, x: Array) -> Array:
        xp = namespace(x)
        searched = xp.flip(x, self.axis) if self.select_last_index else x
        found = position_of(self.function, searched, self.axis)
        found = xp.expand_dims(found, self.axis) if self.keepdims else found
        return as_indices(x.shape[self.axis] - 1 - found if self.select_last_index else found)


class ArgMax(ArgExtreme):
    """The position of the first maximum along `axis`, or of the last if `select_last_index` is set."""

    function = "max"


class ArgMin(ArgExtreme):
    """The position of the first minimum along `axis`, or of the last if `select_last_index` is set."""

    function = "min"


@dataclass(frozen=True)
class TopK(AlongAxis):
    """The `k` largest or smallest values in order, and their positions. Of equal values the first comes first."""

    largest: bool = True
    ranges = NotQuantized()
    static_inputs = (1,)

    def __call__(self, x: Array, k: np.ndarray) -> tuple[Array, Array]:
        rows = jnp.moveaxis(x, self.axis, -1)
        if not self.largest:
            # Inverting an integer's bits reverses the order without the overflow that negating it could cause.
            rows = -rows if is_float(x.dtype) else ~rows
        _, positions = jax.lax.top_k(rows, k.item())
        positions = jnp.moveaxis(positions, -1, self.axis)
        return jnp.take_along_axis(x, positions, self.axis), as_indices(positions)


@dataclass(frozen=True)
class Cumulative(AlongAxis):
    """A running total along `axis`, which is an attribute here. An `exclusive` one leaves each position's own out."""

    exclusive: bool = False
    reverse: bool = False
    function: ClassVar[str]
    neutral: ClassVar[int]
    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        xp = namespace(x)
        rows = xp.moveaxis(widen(x), self.axis, 0)[:: -1 if self.reverse else 1]
        if self.exclusive:
            rows = xp.concatenate([xp.full_like(rows[:1], self.neutral), rows[:-1]])
        totals = getattr(xp, self.function)(rows, 0, rows.dtype).astype(x.dtype)
        return xp.moveaxis(totals[:: -1 if self.reverse else 1], 0, self.axis)


class CumSum(Cumulative):
    """The running sum along `axis`."""

    function = "cumsum"
    neutral = 0


class CumProd(Cumulative):
    """The running product along `axis`."""

    function = "cumprod"
    neutral = 1


def _extremes(dtype: np.dtype) -> tuple[Array, Array]:
    """The least and greatest value of a dtype: the maximum and minimum of nothing."""
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min), dtype.type(np.iinfo(dtype).max)
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)
