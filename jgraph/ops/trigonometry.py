"""Circular and hyperbolic functions."""

import math

from jgraph.ir.range_rules import Bounded, Measured
from jgraph.ops.elementwise import Unary


class Sin(Unary):
    function = "sin"
    ranges = Bounded(-1, 1)


class Cos(Unary):
    function = "cos"
    ranges = Bounded(-1, 1)


class Tan(Unary):
    function = "tan"
    ranges = Measured()


class Asin(Unary):
    function = "arcsin"
    ranges = Bounded(-math.pi / 2, math.pi / 2)


class Acos(Unary):
    function = "arccos"
    ranges = Bounded(0, math.pi)


class Atan(Unary):
    function = "arctan"
    ranges = Bounded(-math.pi / 2, math.pi / 2)


class Sinh(Unary):
    function = "sinh"
    ranges = Measured()


class Cosh(Unary):
    function = "cosh"
    ranges = Measured(0, 15)


class Asinh(Unary):
    function = "arcsinh"
    ranges = Measured()


class Acosh(Unary):
    function = "arccosh"
    ranges = Measured(0, 15)


class Atanh(Unary):
    function = "arctanh"
    ranges = Measured()
