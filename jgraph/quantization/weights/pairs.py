"""Lets weights use 8 bits on kernels that would saturate on two large ones.

Those kernels add the products of input channels 2i and 2i + 1 in 16 bits, so only the mean of the two weights must fit
in 7 bits. Their difference is free. Each weight therefore gets a 7-bit window, shifted against its partner's.
"""

import numpy as np

from jgraph import ops
from jgraph.ir import Node
from jgraph.numerics.arrays import Array

LARGEST_SHIFT = 64


def paired_axis(layer: Node, shape: tuple[int, ...]) -> int | None:
    """The axis of a layer's weight along which channels pair up. With an odd count, pairs would span taps."""
    if isinstance(layer.op, ops.Conv):
        axis = layer.op.weight_order(len(shape))[1]
    elif isinstance(layer.op, ops.Gemm | ops.MatMul) and len(shape) == 2:
        axis = 1 - (layer.op.weight_axis(1, 2) or 0) % 2
    else:
        return None
    return None if shape[axis] % 2 else axis


def pair_means(weight: np.ndarray, axis: int) -> np.ndarray:
    """The mean of each weight and its partner."""
    return (weight + weight.take(np.arange(weight.shape[axis]) ^ 1, axis)) / 2


def window_shifts(steps: Array, axis: int) -> Array:
    """The middle of each weight's window, in steps of its scale. Partners' shifts cancel."""
    partners = steps.take(np.arange(steps.shape[axis]) ^ 1, axis)
    return ((steps - partners) / 2).round().clip(-LARGEST_SHIFT, LARGEST_SHIFT)


def is_depthwise(layer: Node, shape: tuple[int, ...]) -> bool:
    """Whether a layer with a weight of this shape has one filter for each channel. Its kernel adds no pairs."""
    if not isinstance(layer.op, ops.Conv):
        return False
    outputs, inputs, *_ = (shape[axis] for axis in layer.op.weight_order(len(shape)))
    return inputs == 1 < outputs == layer.op.group
