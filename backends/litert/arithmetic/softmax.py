"""Softmax of codes. Every engine looks up the exponential of each code's distance from its row's largest."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jgraph.backends.integer.rounding import divide, rounded, sum_in_order
from jgraph.backends.integer.tables import look_up
from jgraph.backends.litert.arithmetic import fixed_point
from jgraph.backends.litert.arithmetic.fixed_point import (
    Multiplier,
    high_product,
    round_away,
    shift_right,
    shift_right_up,
)
from jgraph.backends.litert.arithmetic.kernel import Kernel
from jgraph.backends.litert.arithmetic.tables import interpolate, knots
from jgraph.ir.range_rules import NotQuantized
from jgraph.numerics.arrays import Array
from jgraph.ops.base import AlongAxis

# The integer bits of a distance, and of a sum of exponentials, in tflite-micro.
_DISTANCE_BITS, _SUM_BITS = 5, 12


def softmax(k: Kernel) -> None:
    """SOFTMAX."""
    assert isinstance(k.op, AlongAxis)
    axis, x, scale, output = k.op.axis, k.codes(0), k.grid(0).scale, k.output
    if k.is_16_bit:
        k.finish(k.add(WideSoftmax(axis), x, *_wide_tables(scale, np.float32 if k.library == "micro" else np.float64)))
    elif k.library == "micro":
        bits = 8 * output.zero_point.itemsize
        k.finish_with_codes(k.add(FixedSoftmax(axis, bits), x, _fixed_tables(scale)[1]))
    else:
        k.finish(k.add(FloatSoftmax(axis), x, _float_exponentials(scale), output.scale))


def log_softmax(k: Kernel) -> None:
    """LOG_SOFTMAX."""
    assert isinstance(k.op, AlongAxis)
    scale = k.grid(0).scale
    if k.library == "micro":
        k.finish(k.add(FixedLogSoftmax(k.op.axis), k.codes(0), *_fixed_tables(scale)))
    else:
        k.finish(k.add(FloatLogSoftmax(k.op.axis), k.codes(0), _float_exponentials(scale), scale, k.output.scale))


@dataclass(frozen=True)
class CodeSoftmax(AlongAxis):
    """What the kernels share."""

    ranges = NotQuantized()

    def distances(self, codes: Array) -> Array:
        """How far each code lies under its row's largest, as int32."""
        wide = jnp.asarray(codes).astype(np.int32)
        return wide.max(self.axis, keepdims=True) - wide


class FloatSoftmax(CodeSoftmax):
    """LiteRT's for 8 bits, which works in float32."""

    def __call__(self, codes: Array, exponentials: Array, output_scale: Array) -> Array:
        powers = look_up(exponentials, self.distances(codes))
        steps = rounded(powers * divide(np.float32(1), sum_in_order(powers, self.axis) * output_scale))
        return jnp.floor(steps + 0.5) if codes.dtype == np.uint8 else round_away(steps)


class FloatLogSoftmax(CodeSoftmax):
    """LiteRT's, which works in float32."""

    def __call__(self, codes: Array, exponentials: Array, scale: Array, output_scale: Array) -> Array:
        total = sum_in_order(look_up(exponentials, self.distances(codes)), self.axis)
        with jax.enable_x64(True):
            logarithm = jnp.log(total.astype(np.float64)).astype(np.float32)
        values = jnp.asarray(codes).astype(np.float32)
        offset = divide(rounded(values.max(self.axis, keepdims=True) * scale) + logarithm, output_scale)
        return jnp.rint(rounded(values * divide(scale, output_scale)) - offset)


@dataclass(frozen=True)
class FixedSoftmax(CodeSoftmax):
    """tflite-micro's for 8 bits, which gives codes of `bits` bits that start from the least one."""

    bits: int = 8

    def __call__(self, codes: Array, exponentials: Array) -> Array:
        powers = look_up(exponentials, self.distances(codes))
        total = shift_right(powers, _SUM_BITS).sum(self.axis, np.int32, keepdims=True)
        zeros = jax.lax.clz(total)
        with jax.enable_x64(True):
            mantissa = (total.astype(np.int64) << zeros.astype(np.int64)) - 2**31
            reciprocal = fixed_point.reciprocal_of_one_plus(mantissa).astype(np.int32)
        shift = jnp.minimum(_SUM_BITS - zeros + 31 - self.bits, 31)
        return shift_right(high_product(powers, reciprocal), shift) - 2 ** (self.bits - 1)


class FixedLogSoftmax(CodeSoftmax):
    """tflite-micro's, which gives steps of 1/16."""

    def __call__(self, codes: Array, differences: Array, exponentials: Array) -> Array:
        distances = self.distances(codes)
        total = shift_right(look_up(exponentials, distances), _SUM_BITS).sum(self.axis, np.int32, keepdims=True)
        with jax.enable_x64(True):
            logarithm = fixed_point.logarithm(total.astype(np.int64))
            logarithms = look_up(differences, distances).astype(np.int64) - logarithm
            return shift_right(logarithms, 31 - _DISTANCE_BITS - 4).astype(np.int32)


class WideSoftmax(CodeSoftmax):
    """Both engines' for 16 bits, which interpolates the exponential and the reciprocal in tables."""

    def __call__(self, codes: Array, exponentials: Array, reciprocals: Array) -> Array:
        powers = look_up(exponentials, self.distances(codes))
        total = powers.sum(self.axis, np.int32, keepdims=True)
        zeros = jax.lax.clz(total)
        mantissa = shift_right_up((total << (zeros - 1)) >> 13, 1)
        reciprocal = interpolate(reciprocals, jnp.clip(mantissa - 3 * 2**15, -(2**15), 2**15 - 1))
        return shift_right_up((powers * reciprocal) >> (30 - zeros), 1)


def _float_exponentials(scale: np.ndarray) -> np.ndarray:
    return np.exp((-scale * np.arange(256, dtype=np.float32)).astype(np.float64)).astype(np.float32)


def _fixed_tables(scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each distance, negated, as a Q5, and its exponential as a Q0. The kernels skip those that may not fit."""
    fraction_bits, distances = 31 - _DISTANCE_BITS, np.arange(256, dtype=np.int64)
    multiplier = Multiplier.of(min(np.float64(scale) * 2**fraction_bits, 2**31 - 1))
    fits = distances <= ((2**_DISTANCE_BITS - 1) << fraction_bits) >> int(multiplier.exponent)
    differences = np.where(fits, multiplier.apply(np.where(fits, -distances, 0)), -(2**31))
    powers = np.where(fits, fixed_point.exp_of_negative(differences, _DISTANCE_BITS), 0)
    return differences.astype(np.int32), powers.astype(np.int32)


def _wide_tables(scale: np.ndarray, dtype: type[np.floating]) -> tuple[np.ndarray, np.ndarray]:
    """The exponential of each distance, cut off at -10, and the knots of 1 / (1 + x) from 0 to 1."""
    span = dtype(2**16 - 1)
    exponential = knots(np.exp, 10 / span, 2**15 - 1, 2 / span)
    scaled = Multiplier.of(np.float64(scale) / (10 / 65535)).apply(-np.arange(2**16, dtype=np.int64))
    powers = interpolate(exponential, np.clip(scaled + 2**15 - 1, -(2**15), 2**15 - 1))
    return powers.astype(np.int32), knots(lambda x: 1 / (1 + x), 1 / span, -(2**15), 2 / span)
