"""Convolutions and pools with channels last, in the forms that XLA runs fastest on a CPU.

The convolutions take floats, or int8 inputs and weights, which they accumulate exactly in int32.
"""

import dataclasses
import functools
import itertools
import math
from abc import abstractmethod
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jgraph import ops
from jgraph.numerics.arrays import Array, is_float
from jgraph.ops.windows import Window

# Weights beyond this leave no room for inputs in a core's first cache. Blocks of channels keep theirs in registers.
MOST_CACHED_WEIGHTS, CHANNEL_BLOCK = 10_000, 32


def shifted_slices(x: Array, window: Window, fill: Array = 0, first_axis: int = 1) -> list[Array]:
    """For each tap of the kernel in row-major order, the input values that it meets at all output positions."""
    spatial = slice(first_axis, first_axis + len(window.kernel))
    if any(map(any, window.padding)):
        padding = [(0, 0, 0)] * x.ndim
        padding[spatial] = [(before, after, 0) for before, after in window.padding]
        # Without the barrier XLA would repeat the pad's bounds checks inside every slice.
        x = jax.lax.optimization_barrier(jax.lax.pad(x, jnp.asarray(fill, x.dtype), padding))
    slices, starts, ends, strides = [], [0] * x.ndim, list(x.shape), [1] * x.ndim
    strides[spatial] = window.strides
    for tap in itertools.product(*map(range, window.kernel)):
        starts[spatial] = [index * dilation for index, dilation in zip(tap, window.dilations)]
        ends[spatial] = [at + (n - 1) * step + 1 for at, n, step in zip(starts[spatial], window.output, window.strides)]
        slices.append(jax.lax.slice(x, starts, ends, strides))
    return slices


def accumulator(dtype: np.dtype) -> np.dtype:
    """The dtype in which products of this one are summed."""
    return np.dtype(jnp.promote_types(dtype, np.float32) if is_float(dtype) else np.int32)


def product(x: Array, weight: Array) -> Array:
    """The last axis of `x` times a matrix."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return jax.lax.dot(rows, weight, preferred_element_type=accumulator(x.dtype)).reshape(
        *x.shape[:-1], weight.shape[1]
    )


@dataclass(frozen=True, kw_only=True)
class ConvKernel(ops.Conv):
    """A way to compute a convolution with channels last."""

    def __call__(self, x: Array, weight: Array, bias: Array = None) -> Array:
        y = self.accumulate(x, weight)
        y = y if bias is None else y + jax.lax.broadcast(bias.astype(y.dtype), y.shape[:-1])
        return y.astype(x.dtype) if is_float(x.dtype) else y

    @abstractmethod
    def accumulate(self, x: Array, weight: Array, fill: Array = 0) -> Array:
        """The sums of products, with `fill` in the padding."""


@dataclass(frozen=True, kw_only=True)
class DepthwiseConv(ConvKernel):
    """One input channel per group: a weighted sum of shifted slices."""

    def accumulate(self, x: Array, weight: Array, fill: Array = 0) -> Array:
        window, dtype, channels = self.window(x.shape, weight.shape[:-2]), accumulator(x.dtype), weight.shape[-1]
        x = x if channels == self.group else jnp.repeat(x, channels // self.group, axis=-1)
        weight = weight.astype(dtype)
        if weight.size <= MOST_CACHED_WEIGHTS or channels % CHANNEL_BLOCK:
            return _weighted_sum(shifted_slices(x, window, fill), weight.reshape(-1, channels), (x.ndim - 1,))
        blocks = (channels // CHANNEL_BLOCK, CHANNEL_BLOCK)
        slices = shifted_slices(jnp.moveaxis(x.reshape(*x.shape[:-1], *blocks), -2, 1), window, fill, first_axis=2)
        y = jax.lax.optimization_barrier(_weighted_sum(slices, weight.reshape(-1, *blocks), (1, x.ndim)))
        return jnp.moveaxis(y, 1, -2).reshape(len(x), *window.output, channels)


def _weighted_sum(parts: list[Array], weights: Array, axes: tuple[int, ...]) -> Array:
    """The sum of each part times its row of weights, which runs along these axes."""
    terms = (
        jax.lax.mul(part.astype(row.dtype), jax.lax.broadcast_in_dim(row, part.shape, axes))
        for part, row in zip(parts, jnp.unstack(weights))
    )
    return functools.reduce(jax.lax.add, terms)


@dataclass(frozen=True, kw_only=True)
class ThinConv(ConvKernel):
    """So few input channels, as in an image, that scaling a row of weights by each value beats gathering patches."""

    def accumulate(self, x: Array, weight: Array, fill: Array = 0) -> Array:
        window, dtype = self.window(x.shape, weight.shape[:-2]), accumulator(x.dtype)
        shape = (len(x), *window.output, weight.shape[-1])
        # Images mostly arrive with channels first, and then this undoes the layout pass's transpose.
        slices = shifted_slices(jnp.moveaxis(x, -1, 1).astype(dtype), window, fill, first_axis=2)
        planes = [plane for part in slices for plane in jnp.unstack(part, axis=1)]
        parts = [jax.lax.broadcast_in_dim(plane, shape, range(plane.ndim)) for plane in planes]
        return _weighted_sum(parts, weight.astype(dtype).reshape(-1, shape[-1]), (x.ndim - 1,))


@dataclass(frozen=True, kw_only=True)
class PatchConv(ConvKernel):
    """A matrix product for each group, whose rows are the input's patches. A 1×1 kernel needs no copy."""

    def accumulate(self, x: Array, weight: Array, fill: Array = 0) -> Array:
        slices = shifted_slices(x, self.window(x.shape, weight.shape[:-2]), fill)
        if self.group == 1:
            return product(jnp.concatenate(slices, -1), weight.reshape(-1, weight.shape[-1]))
        positions = slices[0].shape[:-1]
        patches = jnp.concatenate([part.reshape(-1, self.group, weight.shape[-2]) for part in slices], -1)
        matrices = weight.reshape(patches.shape[-1], self.group, -1)
        y = jnp.einsum("pgi,igo->pgo", patches, matrices, preferred_element_type=accumulator(x.dtype))
        return y.reshape(*positions, weight.shape[-1])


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
    largest, tangent = _first_maximum(*values), tangents[-1]
    for value, other in zip(values[-2::-1], tangents[-2::-1]):
        tangent = jax.lax.select(value == largest, other, tangent)
    return largest, tangent
