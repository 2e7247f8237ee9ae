"""Ops that read shapes, or make a tensor from one."""

import math
from dataclasses import dataclass

import numpy as np

from jgraph.ir import Op
from jgraph.ir.range_rules import NotQuantized
from jgraph.numerics.arrays import Array


@dataclass(frozen=True)
class Shape(Op):
    start: int = 0
    end: int | None = None
    ranges = NotQuantized()
    reads_values = False

    def __call__(self, x: Array) -> Array:
        return np.array(x.shape[self.start : self.end], np.int64)


class Size(Op):
    ranges = NotQuantized()
    reads_values = False

    def __call__(self, x: Array) -> Array:
        return np.array(math.prod(x.shape), np.int64)
