"""How a range of values passes through an op. Every op states one of these."""

import math
from dataclasses import dataclass


class RangeRule:
    """The base of the rules."""


@dataclass(frozen=True)
class Measured(RangeRule):
    """The output's range comes from data. Without data it is taken to be [low, high]."""

    low: float = -15.0
    high: float = 15.0


@dataclass(frozen=True)
class SameAsInput(RangeRule):
    """Every output holds only values of the first input, so they share its scale and zero point."""


@dataclass(frozen=True)
class UnionOfInputs(RangeRule):
    """The output holds only values of these inputs (all by default), and perhaps zero."""

    inputs: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Averaged(RangeRule):
    """The output lies within the first input's range, and is measured when there is data."""


@dataclass(frozen=True)
class Clamped(RangeRule):
    """The output is the first input cut to [low, high], which a saturating Quantize can do in its place."""

    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class Bounded(RangeRule):
    """The output lies in [low, high] whatever the input."""

    low: float
    high: float


@dataclass(frozen=True)
class NotQuantized(RangeRule):
    """The output is an index, a mask, a shape or already a code."""
