"""Winograd's minimal filtering for 3×3 convolutions (Lavin and Gray, "Fast Algorithms for CNNs", 2016).

The output is cut into square tiles. A linear transform of each tile's input, and another of the weights, turn the
convolution into one matrix product for each position of the transformed tile, and a third transform gives the output.
Tiles of 4×4 take a quarter of the products, with relative errors near 1e-5. Tiles of 2×2 take four ninths, and their
transforms hold only small integers, so sums of codes stay exact.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from jgraph import ops
from jgraph.backends.xla.convolution import PatchConv, signed
from jgraph.numerics.arrays import Array
from jgraph.ops.windows import Window

# With fewer tiles, reading the larger transformed weights takes longer than the products that they save.
LEAST_TILES = 8
LEAST_EXACT_TILES = 24

# A transformed input is a signed sum of four int8 codes, and float32 holds every integer up to 2^24. So a sum of
# products is exact if the magnitudes of its transformed weights add up to no more than this.
LARGEST_EXACT_WEIGHT_SUM = 2**24 // (4 * 128)
# Four times a sum over more channels could overflow int32.
MOST_EXACT_CHANNELS = 2**31 // (4 * 9 * 128 * 128)


@dataclass(frozen=True, eq=False)
class Transforms:
    """The three matrices of one tile size. Each is applied along the rows and then along the columns."""

    input: np.ndarray
    weight: np.ndarray
    output: np.ndarray

    @property
    def tile(self) -> int:
        """The side of an output tile."""
        return len(self.output)

    @property
    def span(self) -> int:
        """The side of the input that a tile reads."""
        return len(self.input)

    def tile_count(self, output: Sequence[int]) -> int:
        """How many tiles cover one output of this height and width."""
        return math.prod(math.ceil(size / self.tile) for size in output)

    def saving(self, output: Sequence[int]) -> float:
        """How many times fewer products it takes. Tiles that reach past the output's edge lower that."""
        return 9 * math.prod(output) / (self.span**2 * self.tile_count(output))

    def transform_weight(self, weight: np.ndarray) -> np.ndarray:
        """Weights [3, 3, in, out] as a float32 matrix [in, out] for each position of a transformed tile."""
        both_axes = np.kron(self.weight, self.weight).astype(np.float32)
        return (both_axes @ weight.reshape(9, -1).astype(np.float32)).reshape(-1, *weight.shape[2:])


# Toom-Cook with the points 0, ±1, ±2 and infinity.
FLOAT_TILES = Transforms(
    input=np.array(
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ]
    ),
    weight=np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
    output=np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]),
)
# The points 0, ±1 and infinity, scaled to be integers. The result is twice too large along each axis.
EXACT_TILES = Transforms(
    input=np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]]),
    weight=np.array([[1, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 1]]),
    output=np.array([[2, 1, 1, 0], [0, 1, -1, -2]]),
)


def suits_winograd(op: ops.Conv, weight_shape: tuple[int, ...], least_channels: int) -> bool:
    """Whether a channels-last convolution is dense, 3×3 and unstrided, with enough channels to repay the transforms."""
    is_plain = {op.group, *op.strides, *op.dilations} == {1}
    return is_plain and weight_shape[:-2] == (3, 3) and min(weight_shape[2:]) >= least_channels


@dataclass(frozen=True, kw_only=True)
class WinogradConv(ops.Conv):
    """A float convolution with channels last, which also takes its weights as `FLOAT_TILES` transforms them."""

    def __call__(self, x: Array, weight: Array, bias: Array = None, transformed: Array = None) -> Array:
        window = self.window(x.shape, (3, 3))
        if len(x) * FLOAT_TILES.tile_count(window.output) < LEAST_TILES:
            return super().__call__(x, weight, bias)
        y = _convolve_floats(_pad_to_tiles(FLOAT_TILES, x, window, 0), transformed)
        return self.add_bias(y[:, : window.output[0], : window.output[1]], bias)


