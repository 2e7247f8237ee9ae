"""Sliding windows as shifted slices, which XLA fuses into one loop."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jgraph import ops
from jgraph.numerics.arrays import Array, is_float
from jgraph.ops.windows import Window


def padded(x: Array, window: Window, fill: Array = 0, first_axis: int = 1) -> Array:
    """The input with the window's padding."""
    if not any(map(any, window.padding)):
        return x
    padding = [(0, 0, 0)] * x.ndim
    padding[first_axis : first_axis + len(window.kernel)] = [(before, after, 0) for before, after in window.padding]
    # Without the barrier XLA would repeat the pad's bounds checks inside every slice.
    return jax.lax.optimization_barrier(jax.lax.pad(x, jnp.asarray(fill, x.dtype), padding))


def shifted_slices(x: Array, window: Window, fill: Array = 0, first_axis: int = 1) -> list[Array]:
    """For each tap of the kernel in row-major order, the input values that it meets at all output positions."""
    spatial = slice(first_axis, first_axis + len(window.kernel))
    x = padded(x, window, fill, first_axis)
    slices = []
    starts, ends, strides = [0] * x.ndim, list(x.shape), [1] * x.ndim
    strides[spatial] = window.strides
    for tap in itertools.product(*map(range, window.kernel)):
        starts[spatial] = [index * dilation for index, dilation in zip(tap, window.dilations)]
        ends[spatial] = [at + (n - 1) * step + 1 for at, n, step in zip(starts[spatial], window.output, window.strides)]
        slices.append(jax.lax.slice(x, starts, ends, strides))
    return slices


def weighted_sum(parts: list[Array], weights: Array, axes: tuple[int, ...]) -> Array:
    """The sum of each part times its row of weights, which runs along these axes."""
    terms = (
        jax.lax.mul(part.astype(row.dtype), jax.lax.broadcast_in_dim(row, part.shape, axes))
        for part, row in zip(parts, jnp.unstack(weights))
    )
    return functools.reduce(jax.lax.add, terms)


@dataclass(frozen=True, kw_only=True)
class SlicedMaxPool(ops.MaxPool):
    """The maximum of shifted slices."""

    def __call__(self, x: Array) -> Array:
        window = self.window(x.shape, self.kernel_shape)
        window = dataclasses.replace(window, padding=tuple(self.full_padding(x.shape, window)))
        slices = shifted_slices(x, window, -np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min)
        return _first_maximum(*slices)


@jax.custom_jvp
def _first_maximum(*values: Array) -> Array:
    return functools.reduce(jax.lax.max, values)


@_first_maximum.defjvp
def _first_maximum_jvp(values: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    # Quantized values tie often. As in the plain pool, the first of them gets the whole gradient.
    largest = _first_maximum(*values)
    tangent = tangents[-1]
    for value, other in zip(values[-2::-1], tangents[-2::-1]):
        tangent = jax.lax.select(value == largest, other, tangent)
    return largest, tangent
