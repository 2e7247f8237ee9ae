"""Winograd's F(4×4, 3×3) convolution (Lavin and Gray, 2016): a quarter of the products, with errors near 1e-5."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jgraph import ops
from jgraph.numerics.arrays import Array

TILE, SPAN = 4, 6
# With fewer tiles, reading weights that are four times as large takes longer than the products that they save.
LEAST_TILES = 8

# Toom-Cook with the points 0, ±1, ±2 and infinity.
INPUT_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    np.float32,
)
WEIGHT_TRANSFORM = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
OUTPUT_TRANSFORM = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]], np.float32
)


def transform_weight(weight: np.ndarray) -> np.ndarray:
    """Weights [3, 3, in, out] as the 36 matrices that `WinogradConv` takes."""
    transform = np.kron(WEIGHT_TRANSFORM, WEIGHT_TRANSFORM).astype(weight.dtype)
    return (transform @ weight.reshape(9, -1)).reshape(SPAN * SPAN, *weight.shape[2:])


@dataclass(frozen=True, kw_only=True)
class WinogradConv(ops.Conv):
    """A 3×3 convolution with stride 1 and channels last, which also takes its weights through `transform_weight`."""

    def __call__(self, x: Array, weight: Array, bias: Array = None, transformed: Array = None) -> Array:
        window = self.window(x.shape, (3, 3))
        tiles = [-(-size // TILE) for size in window.output]
        if len(x) * math.prod(tiles) < LEAST_TILES:
            return super().__call__(x, weight, bias)
        padding = [
            (before, count * TILE + 2 - size - before, 0)
            for (before, _), count, size in zip(window.padding, tiles, x.shape[1:3])
        ]
        x = jax.lax.optimization_barrier(jax.lax.pad(x, x.dtype.type(0), [(0, 0, 0), *padding, (0, 0, 0)]))
        return self.add_bias(_convolve(x, transformed)[:, : window.output[0], : window.output[1]], bias)


@jax.jit
def _convolve(x: Array, weight: Array) -> Array:
    """Each transform is two passes, along rows and along columns, which barriers keep XLA from merging."""
    barrier = jax.lax.optimization_barrier
    rows = barrier(_mix(INPUT_TRANSFORM, _phases(x, 1), 2))  # [batch, tile row, 6, width, in]
    tiles = barrier(_mix(INPUT_TRANSFORM, [part.transpose(2, 0, 1, 3, 4) for part in _phases(rows, 3)], 1))
    _, _, batch, down, across, channels = tiles.shape
    products = tiles.reshape(SPAN * SPAN, batch * down * across, channels) @ weight
    products = products.reshape(SPAN, SPAN, batch, down, across, weight.shape[-1])
    columns = barrier(_mix(OUTPUT_TRANSFORM, jnp.unstack(products, axis=1), 4))  # [6, batch, down, across, 4, out]
    columns = columns.reshape(SPAN, batch, down, across * TILE, weight.shape[-1])
    y = _mix(OUTPUT_TRANSFORM, jnp.unstack(columns), 2)
    return y.reshape(batch, down * TILE, across * TILE, weight.shape[-1])


def _phases(x: Array, axis: int) -> list[Array]:
    """The first value of every tile along an axis, the second, and so on."""
    return [jax.lax.slice_in_dim(x, start, x.shape[axis] - SPAN + start + 1, TILE, axis) for start in range(SPAN)]


def _mix(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """Each row's weighted sum of the parts, along a new axis. As one loop it compiles in a fraction of the time."""
    shape = (*parts[0].shape[:axis], len(matrix), *parts[0].shape[axis:])
    others = [other for other in range(len(shape)) if other != axis]
    terms = (
        jax.lax.broadcast_in_dim(part, shape, others) * jax.lax.broadcast_in_dim(column, shape, [axis])
        for part, column in zip(parts, matrix.T)
    )
    return functools.reduce(jax.lax.add, terms)
