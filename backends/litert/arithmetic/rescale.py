"""The ops that take integer sums to an output's scale, and then to its codes."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jgraph.backends.integer.rounding import divide, rounded
from jgraph.backends.litert.arithmetic.fixed_point import Multiplier, high_product, round_away, shift_right_up
from jgraph.backends.xla.fusion import Store
from jgraph.ir.range_rules import NotQuantized
from jgraph.numerics.arrays import Array
from jgraph.ops.base import Elementwise

# How a fixed-point product is rounded:
#   "twice": to the product's high half with ties upward, then by the shift with ties away from zero.
#   "twice_up": the same, with ties upward both times.
#   "short": once, with the multiplier cut to 15 bits so that a 48-bit sum fits.
Rounding = Literal["twice", "twice_up", "short"]

# Steps beyond this saturate every type of code, and still fit an int32.
_FAR = 2**30


@dataclass(frozen=True)
class CodeOp(Elementwise):
    """An elementwise step of an integer kernel."""

    ranges = NotQuantized()


class Centre(CodeOp):
    """Codes less their zero point, as int32."""

    def __call__(self, codes: Array, zero_point: Array) -> Array:
        return codes.astype(np.int32) - zero_point.astype(np.int32)


class FloatRescale(CodeOp):
    """Integers times a float32 factor, with ties to even, as XNNPACK rescales. The result is still a float."""

    def __call__(self, sums: Array, factor: Array) -> Array:
        return jnp.rint(sums.astype(np.float32) * factor)


@dataclass(frozen=True)
class FixedRescale(CodeOp):
    """Integers times a fixed-point `Multiplier`. `shrinks` promises that it is under 1/2, which saves some work."""

    rounding: Rounding = "twice"
    shrinks: bool = False

    def __call__(self, sums: Array, fraction: Array, exponent: Array) -> Array:
        multiplier = Multiplier(fraction, exponent)
        if self.rounding != "short" and self.shrinks:
            scaled = high_product(sums.astype(np.int32), fraction)
            # One less takes a negative tie away from zero.
            scaled = scaled + (scaled >> 31) if self.rounding == "twice" else scaled
            return ((scaled >> (-exponent - 1)) + 1) >> 1
        if self.rounding != "short":
            return multiplier.apply(sums.astype(np.int32), ties_up=self.rounding == "twice_up")
        with jax.enable_x64(True):
            bits = 15 - jnp.asarray(exponent, np.int64)
            product = sums.astype(np.int64) * multiplier.short_fraction().astype(np.int64)
            return shift_right_up(product, bits).astype(np.int32)


class RealRescale(CodeOp):
    """Integers times a factor in the factor's own precision, with ties away from zero."""

    def __call__(self, sums: Array, factor: Array) -> Array:
        return round_away(jnp.clip(rounded(sums.astype(factor.dtype) * factor), -_FAR, _FAR)).astype(np.int32)


class ShiftRight(CodeOp):
    """Integers over a power of two, with ties upward."""

    def __call__(self, x: Array, bits: Array) -> Array:
        return shift_right_up(x, bits)


@dataclass(frozen=True)
class ToSteps(CodeOp):
    """Real values over a scale, as whole numbers.

    The default interpreter multiplies by the reciprocal and rounds ties to even. tflite-micro divides, and rounds them
    away from zero.
    """

    by_reciprocal: bool

    def __call__(self, x: Array, scale: Array) -> Array:
        if self.by_reciprocal:
            return jnp.rint(x.astype(np.float32) * divide(np.float32(1), scale))
        return round_away(jnp.clip(divide(x, scale), -_FAR, _FAR))


class Saturate(CodeOp):
    """Steps from zero as codes of the zero point's type, from `low` to `high`."""

    def __call__(self, steps: Array, zero_point: Array, low: Array, high: Array) -> Array:
        zero, low, high = (value.astype(steps.dtype) for value in (zero_point, low, high))
        # Codes are a quarter the size of sums, so they are what the next layer should read.
        return Store()((jnp.clip(steps, low - zero, high - zero) + zero).astype(zero_point.dtype))
