"""What the op families share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jgraph.ir import Op
from jgraph.numerics.arrays import Array, is_64_bit, is_float

# "channels_first" is ONNX's NCHW with OIHW weights; "channels_last" is Flax's NHWC with HWIO weights. Any rank.
Layout = Literal["channels_first", "channels_last"]

LONGEST_AXIS = 2**26


@dataclass(frozen=True)
class Elementwise(Op):
    """An op that maps each position of its broadcast inputs to the same position of its output."""

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return True


@dataclass(frozen=True)
class AlongAxis(Op):
    """An op that mixes values along one axis only."""

    axis: int = -1

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0 and axis != self.axis % inputs[0].ndim


def check_same_dtype(*inputs: Array) -> None:
    """Refuses the implicit promotion that NumPy and JAX would do, and ONNX does not."""
    if len({value.dtype for value in inputs if value is not None}) > 1:
        raise TypeError("their dtypes must be equal")


def check_float(*inputs: Array) -> None:
    """Refuses codes and other integers where real values are meant."""
    check_same_dtype(*inputs)
    if not is_float(inputs[0].dtype):
        raise TypeError("it needs floats; cast or dequantize first")


def check_indices(indices: Array) -> None:
    """Refuses indices that are not integers."""
    if indices.dtype.kind not in "iu":
        raise TypeError("its indices must be integers")


def check_length(length: int) -> None:
    """Refuses an axis too long to index, before anything of that length is allocated."""
    if not 0 <= length <= LONGEST_AXIS:
        raise ValueError(f"an axis of its output would have length {length:,}, and the limit is {LONGEST_AXIS:,}")


def as_indices(x: Array) -> Array:
    """Positions in ONNX's int64, as far as JAX computes in it."""
    return x.astype(jax.dtypes.canonicalize_dtype(np.int64))


def position_of(extreme: Literal["max", "min"], x: Array, axis: int) -> Array:
    """Where the first maximum or minimum lies along an axis. A NaN counts as either."""
    axis = normalize_axis_index(axis, x.ndim)
    if isinstance(x, np.ndarray):
        return x.argmax(axis) if extreme == "max" else x.argmin(axis)
    # JAX expands its search into simpler steps after tracing, when 64-bit mode may be off. So it gets no 64-bit type.
    if is_64_bit(x.dtype):
        return jax.lax.argmax((x == getattr(x, extreme)(axis, keepdims=True)) | (x != x), axis, np.int32)
    return (jax.lax.argmax if extreme == "max" else jax.lax.argmin)(x, axis, np.int32)


def widen(x: Array) -> Array:
    """Half precision as float32, for sums that would overflow or lose their small terms."""
    return x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x
