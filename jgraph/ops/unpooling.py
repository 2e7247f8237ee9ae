"""Ops that put the values of windows back where they came from. Positions count through a channels-first tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jgraph.ir import Op
from jgraph.ir.range_rules import Measured, NotQuantized, UnionOfInputs
from jgraph.numerics.arrays import Array, along
from jgraph.ops.base import as_indices, check_indices, check_length, position_of
from jgraph.ops.pooling import MaxPool, Pool
from jgraph.ops.windows import Window


class ArgMaxPool(Pool):
    """The position of each window's first maximum: the second output of ONNX's MaxPool."""

    ranges = NotQuantized()

    def __call__(self, x: Array) -> Array:
        window = self.window(x.shape, self.kernel_shape)
        largest, x = (jnp.moveaxis(value, self.channel_axis, 1) for value in (MaxPool(**vars(self))(x), x))
        planes = x.reshape(*x.shape[:2], -1)
        sources = _sources(window, x.shape[2:])
        values = jnp.take(planes, sources, 2, mode="clip")
        is_largest = (values == largest.reshape(*x.shape[:2], 1, -1)) & (sources < planes.shape[2])
        found = jnp.asarray(sources)[position_of("max", is_largest, 2), jnp.arange(sources.shape[1])]
        starts = jnp.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], 1) * planes.shape[2]
        return jnp.moveaxis(as_indices(starts + found).reshape(largest.shape), 1, self.channel_axis)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return False  # Positions count from the start of the batch.


@dataclass(frozen=True)
class MaxUnpool(Op):
    """Zeros, with each value at its position. As in ONNX Runtime, positions count through the output's shape."""

    kernel_shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    ranges = UnionOfInputs((0,))
    static_inputs = (2,)
    index_input = 1

    def __call__(self, x: Array, indices: Array, output_shape: np.ndarray | None = None) -> Array:
        check_indices(indices)
        shape = self._output_shape(x, indices, output_shape)
        return jnp.zeros(math.prod(shape), x.dtype).at[indices].set(x).reshape(shape)

    def index_bounds(self, inputs: Sequence[Array]) -> tuple[int, int]:
        return 0, math.prod(self._output_shape(*inputs)) - 1

    def _output_shape(self, x: Array, indices: Array, output_shape: np.ndarray | None = None) -> list[int]:
        cut = np.reshape(self.pads, (2, -1)).sum(0) if self.pads else 0
        sizes = (np.array(x.shape[2:]) - 1) * (self.strides or 1) + self.kernel_shape - cut
        return [*x.shape[:2], *sizes.tolist()] if output_shape is None else output_shape.tolist()


@dataclass(frozen=True)
class Col2Im(Op):
    """Adds blocks, given as the columns of [batch, channels * block size, blocks], into an image: PyTorch's fold."""

    strides: tuple[int, ...] = ()
    pads: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    ranges = Measured()
    static_inputs = (1, 2)

    def __call__(self, x: Array, image_shape: np.ndarray, block_shape: np.ndarray) -> Array:
        sizes, block = image_shape.tolist(), tuple(block_shape.tolist())
        sources = _sources(MaxPool(block, **vars(self)).window((1, 1, *sizes), block), sizes)
        blocks = x.reshape(len(x), x.shape[1] // len(sources), *sources.shape)
        planes = jnp.zeros((*blocks.shape[:2], math.prod(sizes)), x.dtype)
        return planes.at[:, :, sources].add(blocks, mode="drop").reshape(*blocks.shape[:2], *sizes)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0 and axis == 0


def _sources(window: Window, sizes: Sequence[int]) -> np.ndarray:
    """For each tap and each window, the position that it reads in a flattened channel. Padding is one past the end."""
    check_length(math.prod(window.kernel) * math.prod(window.output))
    rank = len(sizes)
    positions = np.array(0)
    inside = np.array(True)
    for axis, size in enumerate(sizes):
        taps = along(np.arange(window.kernel[axis]) * window.dilations[axis], axis, 2 * rank)
        starts = along(np.arange(window.output[axis]) * window.strides[axis], rank + axis, 2 * rank)
        coordinates = starts + taps - window.padding[axis][0]
        positions = positions * size + coordinates
        inside = inside & (coordinates >= 0) & (coordinates < size)
    return np.where(inside, positions, math.prod(sizes)).reshape(math.prod(window.kernel), -1).astype(np.int32)
