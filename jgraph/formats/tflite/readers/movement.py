"""Readers of the operators that move values, and of those that compute shapes."""

import numpy as np

from jgraph import ops
from jgraph.formats.tflite.readers.table import reads
from jgraph.formats.tflite.schema import enum_name
from jgraph.formats.tflite.scope import Source
from jgraph.ir.builder import Operand
from jgraph.ops.movement import NO_END


@reads("RESHAPE")
def _reshape(n: Source) -> None:
    shape: Operand
    if n.has(1) and len(n.tensor(1).shape) == 1:
        shape = n.indices(1)
    else:
        # Old converters put the shape in the options, and wrote [0] for that of a scalar.
        sizes = n.option("newShape", None)
        shape = np.array([] if sizes is None or list(sizes) == [0] else sizes, np.int64)
    is_empty = isinstance(shape, np.ndarray) and 0 in shape
    if n.result.type == "COMPLEX64":
        shape = n.add(ops.Concat(0), shape, np.array([2]))
    n.finish(ops.Reshape(allowzero=is_empty), n.moved(0), shape)


@reads("SQUEEZE")
def _squeeze(n: Source) -> None:
    tensor, given = n.tensor(0), n.option("squeezeDims", None)
    ones = [axis for axis, size in enumerate(tensor.shape) if size == 1]
    axes = ones if given is None or not len(given) else [int(axis) % len(tensor.shape) for axis in given]
    n.finish(ops.Squeeze(tuple(axes)), n.moved(0))


@reads("EXPAND_DIMS")
def _expand_dims(n: Source) -> None:
    n.finish(ops.Unsqueeze(n.axes(1)), n.moved(0))


@reads("TRANSPOSE")
def _transpose(n: Source) -> None:
    perm = n.axes(1)
    n.finish(ops.Transpose(tuple(axis % len(perm) for axis in perm)), n.moved(0))


@reads("BROADCAST_TO")
def _broadcast_to(n: Source) -> None:
    n.finish(ops.Expand(), n.moved(0), n.indices(1))


@reads("FILL")
def _fill(n: Source) -> None:
    n.finish(ops.Expand(), n.moved(1), n.indices(0))


@reads("ZEROS_LIKE")
def _zeros_like(n: Source) -> None:
    n.finish(ops.Expand(), n.scalar(0), n.add(ops.Shape(), n.stored(0)))


@reads("TILE")
def _tile(n: Source) -> None:
    n.finish(ops.Tile(), n.moved(0), n.indices(1))


@reads("CONCATENATION")
def _concatenation(n: Source) -> None:
    n.finish_with_activation(ops.Concat(n.option("axis", 0)), *map(n.real, range(len(n.call.inputs))))


@reads("PACK")
def _pack(n: Source) -> None:
    axis = n.option("axis", 0)
    parts = [n.move(ops.Unsqueeze((axis,)), n.moved(index)) for index in range(len(n.call.inputs))]
    n.finish(ops.Concat(axis), *parts)


@reads("UNPACK")
def _unpack(n: Source) -> None:
    for index in range(len(n.outputs)):
        n.finish(ops.Gather(n.option("axis", 0)), n.moved(0), np.array(index), outputs=[index])


@reads("SPLIT")
def _split(n: Source) -> None:
    n.finish(ops.Split(n.axes(0)[0], len(n.outputs)), n.moved(1))


@reads("SPLIT_V")
def _split_v(n: Source) -> None:
    n.finish(ops.Split(n.axes(2)[0]), n.moved(0), n.indices(1))


@reads("SLICE")
def _slice(n: Source) -> None:
    """A size of -1 runs to the end."""
    starts, sizes = n.indices(1), n.indices(2)
    to_end = n.add(ops.Less(), sizes, np.array(0))
    ends = n.add(ops.Where(), to_end, np.array(NO_END), n.add(ops.Add(), starts, sizes))
    _finish_slice(n, n.moved(0), starts, ends, np.ones(len(n.tensor(0).shape), np.int64))


