"""Gathers, scatters and dynamic slices.

XLA describes all of them by a start along some axes and a window size along each. Here every axis of every value
carries a label, ("operand", axis) or ("index", axis), by which the result is put in XLA's order at the end.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from jax.lax import GatherScatterMode

from jgraph import ops
from jgraph.frontends.jaxpr.elementwise import maximum, minimum, where
from jgraph.frontends.jaxpr.emitter import Emitter, NoOpError, Value
from jgraph.frontends.jaxpr.movement import iota, squeeze, stack
from jgraph.frontends.jaxpr.sizes import Shape, Size, long_axes, padded

Label = tuple[str, int]
# How `jax.numpy` makes a negative index count from the end.
WRAPPED = (ops.Where, (ops.Less, "index", 0), (ops.Add, "index", "size"), "index")


class Labelled(NamedTuple):
    value: Value
    labels: list[Label]


def gather(
    e: Emitter,
    x: Value,
    indices: Value,
    dimension_numbers: Any,
    slice_sizes: Shape,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Value:
    numbers = dimension_numbers
    starts, inside = {}, []
    for axis, start in _columns(e, indices, numbers.start_index_map).items():
        last = x.shape[axis] - slice_sizes[axis]
        raw = _unwrapped(e, start, x.shape[axis]) if slice_sizes[axis] == 1 else None
        if mode == GatherScatterMode.FILL_OR_DROP and raw and fill_value != fill_value:
            starts[axis] = raw  # An embedding. The op counts from the end and fills with NaN by itself.
            continue
        starts[axis] = _clamped(e, start, last)
        if mode == GatherScatterMode.FILL_OR_DROP:
            inside.append(e.apply(ops.Equal(), starts[axis], e.cast(start, e.dtype(starts[axis]))))
    starts |= _batch_positions(e, indices, numbers.operand_batching_dims, numbers.start_indices_batching_dims)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    order = _result_labels(x, indices, numbers.offset_dims, dropped)
    shape = [slice_sizes[axis] if kind == "operand" else indices.shape[axis] for kind, axis in order]
    result = _arrange(e, _read(e, x, starts, slice_sizes), order, shape)
    if not inside:
        return result
    valid = functools.reduce(functools.partial(e.apply, ops.And()), inside)
    valid = e.broadcast(valid, shape, [place for place, label in enumerate(order) if label[0] == "index"])
    return where(e, valid, result, e.constant(fill_value, e.dtype(x)))


def dynamic_slice(e: Emitter, x: Value, *starts: Value, slice_sizes: Shape, **_: Any) -> Value:
    found = _read(e, x, _partial_starts(e, x, starts, slice_sizes), slice_sizes)
    return _arrange(e, found, _operand_labels(x), slice_sizes)


def dynamic_update_slice(e: Emitter, x: Value, update: Value, *starts: Value, **_: Any) -> Value:
    partial = _partial_starts(e, x, starts, update.shape)
    return _write(e, x, partial, update.shape, Labelled(update, _operand_labels(x)), "none") if partial else update


def _scatter(reduction: str) -> Any:
    def translate(
        e: Emitter, x: Value, indices: Value, updates: Value, dimension_numbers: Any, mode: Any, **params: Any
    ) -> Value:
        numbers = dimension_numbers
        dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        labels = _result_labels(x, indices, numbers.update_window_dims, dropped)
        sizes = [updates.shape[labels.index(label)] if label in labels else 1 for label in _operand_labels(x)]
        starts = _columns(e, indices, numbers.scatter_dims_to_operand_dims)
        # `x.at[...].apply(f)` is a plain scatter that carries a function.
        if not starts or (reduction == "none" and params.get("update_jaxpr")):
            raise NoOpError
        for axis, start in starts.items():
            clamped = _clamped(e, start, x.shape[axis] - sizes[axis])
            examples: Any = [e.builder.examples[value.name] for value in (start, clamped)]
            if mode == GatherScatterMode.CLIP:
                starts[axis] = clamped
            elif sizes[axis] == 1 and (raw := _unwrapped(e, start, x.shape[axis])):
                starts[axis] = raw
            elif not (e.is_static(start.name) and isinstance(examples[0], np.ndarray) and np.array_equal(*examples)):
                raise NoOpError  # The op has no way to drop a window that starts outside.
        starts |= _batch_positions(e, indices, numbers.operand_batching_dims, numbers.scatter_indices_batching_dims)
        return _write(e, x, starts, sizes, Labelled(updates, labels), reduction)

    return translate


def _read(e: Emitter, x: Value, starts: dict[int, Value], sizes: Sequence[Size]) -> Labelled:
    """The windows of x that begin at `starts`, and at 0 on the other axes."""
    x = e.slice(x, {axis: (0, size, 1) for axis, size in enumerate(sizes) if axis not in starts})
    labels, positions = _operand_labels(x), {}
    for axis, start in starts.items():
        if long_axes(start.stored) or not e.is_static(start.name):
            positions[axis] = _positions(e, start, axis, sizes[axis])
            continue
        first = e.reshape(e.cast(replace(start, shape=start.stored), np.int64), (1,))
        end = e.apply(ops.Add(), first, e.scalar(sizes[axis]))
        name = e.emit(ops.Slice(), e.full(x), e.full(first), e.full(end), e.vector([axis]))
        x = Value.of(name, (*x.shape[:axis], sizes[axis], *x.shape[axis + 1 :]))
    used = [label for found in positions.values() for label in found.labels]
    if len(used) != len(set(used)):
        points, x, rest = _points(e, x, positions, _union(positions))
        shape = points.value.shape[:-1] + x.shape[len(positions) :]
        return Labelled(Value.of(e.emit(ops.GatherND(), e.full(x), e.full(points.value)), shape), points.labels + rest)
    for axis, (index, own) in sorted(positions.items(), reverse=True):
        name = e.emit(ops.Gather(axis), e.full(x), e.full(index))
        x = Value.of(name, x.shape[:axis] + index.shape + x.shape[axis + 1 :])
        labels[axis : axis + 1] = own
    return Labelled(x, labels)


def _write(e: Emitter, x: Value, starts: dict[int, Value], sizes: Sequence[Size], updates: Labelled, how: Any) -> Value:
    """x with the updates written into the windows that begin at `starts`, and at 0 on the other axes."""
    zeros = {axis: e.constant(0, np.int64) for axis, size in enumerate(sizes) if size != x.shape[axis]}
    positions = {axis: _positions(e, start, axis, sizes[axis]) for axis, start in (zeros | starts).items()}
    every_index = {label: size for label, size in zip(updates.labels, updates.value.shape) if label[0] == "index"}
    points, moved, rest = _points(e, x, positions, every_index | _union(positions))
    values = _arrange(e, updates, points.labels + rest, points.value.shape[:-1] + moved.shape[len(positions) :])
    name = e.emit(ops.ScatterND(how), e.full(moved), e.full(points.value), e.full(values))
    return e.transpose(Value.of(name, moved.shape), np.argsort([*positions, *(axis for _, axis in rest)]).tolist())


def _points(
    e: Emitter, x: Value, positions: dict[int, Labelled], grid: dict[Label, Size]
) -> tuple[Labelled, Value, list[Label]]:
    """The coordinates on a last axis, x with the axes that they refer to first, and the labels of its others."""
    columns = [e.cast(_arrange(e, found, list(grid), list(grid.values())), np.int64) for found in positions.values()]
    rest = [label for label in _operand_labels(x) if label[1] not in positions]
    moved = e.transpose(x, [*positions, *(axis for _, axis in rest)])
    return Labelled(stack(e, *columns, axis=len(grid)), list(grid)), moved, rest


def _union(positions: dict[int, Labelled]) -> dict[Label, Size]:
    sizes = {label: size for value, labels in positions.values() for label, size in zip(labels, value.shape)}
    return {label: sizes[label] for label in sorted(sizes)}


def _positions(e: Emitter, start: Value, axis: int, size: Size) -> Labelled:
    """Every position along one axis that the windows cover, with only the axes along which it varies."""
    stored = padded(start.stored, start.ndim)
    varying = long_axes(stored)
    start = e.reshape(replace(start, shape=stored), [stored[index] for index in varying])
    start = start if e.dtype(start) == np.int64 else e.cast(start, np.int32)
    labels = [("index", index) for index in varying]
    if size == 1:
        return Labelled(start, labels)
    window = e.apply(ops.Add(), e.reshape(start, (*start.shape, 1)), e.arange(size, e.dtype(start)))
    return Labelled(window, [*labels, ("operand", axis)])


def _arrange(e: Emitter, found: Labelled, order: list[Label], shape: Sequence[Size]) -> Value:
    """The value with its axes in this order. It is repeated along those that it lacks; any others have size 1."""
    value = squeeze(e, found.value, [axis for axis, label in enumerate(found.labels) if label not in order])
    places = [order.index(label) for label in found.labels if label in order]
    return e.broadcast(e.transpose(value, np.argsort(places).tolist()), shape, sorted(places))


def _columns(e: Emitter, indices: Value, axes: Sequence[int]) -> dict[int, Value]:
    """The start along each indexed axis. Before they were joined, each varied along its own axes only."""
    joined_along, parts = e.meanings.get(("parts", indices.name), (None, ()))
    if joined_along != indices.ndim - 1 or len(parts) != len(axes) or indices.stored != indices.shape:
        parts = [e.slice(indices, {indices.ndim - 1: (index, index + 1, 1)}) for index in range(len(axes))]
    return {int(axis): e.reshape(part, indices.shape[:-1]) for axis, part in zip(axes, parts)}


def _batch_positions(e: Emitter, indices: Value, axes: Sequence[int], index_axes: Sequence[int]) -> dict[int, Value]:
    return {int(axis): iota(e, np.int64, indices.shape[:-1], other) for axis, other in zip(axes, index_axes)}


def _partial_starts(e: Emitter, x: Value, starts: Sequence[Value], sizes: Shape) -> dict[int, Value]:
    cut = [axis for axis, size in enumerate(sizes) if size != x.shape[axis]]
    return {axis: _clamped(e, starts[axis], x.shape[axis] - sizes[axis]) for axis in cut}


def _clamped(e: Emitter, start: Value, last: Size) -> Value:
    start = e.cast(start, np.result_type(e.dtype(start), np.int32))
    return minimum(e, maximum(e, start, e.scalar(0, e.dtype(start))), e.scalar(last, e.dtype(start)))


def _unwrapped(e: Emitter, start: Value, size: Size) -> Value | None:
    """The index from before `jax.numpy` added the axis's size to its negative entries."""
    for way in e.matcher.matches(start.name, WRAPPED, {}):
        if size in (e.matcher.scalar(way["size"]), e.meanings.get(("size", way["size"]))):
            return replace(start, name=way["index"])
    return None


def _operand_labels(x: Value) -> list[Label]:
    return [("operand", axis) for axis in range(x.ndim)]


def _result_labels(x: Value, indices: Value, window_places: Sequence[int], dropped: Sequence[int]) -> list[Label]:
    """The axes of a gather's result or of a scatter's updates."""
    labels = [("index", axis) for axis in range(indices.ndim - 1)]
    for place, label in zip(window_places, (label for label in _operand_labels(x) if label[1] not in dropped)):
        labels.insert(place, label)
    return labels


PRIMITIVES: dict[str, Any] = {
    "dynamic_slice": dynamic_slice,
    "dynamic_update_slice": dynamic_update_slice,
    "gather": gather,
    "scatter": _scatter("none"),
    "scatter_add": _scatter("add"),
    "scatter_max": _scatter("max"),
    "scatter_min": _scatter("min"),
    "scatter_mul": _scatter("mul"),
}
