"""Circular and hyperbolic functions."""

import math

from jgraph.ir.range_rules import Bounded, Measured
from jgraph.ops.elementwise import Unary


class Sin(Unary):
    """The sine of an angle in radians."""

    function = "sin"
    ranges = Bounded(-1, 1)


class Cos(Unary):
    """The cosine of an angle in radians."""

    function = "cos"
    ranges = Bounded(-1, 1)


class Tan(Unary):
    """The tangent of an angle in radians."""

    function = "tan"
    ranges = Measured()


class Asin(Unary):
    """The inverse sine, in radians."""

    function = "arcsin"
    ranges = Bounded(-math.pi / 2, math.pi / 2)


class Acos(Unary):
    """The inverse cosine, in radians."""

    function = "arccos"
    ranges = Bounded(0, math.pi)


class Atan(Unary):
    """The inverse tangent, in radians."""

    function = "arctan"
    ranges = Bounded(-math.pi / 2, math.pi / 2)


class Sinh(Unary):
    """The hyperbolic sine."""

    function = "sinh"
    ranges = Measured()


class Cosh(Unary):
    """The hyperbolic cosine."""

    function = "cosh"
    ranges = Measured(0, 15)


class Asinh(Unary):
    """The inverse hyperbolic sine."""

    function = "arcsinh"
    ranges = Measured()


class Acosh(Unary):
    """The inverse hyperbolic cosine."""

    function = "arccosh"
    ranges = Measured(0, 15)


class Atanh(Unary):
    """The inverse hyperbolic tangent."""

    function = "arctanh"
    ranges = Measured()
