"""Fixed-point arithmetic as LiteRT's builtin kernels and tflite-micro do it.

A real multiplier is a 31-bit fraction and a power of two (Jacob et al., "Quantization and Training of Neural Networks
for Efficient Integer-Arithmetic-Only Inference", 2018). The functions of one variable follow the gemmlowp library,
since their last bit decides which way a code is rounded. "Qn" is a number of 32 bits, or of `width` bits, of which n
lie between the sign and the binary point. Those functions hold such numbers in int64 arrays.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jgraph.numerics.arrays import Array, namespace


class Multiplier(NamedTuple):
    """The real number `fraction / 2^31 * 2^exponent`, as int32 arrays."""

    fraction: Array
    exponent: Array

    @classmethod
    def of(cls, real: ArrayLike) -> "Multiplier":
        """The nearest to a real number, or to each of an array of them."""
        mantissa, exponent = np.frexp(np.asarray(real, np.float64))
        fraction = round_away(mantissa * 2**31)
        overflows = fraction == 2**31
        fraction, exponent = np.where(overflows, fraction / 2, fraction), np.where(overflows, exponent + 1, exponent)
        vanishes = exponent < -31
        return cls(np.where(vanishes, 0, fraction).astype(np.int32), np.where(vanishes, 0, exponent).astype(np.int32))

    def apply(self, x: Array, ties_up: bool = False) -> Array:
        """`x` times this, rounded twice: to the product's high half, and then by the shift.

        The shift's ties go away from zero, or with `ties_up` upward, as they do in vector instructions.
        """
        xp = namespace(x, self.exponent)
        scaled = high_product(x << xp.maximum(self.exponent, 0), self.fraction)
        bits = xp.maximum(-self.exponent, 0)
        return shift_right_up(scaled, bits) if ties_up else shift_right(scaled, bits)

    def short_fraction(self) -> Array:
        """The fraction rounded to 15 bits."""
        return namespace(self.fraction).minimum(shift_right_up(self.fraction >> 15, 1), 2**15 - 1)


def round_away(x: Array) -> Array:
    """The nearest whole numbers, with ties away from zero, as C's `round` gives them."""
    xp = namespace(x)
    whole = xp.trunc(x)
    return xp.where(abs(x - whole) >= 0.5, whole + xp.sign(x), whole)


def high_product(a: Array, b: Array, width: int = 32) -> Array:
    """The high half of twice the product of two integers of this width, with ties upward, in the dtype of `a`."""
    xp = namespace(a, b)
    with jax.enable_x64(True):
        product = xp.asarray(a).astype(np.int64) * xp.asarray(b).astype(np.int64)
        return ((product + 2 ** (width - 2)) >> (width - 1)).astype(a.dtype)


def shift_right(x: Array, bits: Array) -> Array:
    """`x / 2^bits`, with ties away from zero."""
    mask = ~(namespace(x, bits).full_like(bits, -1, x.dtype) << bits)
    threshold = (mask >> 1) + (x < 0).astype(x.dtype)
    return (x >> bits) + ((x & mask) > threshold).astype(x.dtype)


def shift_right_up(x: Array, bits: Array) -> Array:
    """`x / 2^bits`, with ties upward. It adds the highest bit that is dropped, since adding half could overflow."""
    drops_any = bits > 0
    return (x >> bits) + ((x >> (bits - drops_any)) & drops_any)


def shift_left(x: Array, bits: int, width: int = 32) -> Array:
    """`x * 2^bits`, saturated to a signed integer of this width."""
    return namespace(x).clip(x << bits, -(2 ** (width - 1)), 2 ** (width - 1) - 1)


def exp_of_negative(x: np.ndarray, integer_bits: int, width: int = 32) -> np.ndarray:
    """exp(x) as a Q0, for x <= 0 with at most 5 integer bits.

    A polynomial gives it for the last quarter of x, and each higher bit that is set contributes a constant factor.
    """
    times = functools.partial(high_product, width=width)
    fraction_bits = width - 1 - integer_bits
    quarter = 1 << (fraction_bits - 2)
    last_quarter = (x & (quarter - 1)) - quarter
    # Four terms of the Taylor series around -1/8.
    offset = (last_quarter << integer_bits) + _q0(1 / 8, width)
    square = times(offset, offset)
    higher = times(shift_right(times(square, square), 2) + times(square, offset), _q0(1 / 3, width))
    centre = _q0(math.exp(-1 / 8), width)
    result = np.minimum(centre + times(offset + shift_right(higher + square, 1), centre), _one(width))
    for power in range(-2, integer_bits):
        is_set = (last_quarter - x) & (1 << (fraction_bits + power)) != 0
        result = np.where(is_set, times(result, _q0(math.exp(-(2.0**power)), width)), result)
    return np.where(x == 0, _one(width), result)


