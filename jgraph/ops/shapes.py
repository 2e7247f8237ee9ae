"""Ops that read shapes, or make a tensor from sizes."""

import math
from dataclasses import dataclass

import numpy as np

from jgraph.ir import Op
from jgraph.ir.range_rules import NotQuantized
from jgraph.numerics.arrays import Array
from jgraph.ops.base import check_length, check_same_dtype


@dataclass(frozen=True)
class Shape(Op):
    """The sizes of the input's axes from `start` up to `end`, as an int64 vector."""

    start: int = 0
    end: int | None = None
    ranges = NotQuantized()
    reads_values = False

    def __call__(self, x: Array) -> Array:
        return np.array(x.shape[self.start : self.end], np.int64)


class Size(Op):
    """The number of values in the input, as an int64."""

    ranges = NotQuantized()
    reads_values = False

    def __call__(self, x: Array) -> Array:
        return np.array(math.prod(x.shape), np.int64)


class Range(Op):
    """The numbers from `start` up to but not including `limit`, in steps of `delta`."""

    ranges = NotQuantized()
    static_inputs = (0, 1, 2)

    def __call__(self, start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> Array:
        check_same_dtype(start, limit, delta)
        count = max(math.ceil((limit.item() - start.item()) / delta.item()), 0)
        check_length(count)
        return (start.item() + np.arange(count) * delta.item()).astype(start.dtype)
