"""Ops that read or write at positions given by a tensor. A negative position counts from the end.

A position beyond the end is an error if it follows from constants, shapes or the graph's inputs. One that a layer
computes is known only inside the compiled program, which cannot raise an error: a float read from there is NaN.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jgraph.ir import Op
from jgraph.ir.range_rules import Measured, NotQuantized, SameAsInput, UnionOfInputs
from jgraph.numerics.arrays import Array, along, namespace
from jgraph.ops.base import as_indices, check_indices, check_same_dtype


@dataclass(frozen=True)
class Indexing(Op):
    """An op whose second input holds positions in its first."""

    index_input = 1

    @abstractmethod
    def indexed_sizes(self, shape: tuple[int, ...], indices: Array) -> int | tuple[int, ...]:
        """The size of the axis that the indices run along, or one size for each entry of their last axis."""

    def index_bounds(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        sizes = np.array(self.indexed_sizes(inputs[0].shape, inputs[1]), np.int64)
        return -sizes, sizes - 1


@dataclass(frozen=True)
class Gather(Indexing):
    """Takes whole slices along an axis. A constant table is an embedding, whose rows are its channels."""

    axis: int = 0
    ranges = SameAsInput()

    def __call__(self, x: Array, indices: Array) -> Array:
        check_indices(indices)
        axis = normalize_axis_index(self.axis, x.ndim)
        return namespace(x, indices).take(x, indices, axis)

    def indexed_sizes(self, shape: tuple[int, ...], indices: Array) -> int:
        return shape[self.axis]

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 1 or axis != self.axis % inputs[0].ndim

    def weight_axis(self, index: int, ndim: int) -> int | None:
        return self.axis % ndim if index == 0 and ndim > 1 else None


@dataclass(frozen=True)
class GatherElements(Indexing):
    """Takes one value for each index: the index gives its position along `axis`, and its own place the others."""

    axis: int = 0
    ranges = SameAsInput()

    def __call__(self, x: Array, indices: Array) -> Array:
        check_indices(indices)
        axis = normalize_axis_index(self.axis, x.ndim)
        covered = x[tuple(slice(None if other == axis else size) for other, size in enumerate(indices.shape))]
        return namespace(x, indices).take_along_axis(covered, indices, axis)

    def indexed_sizes(self, shape: tuple[int, ...], indices: Array) -> int:
        return shape[self.axis]

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return axis != self.axis % inputs[0].ndim and inputs[0].shape[axis] == inputs[1].shape[axis]


@dataclass(frozen=True)
class GatherND(Indexing):
    """Takes a slice for each vector of positions in the last axis of `indices`, past `batch_dims` shared axes."""

    batch_dims: int = 0
    ranges = SameAsInput()

    def __call__(self, x: Array, indices: Array) -> Array:
        check_indices(indices)
        batches = [
            along(np.arange(size), axis, indices.ndim - 1) for axis, size in enumerate(x.shape[: self.batch_dims])
        ]
        xp = namespace(x, indices)
        positions = (*batches, *xp.moveaxis(indices, -1, 0))
        # After a suppression every sample has other shapes, and JAX would compile for each.
        return x[positions] if xp is np else jnp.asarray(x).at[positions].get(mode="fill")

    def indexed_sizes(self, shape: tuple[int, ...], indices: Array) -> tuple[int, ...]:
        return shape[self.batch_dims :][: indices.shape[-1]]

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return axis < self.batch_dims or (index == 1 and axis < inputs[1].ndim - 1)


@dataclass(frozen=True)
class Scatter(Indexing):
    """A copy of a tensor with updates written into it, or combined with what is there."""

    reduction: Literal["none", "add", "mul", "max", "min"] = "none"

    @property
    def ranges(self) -> UnionOfInputs | Measured:
        return Measured() if self.reduction in ("add", "mul") else UnionOfInputs((0, 2))

    def write(self, x: Array, positions: Sequence[Array], updates: Array) -> Array:
        check_same_dtype(x, updates)
        method = {"none": "set", "mul": "multiply"}.get(self.reduction, self.reduction)
        return getattr(jnp.asarray(x).at[tuple(positions)], method)(updates)


class ScatterND(Scatter):
    """A copy of `x` with a slice of `updates` at each vector of positions: the reverse of `GatherND`."""

    def __call__(self, x: Array, indices: Array, updates: Array) -> Array:
        check_indices(indices)
        return self.write(x, list(namespace(indices).moveaxis(indices, -1, 0)), updates)

    def indexed_sizes(self, shape: tuple[int, ...], indices: Array) -> tuple[int, ...]:
        return shape[: indices.shape[-1]]


@dataclass(frozen=True)
class ScatterElements(Scatter):
    """A copy of `x` with a value of `updates` at each index along `axis`: the reverse of `GatherElements`."""

    axis: int = 0

    def __call__(self, x: Array, indices: Array, updates: Array) -> Array:
        check_indices(indices)
        positions = list(np.indices(indices.shape, sparse=True))
        positions[self.axis] = indices
        return self.write(x, positions, updates)

    def indexed_sizes(self, shape: tuple[int, ...], indices: Array) -> int:
        return shape[self.axis]

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return axis != self.axis % inputs[0].ndim and inputs[0].shape[axis] == inputs[1].shape[axis]


@dataclass(frozen=True)
class OneHot(Op):
    """`values[1]` at each index along a new axis of length `depth`, and `values[0]` elsewhere."""

    axis: int = -1
    ranges = NotQuantized()
    static_inputs = (1,)

    def __call__(self, indices: Array, depth: np.ndarray, values: Array) -> Array:
        count = int(depth.item())
        indices = as_indices(indices)
        hot = jax.nn.one_hot(jnp.where(indices < 0, indices + count, indices), count, dtype=bool, axis=self.axis)
        return jnp.where(hot, values[1], values[0])

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0


@dataclass(frozen=True)
class Trilu(Op):
    """Keeps the triangle above or below diagonal `k` of each matrix, and zeroes the rest."""

    upper: bool = True
    ranges = UnionOfInputs((0,))

    def __call__(self, x: Array, k: Array = None) -> Array:
        xp = namespace(x, k)
        diagonals = xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None] - (0 if k is None else k.reshape(()))
        return xp.where(diagonals >= 0 if self.upper else diagonals <= 0, x, np.zeros((), x.dtype))

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0 and axis < inputs[0].ndim - 2


@dataclass(frozen=True)
class ReverseSequence(Op):
    """Reverses the first `lengths[i]` steps of each sequence i."""

    batch_axis: int = 1
    time_axis: int = 0
    ranges = SameAsInput()
    index_input = 1

    def __call__(self, x: Array, lengths: Array) -> Array:
        steps = along(jnp.arange(x.shape[self.time_axis]), self.time_axis, x.ndim)
        lengths = along(lengths, self.batch_axis, x.ndim)
        return jnp.take_along_axis(x, jnp.where(steps < lengths, lengths - 1 - steps, steps), self.time_axis)

    def index_bounds(self, inputs: Sequence[Array]) -> tuple[int, int]:
        return 0, inputs[0].shape[self.time_axis]

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 1 or axis != self.time_axis