def reciprocal_of_one_plus(x: Array, width: int = 32) -> Array:
    """1 / (1 + x) as a Q0, for a Q0 from 0 to 1."""
    return shift_left(_two_over_one_plus(x, width), 1, width)


def logistic(x: np.ndarray, integer_bits: int, width: int = 32) -> np.ndarray:
    """The sigmoid, as a Q0."""
    upper = reciprocal_of_one_plus(exp_of_negative(-abs(x), integer_bits, width), width)
    return np.select([x > 0, x < 0], [upper, _one(width) - upper], _q0(1 / 2, width))


def tanh(x: np.ndarray, integer_bits: int, width: int = 32) -> np.ndarray:
    """The hyperbolic tangent, as a Q0. With one more integer bit, the same bits are twice the number."""
    ratio = _two_over_one_plus(exp_of_negative(-abs(x), integer_bits + 1, width), width)
    return np.sign(x) * shift_left(ratio - _q0(1 / 4, width), 2, width)


def logarithm(x: Array) -> Array:
    """The natural logarithm of a Q12 of at least 1, as a Q5.

    x is split into an odd power of the fourth root of 2, and a mantissa near that root's reciprocal, whose logarithm
    is a ratio of two polynomials.
    """
    root, half_root = 2**0.25, _q0(math.sqrt(0.5))
    # There are two candidates for the split, and the one with the smaller mantissa is right.
    shifts = [jax.lax.clz(each.astype(np.int32)).astype(np.int64) - 1 for each in (x, high_product(x, half_root))]
    first = shift_left(high_product(x << shifts[0], half_root), 1)
    mantissa = jnp.minimum(first, jnp.minimum(x << shifts[1], _one(32)))
    power = jnp.maximum(((11 - shifts[0]) << 25) + 2**23, ((12 - shifts[1]) << 25) - 2**23)
    mean, gap = (mantissa + _q0(1 / root) + 1) >> 1, 2 * (mantissa - _q0(1 / root))
    square = high_product(gap, gap)
    above = high_product(gap, mantissa) + high_product(high_product(gap, square), _q0(11 / 240 * root))
    below = high_product(mean, _q0(2 / root - root) + gap + high_product(square, _q0(root / 20)))
    reciprocal = reciprocal_of_one_plus(below + high_product(gap, _q0(root / 4)))
    return shift_left(high_product(power, _q0(math.log(2))) + high_product(shift_right(above, 6), reciprocal), 1)


def inverse_square_root(x: np.ndarray) -> Multiplier:
    """1 / sqrt(x) for positive integers under 2^29, by five steps of Newton's method in Q3."""
    pairs = (31 - np.frexp(x)[1]) // 2 - 1
    half = shift_right((x << 2 * pairs) >> 1, 1)
    root = np.full_like(x, 2**28)
    for _ in range(5):
        cube = shift_left(high_product(high_product(root, root), root), 6)
        root = shift_left(high_product(root, 3 << 27) - high_product(half, cube), 3)
    root = high_product(root, _q0(math.sqrt(0.5))) << np.maximum(pairs - 11, 0)
    return Multiplier(np.where(x > 1, root, _one(32)), np.where(x > 1, np.minimum(pairs - 11, 0), 0))


def _two_over_one_plus(x: Array, width: int) -> Array:
    """2 / (1 + x) as a Q2, by three steps of Newton's method from the best linear guess."""
    half_denominator = (x + _one(width) + 1) >> 1
    estimate = _q0(48 / 17 / 4, width) + high_product(half_denominator, _q0(-32 / 17 / 4, width), width)
    for _ in range(3):
        error = _q0(1 / 4, width) - high_product(half_denominator, estimate, width)
        estimate = estimate + shift_left(high_product(estimate, error, width), 2, width)
    return estimate


def _q0(real: float, width: int = 32) -> int:
    return round(real * 2 ** (width - 1))


def _one(width: int) -> int:
    """The largest Q0, which stands for 1."""
    return 2 ** (width - 1) - 1
