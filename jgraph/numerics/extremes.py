"""The per-item min-max reduction.

A minimum, a maximum and a check for NaN each read the whole array. On a CPU, an array that is too large for the cache
is therefore first folded in one pass, block by block, to a small array of partial results.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jgraph.errors import ShapeError
from jgraph.machine import COMPILER_OPTIONS
from jgraph.numerics.arrays import Array, is_64_bit, is_float

# An array with more values does not stay in a CPU's cache from one reduction to the next.
MOST_CACHED_VALUES = 2**22
# A block of so many rows and lanes folds to one row.
ROWS = 64
LANES = 32


def min_max(x: Array, axes: int | tuple[int, ...] = 3) -> Array:
    """One (minimum, maximum) pair per item, shaped `[..., 2]`. An item with a NaN gives NaN.

    Args:
        x: The values.
        axes: How many trailing axes to reduce, or which axes. All others are batches.

    Returns:
        The pairs, in the dtype of `x`.

    Raises:
        ShapeError: One of the axes does not exist or is empty.

    Example:
        >>> import jgraph as jg
        >>> jg.numerics.min_max([[3, 1, 2], [-5, 0, 5]], axes=1).tolist()
        [[1, 3], [-5, 5]]
    """
    # JAX would narrow 64-bit values, so NumPy reduces those itself.
    stays_on_host = isinstance(x, np.ndarray) and is_64_bit(x.dtype) and not jax.enable_x64.value
    x = x if stays_on_host else jnp.asarray(x)
    if isinstance(axes, int):
        if not 0 <= axes <= x.ndim:
            raise ShapeError(f"min_max cannot reduce the last {axes} axes of shape {x.shape}; pass axes=.")
        axes = tuple(range(x.ndim - axes, x.ndim))
    if not all(-x.ndim <= axis < x.ndim and x.shape[axis] for axis in axes):
        raise ShapeError(f"min_max cannot reduce axes {axes} of shape {x.shape}: each must exist and hold a value.")
    axes = tuple(sorted({axis % x.ndim for axis in axes}))
    if stays_on_host:
        return np.stack([x.min(axes), x.max(axes)], axis=-1)
    if not _is_worth_folding(x, axes):
        return _reduce(x, x, axes)
    # Compiler options are allowed only outside any other jit.
    with jax.core.eval_context():
        return _reduce_folded(_compiled_fold()(x, x.ndim - len(axes)), x)


@functools.partial(jax.jit, static_argnames="axes")
def _reduce(lows: Array, highs: Array, axes: tuple[int, ...]) -> jax.Array:
    pair = jnp.stack([lows.min(axes), highs.max(axes)], axis=-1)
    if not is_float(lows.dtype):
        return pair
    # XLA's min and max can lose a NaN in a large array. A sum of magnitudes is NaN only if a value is, and is fast.
    return jnp.where(jnp.isnan(jnp.abs(lows).sum(axes))[..., None], jnp.nan, pair)


def _is_worth_folding(x: Array, axes: tuple[int, ...]) -> bool:
    if isinstance(x, jax.core.Tracer) or x.size <= MOST_CACHED_VALUES or x.dtype != np.float32:
        return False
    trailing = axes == tuple(range(x.ndim - len(axes), x.ndim))
    on_one_cpu = [device.platform for device in x.devices()] == ["cpu"]
    return trailing and on_one_cpu and math.prod(x.shape[axis] for axis in axes) >= ROWS * LANES


@functools.cache
def _compiled_fold() -> Callable[[Array, int], jax.Array]:
    return jax.jit(_fold, static_argnames="leading", compiler_options=COMPILER_OPTIONS["cpu"])


def _fold(x: Array, leading: int) -> jax.Array:
    """Each block's minima and maxima, as the real and imaginary parts of one complex array.

    XLA writes one array per loop, so two separate results would read the input twice.
    """
    x = x.reshape(*x.shape[:leading], -1)
    blocks = x.shape[-1] // (ROWS * LANES)
    rows = jnp.unstack(x[..., : blocks * ROWS * LANES].reshape(*x.shape[:-1], blocks, ROWS, LANES), axis=-2)
    lows = _pairwise(lambda a, b: jnp.where(a < b, a, b), rows)
    highs = _pairwise(lambda a, b: jnp.where(a > b, a, b), rows)
    return jax.lax.complex(jnp.where(_pairwise(jnp.logical_or, [*map(jnp.isnan, rows)]), jnp.nan, lows), highs)


@jax.jit
def _reduce_folded(folded: Array, x: Array) -> jax.Array:
    """The extremes of the blocks, and of one more that holds whatever did not fill a block."""
    rest = x.reshape(*folded.shape[:-2], -1)[..., -ROWS * LANES :]
    pairs = jnp.concatenate([_reduce(folded.real, folded.imag, (-2, -1)), _reduce(rest, rest, (-1,))], -1)
    return _reduce(pairs, pairs, (-1,))


def _pairwise(combine: Callable[[Array, Array], Array], parts: Sequence[Array]) -> Array:
    half = len(parts) // 2
    return combine(_pairwise(combine, parts[:half]), _pairwise(combine, parts[half:])) if half else parts[0]