@reads("STRIDED_SLICE")
def _strided_slice(n: Source) -> None:
    """NumPy's basic indexing. Masks say which entries of the index are open, integers, None or an ellipsis."""
    steps = np.array(n.constant(3), np.int64)
    open_start, open_end, is_integer, is_new, is_ellipsis = (
        (n.option(f"{name}Mask", 0) >> np.arange(len(steps))) & 1 == 1
        for name in ("begin", "end", "shrinkAxis", "newAxis", "ellipsis")
    )
    is_new &= ~is_ellipsis
    is_whole = is_new | is_ellipsis
    is_integer &= ~is_whole
    steps[is_integer | is_whole] = 1
    # The entries after an ellipsis count their axes from the end.
    rank, entries = len(n.tensor(0).shape) + is_new.sum(), np.arange(len(steps))
    axes = np.where(np.cumsum(is_ellipsis) > 0, rank - len(steps) + entries, entries)
    axes[is_ellipsis] = -1

    given, ends = n.indices(1), n.indices(2)
    if n.option("offset", False):
        ends = n.add(ops.Add(), given, ends)
    starts = n.add(ops.Where(), open_start | is_whole, np.where(steps > 0, 0, -1), given)
    ends = n.add(ops.Where(), open_end | is_whole, np.where(steps > 0, NO_END, -NO_END), ends)
    is_last = n.add(ops.Equal(), starts, np.array(-1))
    following = n.add(ops.Where(), is_last, np.array(NO_END), n.add(ops.Add(), starts, np.array(1)))
    ends = n.add(ops.Where(), is_integer, following, ends)

    x = n.moved(0)
    if is_new.any():
        x = n.move(ops.Unsqueeze(tuple(axes[is_new].tolist())), x)
    _finish_slice(n, x, starts, ends, steps, axes, dropped=tuple(axes[is_integer].tolist()), ignored=is_whole)


def _finish_slice(
    n: Source,
    x: str,
    starts: Operand,
    ends: Operand,
    steps: np.ndarray,
    axes: np.ndarray | None = None,
    dropped: tuple[int, ...] = (),
    ignored: np.ndarray | None = None,
) -> None:
    """Slices only the axes that change, since a batch may be split only if no Slice names its axis."""
    axes = np.arange(len(steps)) if axes is None else axes
    changes = np.ones(len(steps), bool) if ignored is None else ~ignored
    first, last = (n.builder.constants.get(each) if isinstance(each, str) else each for each in (starts, ends))
    if first is not None and last is not None:
        changes &= (first != 0) | (last != NO_END) | (steps != 1)
    kept = np.flatnonzero(changes)
    if not kept.size and not dropped:
        n.finish(ops.Reshape(), x, np.zeros(len(n.result.shape), np.int64))
        return
    bounds = [n.add(ops.Gather(), each, kept) for each in (starts, ends)]
    if dropped:
        n.finish(ops.Squeeze(dropped), n.move(ops.Slice(), x, *bounds, axes[kept], steps[kept]))
    else:
        n.finish(ops.Slice(), x, *bounds, axes[kept], steps[kept])


@reads("REVERSE_V2")
def _reverse(n: Source) -> None:
    axes = np.array(n.axes(1))
    backward = np.full(len(axes), -1)
    n.finish(ops.Slice(), n.moved(0), backward, backward * NO_END, axes, backward)


@reads("PAD", "PADV2", "MIRROR_PAD")
def _pad(n: Source) -> None:
    if n.call.code == "MIRROR_PAD" and enum_name("MirrorPadMode", n.option("mode", 0)) == "SYMMETRIC":
        _symmetric_pad(n)
        return
    # The file has a row for each axis, and Pad takes all the starts and then all the ends.
    pads = n.add(ops.Reshape(), n.add(ops.Transpose((1, 0)), n.indices(1)), np.array([-1]))
    op = ops.Pad("reflect" if n.call.code == "MIRROR_PAD" else "constant")
    n.finish(op, n.moved(0), pads, n.moved(2) if n.has(2) else None)


