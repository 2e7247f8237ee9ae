"""Readers of the operators that read or write at positions that a tensor gives."""

import math

import numpy as np

from jgraph import ops
from jgraph.formats.tflite.readers.table import reads
from jgraph.formats.tflite.scope import Source
from jgraph.ir.builder import Operand


@reads("GATHER")
def _gather(n: Source) -> None:
    rank, index_rank = len(n.tensor(0).shape), len(n.tensor(1).shape)
    axis, batch_dims = n.option("axis", 0) % rank, n.option("batchDims", 0)
    batch_dims += index_rank if batch_dims < 0 else 0
    if not batch_dims:
        n.finish(ops.Gather(axis), n.moved(0), n.indices(1))
        return
    # GatherND indexes the axis right after the batch's, so the axes in between go behind it and come back afterwards.
    batch, between = range(batch_dims), range(batch_dims, axis)
    x, indices = n.moved(0), n.add(ops.Unsqueeze((-1,)), n.indices(1))
    if not between:
        n.finish(ops.GatherND(batch_dims), x, indices)
        return
    x = n.move(ops.Transpose((*batch, axis, *between, *range(axis + 1, rank))), x)
    end = index_rank + len(between)
    order = (*batch, *range(index_rank, end), *range(batch_dims, index_rank), *range(end, end + rank - axis - 1))
    n.finish(ops.Transpose(order), n.move(ops.GatherND(batch_dims), x, indices))


@reads("EMBEDDING_LOOKUP")
def _embedding_lookup(n: Source) -> None:
    n.finish(ops.Gather(0), n.moved(1), n.indices(0))


@reads("GATHER_ND")
def _gather_nd(n: Source) -> None:
    n.finish(ops.GatherND(), n.moved(0), n.indices(1))


@reads("SCATTER_ND")
def _scatter_nd(n: Source) -> None:
    zeros = n.add(ops.Expand(), np.zeros((), n.result.dtype), n.indices(2))
    n.finish(ops.ScatterND("add"), zeros, n.indices(0), n.real(1))


@reads("SPARSE_TO_DENSE")
def _sparse_to_dense(n: Source) -> None:
    indices = n.add(ops.Reshape(), n.indices(0), np.array([-1, len(n.result.shape)]))
    values = n.add(ops.Expand(), n.real(2), n.add(ops.Shape(0, 1), indices))
    n.finish(ops.ScatterND(), n.add(ops.Expand(), n.real(3), n.indices(1)), indices, values)


@reads("DYNAMIC_UPDATE_SLICE")
def _dynamic_update_slice(n: Source) -> None:
    """Writes a block at a start that is clamped so that the block fits."""
    x, update = n.moved(0), n.moved(1)
    whole, block = n.tensor(0).shape, n.tensor(1).shape
    if any(n.tensor(0).free) and whole != block:
        # The sizes that may vary must be the same in both, as a batch's is.
        whole = tuple(size if free else length for length, size, free in zip(whole, block, n.tensor(0).free))
    smaller = [axis for axis, (length, size) in enumerate(zip(whole, block)) if length != size]
    inside: Operand = np.array(True)
    for axis in smaller:
        room = ops.Clip(0, whole[axis] - block[axis])
        start = n.add(room, n.add(ops.Gather(), n.indices(2), np.array(axis)))
        offsets = n.add(ops.Sub(), n.add(ops.Range(), np.array(0), np.array(whole[axis]), np.array(1)), start)
        sources = n.add(ops.Clip(0, block[axis] - 1), offsets)
        update = n.move(ops.Gather(axis), update, sources)
        column = np.array([-1] + [1] * (len(whole) - 1 - axis))
        inside = n.add(ops.And(), inside, n.add(ops.Reshape(), n.add(ops.Equal(), offsets, sources), column))
    n.finish(ops.Where(), inside, update, x)


@reads("ONE_HOT")
def _one_hot(n: Source) -> None:
    """A negative index gives a row that is all off."""
    axis, rank = n.option("axis", 0), len(n.result.shape)
    axis = rank - 1 if axis == -1 else axis
    classes = n.add(ops.Range(), np.array(0), n.add(ops.Reshape(), n.indices(1), np.zeros(0, np.int64)), np.array(1))
    classes = n.add(ops.Reshape(), classes, np.array([-1] + [1] * (rank - 1 - axis)))
    is_hot = n.add(ops.Equal(), n.add(ops.Unsqueeze((axis,)), n.indices(0)), classes)
    n.finish(ops.Where(), is_hot, n.real(2), n.real(3))


@reads("REVERSE_SEQUENCE")
def _reverse_sequence(n: Source) -> None:
    n.finish(ops.ReverseSequence(n.option("batchDim", 0), n.option("seqDim", 0)), n.moved(0), n.indices(1))


@reads("MATRIX_DIAG", "MATRIX_SET_DIAG")
def _set_diagonal(n: Source) -> None:
    rows, columns = n.result.shape[-2:]
    if rows != columns:
        raise n.unsupported("has matrices that are not square")
    positions = n.add(ops.Range(), np.array(0), np.array(rows), np.array(1))
    on_diagonal = n.add(ops.Equal(), n.add(ops.Unsqueeze((1,)), positions), positions)
    sets = n.call.code == "MATRIX_SET_DIAG"
    diagonal = n.move(ops.Unsqueeze((-1,)), n.moved(1 if sets else 0))
    n.finish(ops.Where(), on_diagonal, diagonal, n.moved(0) if sets else n.scalar(0))


@reads("UNSORTED_SEGMENT_SUM", "UNSORTED_SEGMENT_PROD", "UNSORTED_SEGMENT_MAX", "UNSORTED_SEGMENT_MIN")
def _unsorted_segments(n: Source) -> None:
    """Combines the slices that have the same segment number. Negative numbers go to an extra one that is cut off."""
    dtype = n.result.dtype
    extremes = np.finfo(dtype) if n.result.is_float else np.iinfo(dtype)
    reduction, start = {
        "SUM": ("add", 0),
        "PROD": ("mul", 1),
        "MAX": ("max", extremes.min),
        "MIN": ("min", extremes.max),
    }[n.call.code.rpartition("_")[2]]
    count, segments = math.prod(n.axes(2)), n.indices(1)
    segments = n.add(ops.Where(), n.add(ops.Less(), segments, np.array(0)), np.array(count), segments)
    empty = n.add(ops.Expand(), np.array(start, dtype), np.array([count + 1, *n.result.shape[1:]]))
    combined = n.add(ops.ScatterND(reduction), empty, n.add(ops.Unsqueeze((-1,)), segments), n.real(0))  # type: ignore[arg-type]
    n.finish(ops.Slice(), combined, np.array([0]), np.array([count]))
