"""Arithmetic and casts, position by position."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jgraph.ir.range_rules import Bounded, Measured, SameAsInput, UnionOfInputs
from jgraph.numerics.arrays import Array, namespace
from jgraph.ops.base import Elementwise, check_same_dtype


@dataclass(frozen=True)
class Unary(Elementwise):
    """An op that is one NumPy function of one input."""

    function: ClassVar[str]

    def __call__(self, x: Array) -> Array:
        return getattr(namespace(x), self.function)(x)


@dataclass(frozen=True)
class Binary(Elementwise):
    """An op that is one NumPy function of two inputs of one dtype."""

    function: ClassVar[str]

    def __call__(self, a: Array, b: Array) -> Array:
        check_same_dtype(a, b)
        return getattr(namespace(a, b), self.function)(a, b)


@dataclass(frozen=True)
class Variadic(Elementwise):
    """An op that folds a NumPy function over any number of inputs of one dtype."""

    function: ClassVar[str]

    def __call__(self, first: Array, *rest: Array) -> Array:
        check_same_dtype(first, *rest)
        return functools.reduce(getattr(namespace(first, *rest), self.function), rest, first)


class Add(Binary):
    """`a + b`."""

    function = "add"
    ranges = Measured(-20, 20)


class Sub(Binary):
    """`a - b`."""

    function = "subtract"
    ranges = Measured(-20, 20)


class Mul(Binary):
    """`a * b`."""

    function = "multiply"
    ranges = Measured()


class Div(Elementwise):
    """`a / b`. Integers round toward zero, and give 0 where `b` is 0."""

    ranges = Measured()

    def __call__(self, a: Array, b: Array) -> Array:
        check_same_dtype(a, b)
        if not jnp.issubdtype(a.dtype, np.integer):
            return a / b
        xp = namespace(a, b)
        return xp.where(b == 0, 0, (a - xp.fmod(a, b)) // b)


@dataclass(frozen=True)
class Mod(Elementwise):
    """The remainder, with the divisor's sign, or with the dividend's if `fmod` is set."""

    fmod: bool = False
    ranges = Measured()

    def __call__(self, a: Array, b: Array) -> Array:
        check_same_dtype(a, b)
        xp = namespace(a, b)
        return xp.fmod(a, b) if self.fmod else xp.mod(a, b)


class Pow(Elementwise):
    """A power, in the base's dtype."""

    ranges = Measured()

    def __call__(self, base: Array, exponent: Array) -> Array:
        if base.dtype.kind in "iu" and exponent.dtype.kind in "iu":
            # A negative power is a fraction that rounds to 0, unless the base is 1 or -1. NumPy would refuse it.
            power = jnp.power(base, abs(exponent).astype(base.dtype))
            return jnp.where((exponent < 0) & (abs(base) != 1), 0, power)
        return Cast(base.dtype.name)(namespace(base, exponent).power(base, exponent))


class Max(Variadic):
    """The greatest of its inputs at each position."""

    function = "maximum"
    ranges = UnionOfInputs()


class Min(Variadic):
    """The least of its inputs at each position."""

    function = "minimum"
    ranges = UnionOfInputs()


class Abs(Unary):
    """The absolute value."""

    function = "abs"
    ranges = Measured(0, 15)


class Neg(Unary):
    """`-x`."""

    function = "negative"
    ranges = Measured()


class Exp(Unary):
    """`e` to the power `x`."""

    function = "exp"
    ranges = Measured(0, 15)


class Log(Unary):
    """The natural logarithm."""

    function = "log"
    ranges = Measured()


class Sqrt(Unary):
    """The square root."""

    function = "sqrt"
    ranges = Measured(0, 15)


class Reciprocal(Unary):
    """`1 / x`."""

    function = "reciprocal"
    ranges = Measured()


class Floor(Unary):
    """Rounds down to a whole number."""

    function = "floor"
    ranges = Measured()


class Ceil(Unary):
    """Rounds up to a whole number."""

    function = "ceil"
    ranges = Measured()


class Round(Unary):
    """Rounds to the nearest whole number, and ties to the even one."""

    function = "rint"
    ranges = Measured()


class Sign(Unary):
    """-1 for a negative value, 0 for zero, and 1 for a positive value."""

    function = "sign"
    ranges = Bounded(-1, 1)


class Erf(Elementwise):
    """The error function."""

    ranges = Bounded(-1, 1)

    def __call__(self, x: Array) -> Array:
        return jax.lax.erf(x)


class Where(Elementwise):
    """`a` where the condition holds, and `b` elsewhere."""

    ranges = UnionOfInputs((1, 2))

    def __call__(self, condition: Array, a: Array, b: Array) -> Array:
        check_same_dtype(a, b)
        return namespace(condition, a, b).where(condition, a, b)


class Identity(Elementwise):
    """Gives a tensor a second name."""

    ranges = SameAsInput()

    def __call__(self, x: Array) -> Array:
        return x


@dataclass(frozen=True)
class Print(Elementwise):
    """Prints its input whenever it runs, and passes it on. An ONNX file leaves the printing out."""

    label: str = ""
    ranges = SameAsInput()

    def __call__(self, x: Array) -> Array:
        jax.debug.print(self.label.replace("{", "{{").replace("}", "}}") + ": {}", x)
        return x

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return False  # A split batch would be printed in pieces.


@dataclass(frozen=True)
class Cast(Elementwise):
    """Converts to the dtype of this name, such as "float32".

    From floats to integers it rounds toward zero, saturates, and gives 0 for NaN.
    """

    to: str
    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        dtype = jax.dtypes.canonicalize_dtype(np.dtype(self.to))
        if namespace(x) is np and jnp.issubdtype(x.dtype, jnp.floating) and jnp.issubdtype(dtype, jnp.integer):
            return _saturating_cast(x, dtype)
        return x.astype(dtype)


def _saturating_cast(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """What XLA computes. NumPy's own result is undefined for a value that does not fit."""
    limits = jnp.iinfo(dtype)
    x = x.astype(np.float64)
    # The greatest 64-bit integer is not a float64, so clipping the floats would not do.
    too_large = x >= float(limits.max)
    fitting = np.where(too_large | np.isnan(x), 0, np.maximum(np.trunc(x), float(limits.min)))
    return np.where(too_large, np.array(limits.max, dtype), fitting.astype(dtype))