def _symmetric_pad(n: Source) -> None:
    """A mirror image that repeats the edge, which Pad has no mode for."""
    x = n.moved(0)
    padded = [(axis, widths) for axis, widths in enumerate(n.constant(1)) if any(widths)] or [(0, (0, 0))]
    for count, (axis, (before, after)) in enumerate(padded, 1):
        head = (np.array([bound]) for bound in (before - 1, -NO_END, axis, -1))
        tail = (np.array([bound]) for bound in (-1, -after - 1, axis, -1))
        parts = [n.move(ops.Slice(), x, *head)] if before else []
        parts += [x, n.move(ops.Slice(), x, *tail)] if after else [x]
        if count < len(padded):
            x = n.move(ops.Concat(axis), *parts)
        else:
            n.finish(ops.Concat(axis), *parts)


@reads("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _block_shuffle(n: Source) -> None:
    kind = ops.DepthToSpace if n.call.code == "DEPTH_TO_SPACE" else ops.SpaceToDepth
    channels_first = n.move(ops.Transpose((0, 3, 1, 2)), n.moved(0))
    n.finish(ops.Transpose((0, 2, 3, 1)), n.move(kind(n.options.blockSize), channels_first))


@reads("SPACE_TO_BATCH_ND")
def _space_to_batch(n: Source) -> None:
    blocks, (starts, ends) = n.constant(1), zip(*n.constant(2))
    _, *sizes, channels = _fixed_shape(n)
    counts = [(start + size + end) // block for start, size, end, block in zip(starts, sizes, ends, blocks)]
    x = n.move(ops.Pad(), n.moved(0), np.array([0, *starts, 0, 0, *ends, 0]))
    x = n.move(ops.Reshape(), x, np.array([-1, *np.ravel(list(zip(counts, blocks))), channels]))
    last = 2 * len(blocks) + 1
    x = n.move(ops.Transpose((*range(2, last, 2), 0, *range(1, last, 2), last)), x)
    n.finish(ops.Reshape(), x, np.array([-1, *counts, channels]))


@reads("BATCH_TO_SPACE_ND")
def _batch_to_space(n: Source) -> None:
    blocks, (starts, ends) = n.constant(1), zip(*n.constant(2))
    _, *counts, channels = _fixed_shape(n)
    rank, sizes = len(blocks), np.multiply(counts, blocks)
    x = n.move(ops.Reshape(), n.moved(0), np.array([*blocks, -1, *counts, channels]))
    interleaved = [axis for index in range(rank) for axis in (rank + 1 + index, index)]
    x = n.move(ops.Transpose((rank, *interleaved, 2 * rank + 1)), x)
    x = n.move(ops.Reshape(), x, np.array([-1, *sizes, channels]))
    n.finish(ops.Slice(), x, np.array(starts), sizes - ends, np.arange(1, rank + 1))


def _fixed_shape(n: Source) -> tuple[int, ...]:
    if any(n.tensor(0).free[1:]):
        raise n.unsupported("has a height or width that may vary")
    return n.tensor(0).shape


@reads("SHAPE")
def _shape(n: Source) -> None:
    n.finish(ops.Cast(n.result.dtype.name), n.add(ops.Shape(), n.stored(0)))


@reads("RANK")
def _rank(n: Source) -> None:
    n.finish(ops.Identity(), np.array(len(n.tensor(0).shape), np.int32))


@reads("RANGE")
def _range(n: Source) -> None:
    n.finish(ops.Range(), n.real(0), n.real(1), n.real(2))


@reads("BROADCAST_ARGS")
def _broadcast_args(n: Source) -> None:
    missing = [n.result.shape[0] - n.tensor(index).shape[0] for index in (0, 1)]
    ones = [n.add(ops.Expand(), n.scalar(1), np.array([count])) for count in missing]
    n.finish(ops.Max(), *(n.add(ops.Concat(0), ones[index], n.real(index)) for index in (0, 1)))
