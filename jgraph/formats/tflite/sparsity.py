"""Makes a sparse constant dense.

A sparse tensor is stored as a tree with one level for each axis, in the tensor's traversal order, and then one for each
axis of its blocks. A level is dense, or it is compressed as the rows of a CSR matrix are. The values are the leaves.
This is the format of Kjolstad et al., "The Tensor Algebra Compiler" (2017).
"""

import math
from typing import Any

import numpy as np

from jgraph.formats.tflite.schema import enum_name


def densify(values: np.ndarray, shape: tuple[int, ...], sparsity: Any) -> np.ndarray:
    """The array of this shape that the stored `values` and the schema's `SparsityParametersT` describe."""
    # For each level so far, the index that it gives to every node of the latest level.
    indices: list[np.ndarray] = []
    count = 1
    for level in sparsity.dimMetadata:
        if enum_name("DimensionType", level.format) == "DENSE":
            if not 0 <= count * level.denseSize <= math.prod(shape):
                raise ValueError("a sparse tensor has more values than its shape holds")
            children = np.full(count, level.denseSize)
            own = np.tile(np.arange(level.denseSize), count)
        else:
            children = np.diff(np.asarray(level.arraySegments.values, np.int64))
            own = np.asarray([] if level.arrayIndices.values is None else level.arrayIndices.values, np.int64)
            if children.sum() != len(own):
                raise ValueError("a sparse tensor's segments do not match its indices")
        indices = [*(np.repeat(each, children) for each in indices), own]
        count = len(own)
    order, rank = list(sparsity.traversalOrder), len(shape)
    position = [indices[order.index(axis)] for axis in range(rank)]
    for block, axis in enumerate([] if sparsity.blockMap is None else sparsity.blockMap):
        depth = order.index(rank + block)
        position[axis] = position[axis] * sparsity.dimMetadata[depth].denseSize + indices[depth]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(position)] = values
    return dense
