"""The per-item min-max reduction."""

import functools

import jax
import jax.numpy as jnp

from jgraph.errors import ShapeError
from jgraph.numerics.arrays import Array, is_float


@functools.partial(jax.jit, static_argnames="axes")
def min_max(x: Array, axes: int | tuple[int, ...] = 3) -> jax.Array:
    """One (minimum, maximum) pair per item, shaped `[..., 2]`. An item with a NaN gives NaN.

    Args:
        x: The values.
        axes: How many trailing axes to reduce, or which axes. All others are batches.
    """
    if isinstance(axes, int):
        if not 0 <= axes <= x.ndim:
            raise ShapeError(f"min_max cannot reduce the last {axes} axes of shape {x.shape}; pass axes=.")
        axes = tuple(range(x.ndim - axes, x.ndim))
    pair = jnp.stack([x.min(axes), x.max(axes)], axis=-1)
    if not is_float(x.dtype):
        return pair
    # XLA's min and max drop a NaN in a large array, so it takes a flag of its own.
    return jnp.where(jnp.isnan(x).any(axes)[..., None], jnp.nan, pair)
