"""Activation functions between equalized tensors, as a plan holds them until it becomes a graph."""

from dataclasses import dataclass

from jgraph import ops
from jgraph.ir import Op
from jgraph.ir.range_rules import RangeRule
from jgraph.numerics.arrays import Array
from jgraph.ops.base import Elementwise


@dataclass(frozen=True)
class Rescaled(Elementwise):
    """An activation on channels that were divided by factors of at most 1: `activation(x * factors) / factors`."""

    activation: Op

    @property
    def ranges(self) -> RangeRule:  # type: ignore[override]
        # A clamp's bounds only widen, so what lies within the old ones lies within the new.
        return self.activation.ranges

    @property
    def name(self) -> str:
        return self.activation.name

    def __call__(self, x: Array, factors: Array) -> Array:
        return self.activation(x * factors) / factors


def plain(op: Op) -> Op:
    """The activation behind a rescaled one, or the op itself."""
    return op.activation if isinstance(op, Rescaled) else op


def is_gated(op: Op) -> bool:
    """Whether an op is its input times a gate between 0 and 1."""
    return isinstance(plain(op), ops.Silu | ops.HardSwish)
