"""Checks what a caller passes against what the graph declares."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from jgraph.errors import DataError
from jgraph.ir import Descriptor
from jgraph.numerics.arrays import Array, to_jax

# What a caller passes: an array, or one for each input by name.
Inputs = ArrayLike | Mapping[str, ArrayLike]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Pinned:
    """An array that is part of the program: it passes through `jit` as it is, and another value compiles anew."""

    shape: tuple[int, ...]
    dtype: np.dtype
    data: bytes

    @classmethod
    def of(cls, value: Array) -> "Pinned":
        value = np.asarray(value)
        return cls(value.shape, value.dtype, value.tobytes())

    @property
    def value(self) -> np.ndarray:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


def check_inputs(declared: Mapping[str, Descriptor], given: Inputs) -> dict[str, Array]:
    """An array or a dict of arrays as the graph's inputs, in their declared dtypes."""
    listed = ", ".join(f"{name!r}: {descriptor}" for name, descriptor in declared.items())
    if not isinstance(given, Mapping):
        if len(declared) != 1:
            raise DataError(f"the graph has {len(declared)} inputs, so pass a dict by name: {{{listed}}}.")
        given = dict.fromkeys(declared, given)
    if given.keys() != declared.keys():
        faults = [f"{name!r} is missing" for name in declared if name not in given]
        faults += [f"there is no input {name!r}" for name in given if name not in declared]
        raise DataError(f"{' and '.join(faults)}. The graph takes {{{listed}}}.")
    return {name: _check(name, descriptor, given[name]) for name, descriptor in declared.items()}


def _check(name: str, descriptor: Descriptor, given: Any) -> Array:
    value = _as_array(name, given)
    found = f"input {name!r} takes {descriptor}, not {value.dtype.name}[{','.join(map(str, value.shape))}]"
    if value.ndim != descriptor.ndim:
        hint = " Add a batch axis with x[None]." if value.ndim == descriptor.ndim - 1 else ""
        raise DataError(f"{found}: it needs {descriptor.ndim} axes.{hint}")
    for axis, (size, wanted, dynamic) in enumerate(zip(value.shape, descriptor.shape, descriptor.dynamic)):
        if not dynamic and size != wanted:
            raise DataError(f"{found}: axis {axis} has the fixed size {wanted}.")
    dtype = descriptor.dtype
    if value.dtype == dtype:
        return value
    if jnp.issubdtype(dtype, jnp.floating):
        # Integers in an array are most often pixels that were never normalized. Python's are just numbers.
        fits = jnp.issubdtype(value.dtype, jnp.floating) or (value.dtype.kind in "iu" and not hasattr(given, "dtype"))
    else:
        fits = jnp.issubdtype(value.dtype, jnp.integer) or value.dtype == bool
        if fits:
            _check_range(found, value, dtype)
    if not fits:
        raise DataError(f"{found}. If these are the values that the model expects, convert them with astype.")
    return to_jax(value, dtype) if isinstance(value, jax.Array) else value.astype(dtype)


def _as_array(name: str, value: Any) -> Array:
    if isinstance(value, jax.Array):
        return value
    try:
        return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (TypeError, ValueError) as error:
        raise DataError(f"input {name!r} takes an array, and this {type(value).__name__} is none: {error}") from error


def _check_range(found: str, value: Array, dtype: np.dtype) -> None:
    if isinstance(value, jax.core.Tracer) or not value.size:
        return
    least, greatest = (0, 1) if dtype.kind == "b" else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
    values = np.asarray(value)
    for extreme in (int(values.min()), int(values.max())):
        if not least <= extreme <= greatest:
            raise DataError(f"{found}: {extreme} does not fit.")