@dataclass(frozen=True, kw_only=True)
class WinogradSums(ops.Conv):
    """The int32 sums of `signed` codes times int8 weights, which it also takes as the parts of `exact_weights`.

    The padding holds the input's zero point.
    """

    def __call__(self, x: Array, weight: Array, zero_point: Array, *transformed: Array) -> Array:  # type: ignore[override]
        window = self.window(x.shape, (3, 3))
        x, fill = signed(x), signed(zero_point)
        if len(x) * EXACT_TILES.tile_count(window.output) < LEAST_EXACT_TILES:
            return PatchConv(**vars(self)).accumulate(x, weight, fill)
        y = _convolve_codes(_pad_to_tiles(EXACT_TILES, x.astype(np.float32), window, fill), transformed)
        return y[:, : window.output[0], : window.output[1]]


def exact_weights(weight: np.ndarray) -> list[np.ndarray]:
    """Transformed int8 weights, cut along the input channels into as few parts as keep each part's sums exact."""
    transformed = EXACT_TILES.transform_weight(weight)
    for count in itertools.count(1):
        parts = np.array_split(transformed, count, axis=1)
        if all(np.abs(part).sum(1).max() <= LARGEST_EXACT_WEIGHT_SUM for part in parts):
            break
    return parts


def _pad_to_tiles(transforms: Transforms, x: Array, window: Window, fill: Array) -> Array:
    padding = [
        (before, math.ceil(length / transforms.tile) * transforms.tile + 2 - size - before, 0)
        for (before, _), length, size in zip(window.padding, window.output, x.shape[1:3])
    ]
    return optimization_barrier(jax.lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), *padding, (0, 0, 0)]))


@jax.jit
def _convolve_floats(x: Array, weight: Array) -> Array:
    return _transform_output(FLOAT_TILES, _multiply_tiles(FLOAT_TILES, x, weight))


@jax.jit
def _convolve_codes(x: Array, weights: Sequence[Array]) -> Array:
    starts = np.cumsum([weight.shape[1] for weight in weights[:-1]], dtype=int)
    products = [_multiply_tiles(EXACT_TILES, *pair) for pair in zip(jnp.split(x, starts, -1), weights)]
    sums = functools.reduce(jax.lax.add, (part.astype(np.int32) for part in products))
    return _transform_output(EXACT_TILES, sums) >> 2


def _multiply_tiles(transforms: Transforms, x: Array, weight: Array) -> Array:
    """The transformed tiles times the transformed weights, as [span, span, batch, down, across, out].

    Barriers keep XLA from merging the pass along rows with the one along columns, which would repeat the first.
    """
    rows = optimization_barrier(_mix(transforms.input, _tile_positions(transforms, x, 1), 2))
    # From [batch, down, span, width, in], with the transformed row moved to the front.
    columns = [part.transpose(2, 0, 1, 3, 4) for part in _tile_positions(transforms, rows, 3)]
    tiles = optimization_barrier(_mix(transforms.input, columns, 1))
    products = tiles.reshape(len(weight), -1, tiles.shape[-1]) @ weight
    return products.reshape(*tiles.shape[:-1], weight.shape[-1])


def _transform_output(transforms: Transforms, products: Array) -> Array:
    span, _, batch, down, across, channels = products.shape
    width = across * transforms.tile
    rows = optimization_barrier(_mix(transforms.output, jnp.unstack(products, axis=1), 4))
    y = _mix(transforms.output, jnp.unstack(rows.reshape(span, batch, down, width, channels)), 2)
    return y.reshape(batch, down * transforms.tile, width, channels)


def _tile_positions(transforms: Transforms, x: Array, axis: int) -> list[Array]:
    """The first value of every tile along an axis, the second, and so on."""
    last = x.shape[axis] - transforms.span
    return [jax.lax.slice_in_dim(x, at, last + at + 1, transforms.tile, axis) for at in range(transforms.span)]


def _mix(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """Each row's weighted sum of the parts, along a new axis. As one loop it compiles in a fraction of the time."""
    shape = (*parts[0].shape[:axis], len(matrix), *parts[0].shape[axis:])
    others = [other for other in range(len(shape)) if other != axis]
    terms = (
        jax.lax.broadcast_in_dim(part, shape, others) * jax.lax.broadcast_in_dim(column, shape, [axis])
        for part, column in zip(parts, matrix.T.astype(parts[0].dtype))
    )
    return functools.reduce(jax.lax.add, terms)
