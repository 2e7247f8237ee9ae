"""Leaves a file's batch free, where the same operators serve any batch.

The graph is translated for batches of 2 and of 3. If the two models differ only in the sizes that follow the batch,
those become free. A batch of 1 would not do, because an axis of size 1 can be moved without an operator.
"""

from collections.abc import Callable, Mapping

import numpy as np

from jgraph.errors import Error
from jgraph.formats.tflite.writing.model import FlatModel
from jgraph.ir import Graph

Shapes = Mapping[str, tuple[int, ...]]


def with_free_batch(graph: Graph, translate: Callable[[Shapes], FlatModel]) -> FlatModel | None:
    """The model for a graph's example shapes, with a batch that may be resized; None if it cannot be free."""
    first = graph.descriptors[graph.inputs[0]] if graph.inputs else None
    if not first or not first.ndim or not first.dynamic[0]:
        return None
    try:
        two, three = (translate(_shapes(graph, first.dynamic[0], batch)) for batch in (2, 3))
    except Error:
        return None
    if not _merge(two, three, first.shape[0]):
        return None
    # An op such as a Squeeze of all axes gives another result for a batch of 1.
    fits = all(len(two.outputs[name].shape) == graph.descriptors[name].ndim for name in graph.outputs)
    return two if fits else None


def _shapes(graph: Graph, batch_name: str, batch: int) -> Shapes:
    shapes = {}
    for name in graph.inputs:
        descriptor = graph.descriptors[name]
        shape = list(descriptor.shape)
        if batch_name in descriptor.dynamic:
            shape[descriptor.dynamic.index(batch_name)] = batch
        shapes[name] = tuple(shape)
    return shapes


def _merge(two: FlatModel, three: FlatModel, batch: int) -> bool:
    """Makes `two` the model for any batch, shaped for this one. Returns whether that could be done."""
    if [(each.code, each.options) for each in two.operators] != [(each.code, each.options) for each in three.operators]:
        return False
    tensors, others = two.tensors(), three.tensors()
    new_shapes = {operator.inputs[1] for operator in two.operators if operator.code == "RESHAPE"}
    if len(tensors) != len(others):
        return False
    for tensor, other in zip(tensors, others):
        if len(tensor.shape) != len(other.shape):
            return False
        if tensor.data is None:
            tensor.free_axes = tuple(axis for axis, size in enumerate(tensor.shape) if size != other.shape[axis])
            if any(3 * tensor.shape[axis] != 2 * other.shape[axis] for axis in tensor.free_axes):
                return False
            sizes = enumerate(tensor.shape)
            tensor.shape = tuple(size // 2 * batch if axis in tensor.free_axes else size for axis, size in sizes)
        elif other.data is None or tensor.shape != other.shape:
            return False
        elif differences := np.count_nonzero((tensor.data != other.data) & (tensor.data == tensor.data)):
            if tensor not in new_shapes or differences > 1:
                return False
            tensor.data = np.where(tensor.data == other.data, tensor.data, np.int32(-1))
    return True
