"""A convolution's patches as the rows of a matrix."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.lax import optimization_barrier

from jgraph.backends.xla.slices import padded, shifted_slices
from jgraph.numerics.arrays import Array, is_float
from jgraph.ops.windows import Window

_RUNS = jax.lax.GatherDimensionNumbers(offset_dims=(1,), collapsed_slice_dims=(), start_index_map=(0,))


def patches(x: Array, window: Window, fill: Array = 0) -> Array:
    """For each output position of a channels-last input, the channels under each tap in row-major order."""
    if is_float(x.dtype) or window.kernel[-1] == 1 or window.dilations[-1] > 1 or not x.size:
        return jnp.concatenate(shifted_slices(x, window, fill), -1)

    # A tap's codes are only a few bytes. Copying those of a whole row of taps at once is up to five times as fast.
    @custom_vmap
    def gather(x: Array) -> Array:
        return _gather_rows(x, window)

    @gather.def_vmap
    def gather_as_one_batch(size: int, is_mapped: list[bool], x: Array) -> tuple[Array, bool]:
        rows = gather(x.reshape(size * x.shape[1], *x.shape[2:]))
        return rows.reshape(*x.shape[:2], *rows.shape[1:]), True

    return gather(padded(x, window, fill))


def _gather_rows(x: Array, window: Window) -> Array:
    """The patches of a padded input, from one run of its flat values for each row of each window."""
    if x.size > np.iinfo(np.int32).max and len(x) > 1:
        return jnp.concatenate([_gather_rows(half, window) for half in jnp.array_split(x, 2)])
    # How far apart neighbours lie in the flat values: samples, and then positions along each spatial axis.
    sample, *spatial = (math.prod(x.shape[axis:]) for axis in range(1, x.ndim))
    shape = (*window.output, *window.kernel[:-1])
    steps = (*np.multiply(spatial, window.strides), *np.multiply(spatial, window.dilations)[:-1])
    terms = (jax.lax.broadcasted_iota(np.int32, shape, axis) * np.int32(step) for axis, step in enumerate(steps))
    in_sample = optimization_barrier(functools.reduce(jax.lax.add, terms).ravel())
    starts = optimization_barrier(jnp.arange(len(x), dtype=np.int32)[:, None] * sample + in_sample).reshape(-1, 1)
    runs = jax.lax.gather(x.ravel(), starts, _RUNS, (window.kernel[-1] * x.shape[-1],), mode="promise_in_bounds")
    return optimization_barrier(runs).reshape(len(x), *window.output, math.prod(window.kernel) * x.shape[-1])
