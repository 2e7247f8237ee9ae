"""Quantize, dequantize and fake-quant, with ONNX's rounding: ties go to even, and codes saturate.

`quantize` and `dequantize` give NumPy arrays for NumPy arrays, so that weights cost no compilation.
"""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from jgraph.numerics.arrays import Array, divide_exactly, namespace
from jgraph.numerics.formats import Format
from jgraph.numerics.parameters import spread


def quantize(
    x: Array,
    scale: Array,
    zero_point: Array = 0,
    format: Format | str | None = None,
    *,
    axis: int | None = None,
    block_size: int = 0,
) -> Array:
    """`clip(round(x / scale) + zero_point)`, as codes of `format`: by default the zero point's type, or uint8.

    >>> quantize(np.array([-1.0, 0.25, 0.75, 100.0]), 0.5, 0, "int8")
    array([ -2,   0,   2, 127], dtype=int8)
    """
    format = _choose_format(format, zero_point)
    xp = namespace(x, scale, zero_point)
    x = xp.asarray(x, np.float32)
    scale, zero_point = _spread_both(scale, zero_point, x.shape, axis, block_size)
    least, greatest = format.bounds
    with np.errstate(over="ignore"):
        steps = divide_exactly(x, scale)
    if format.is_float:
        return xp.asarray(xp.clip(steps + zero_point, least, greatest)).astype(format.storage)
    # 2^31 - 1 is no float32, and the next one above it would wrap.
    return xp.asarray(xp.clip(xp.rint(steps) + zero_point, least, min(greatest, 2**31 - 128))).astype(format.storage)


def dequantize(
    codes: Array, scale: Array, zero_point: Array = 0, *, axis: int | None = None, block_size: int = 0
) -> Array:
    """`(codes - zero_point) * scale`, in float32."""
    codes = namespace(codes, scale, zero_point).asarray(codes)
    scale, zero_point = _spread_both(scale, zero_point, codes.shape, axis, block_size)
    return (codes.astype(np.float32) - zero_point) * scale


def fake_quant(
    x: Array,
    scale: Array,
    zero_point: Array = 0,
    format: Format | str | None = None,
    *,
    axis: int | None = None,
    block_size: int = 0,
) -> jax.Array:
    """Quantizes and dequantizes in float arithmetic; a tie may land one step from `quantize`'s.

    The gradient passes straight through the rounding and is zero where `x` is clipped. The scale's gradient is that
    of learned step size quantization (Esser et al., 2020).
    """
    format = _choose_format(format, zero_point)
    x = jnp.asarray(x, np.float32)
    scale, zero_point = _spread_both(scale, zero_point, x.shape, axis, block_size)
    least, greatest = format.bounds
    return snap(x, scale, least - zero_point, greatest - zero_point, format.dtype if format.is_float else None)


def snap(x: Array, scale: Array, least: Array, greatest: Array, float_type: str | None = None) -> jax.Array:
    """Fake-quant with its bounds as values, counted in steps from zero, so that one program serves every bit width."""
    steps = _clip(x * (1 / scale), least, greatest)
    return _pass_gradient(steps, _round_to_float(steps, float_type) if float_type else jnp.rint(steps)) * scale


@jax.custom_jvp
def _clip(x: Array, low: Array, high: Array) -> Array:
    return jnp.clip(x, low, high)


@_clip.defjvp
def _clip_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    # A value on a bound keeps its whole gradient, where jnp.clip would halve it.
    x, low, high = primals
    return _clip(x, low, high), jnp.where((x >= low) & (x <= high), tangents[0], 0)


@jax.custom_jvp
def _pass_gradient(x: Array, rounded: Array) -> Array:
    return rounded


_pass_gradient.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


def _round_to_float(x: Array, dtype: str) -> Array:
    """Rounds to a small float type in arithmetic, because XLA may drop a cast and its reverse."""
    info = ml_dtypes.finfo(np.dtype(dtype))
    exponent_bits = jax.lax.bitcast_convert_type(x, np.int32) & 0x7F800000
    power = jnp.maximum(jax.lax.bitcast_convert_type(exponent_bits, np.float32), float(info.smallest_normal))
    step = power * float(info.eps)
    return jnp.rint(x / step) * step


def _choose_format(format: Format | str | None, zero_point: Array) -> Format:
    if format is not None:
        return Format.of(format)
    is_code = hasattr(zero_point, "dtype") and zero_point.dtype.itemsize <= 2
    return Format.of(zero_point.dtype if is_code else "uint8")


def _spread_both(
    scale: Array, zero_point: Array, shape: tuple[int, ...], axis: int | None, block_size: int
) -> tuple[Array, ...]:
    return tuple(
        spread(namespace(value).asarray(value).astype(np.float32), shape, axis, block_size)
        for value in (scale, zero_point)
    )
