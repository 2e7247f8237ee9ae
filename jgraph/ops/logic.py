"""Comparisons, and operations on truth values and bits."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from jgraph.ir.range_rules import NotQuantized
from jgraph.numerics.arrays import Array
from jgraph.ops.base import Elementwise, check_same_dtype
from jgraph.ops.elementwise import Binary, Unary


class Equal(Binary):
    function = "equal"
    ranges = NotQuantized()


class Less(Binary):
    function = "less"
    ranges = NotQuantized()


class LessOrEqual(Binary):
    function = "less_equal"
    ranges = NotQuantized()


class Greater(Binary):
    function = "greater"
    ranges = NotQuantized()


class GreaterOrEqual(Binary):
    function = "greater_equal"
    ranges = NotQuantized()


class And(Binary):
    function = "logical_and"
    ranges = NotQuantized()


class Or(Binary):
    function = "logical_or"
    ranges = NotQuantized()


class Xor(Binary):
    function = "logical_xor"
    ranges = NotQuantized()


class Not(Unary):
    function = "logical_not"
    ranges = NotQuantized()


class IsNaN(Unary):
    function = "isnan"
    ranges = NotQuantized()


@dataclass(frozen=True)
class IsInf(Elementwise):
    detect_negative: bool = True
    detect_positive: bool = True
    ranges = NotQuantized()

    def __call__(self, x: Array) -> Array:
        return ((x == -np.inf) & self.detect_negative) | ((x == np.inf) & self.detect_positive)


class BitwiseAnd(Binary):
    function = "bitwise_and"
    ranges = NotQuantized()


class BitwiseOr(Binary):
    function = "bitwise_or"
    ranges = NotQuantized()


class BitwiseXor(Binary):
    function = "bitwise_xor"
    ranges = NotQuantized()


class BitwiseNot(Unary):
    function = "invert"
    ranges = NotQuantized()


@dataclass(frozen=True)
class BitShift(Elementwise):
    direction: Literal["LEFT", "RIGHT"]
    ranges = NotQuantized()

    def __call__(self, x: Array, amount: Array) -> Array:
        check_same_dtype(x, amount)
        return x << amount if self.direction == "LEFT" else x >> amount
