"""Primitives that move values or make them from shapes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jgraph import ops
from jgraph.errors import ShapeError
from jgraph.frontends.jaxpr.emitter import Emitter, Value
from jgraph.frontends.jaxpr.sizes import Shape, Size, concrete
from jgraph.ops.movement import NO_END

# These steer gradients, compilation or placement, and leave values alone.
TRANSPARENT = ("copy", "device_put", "name", "optimization_barrier", "reshard", "sharding_constraint", "stop_gradient")


def reshape(e: Emitter, x: Value, new_sizes: Shape, dimensions: Any = None, **_: Any) -> Value:
    # JAX does not check symbolic sizes here, and so lets a built-in batch size through.
    larger = {symbol: 2 * found[0] for symbol, found in e.symbols.items()}
    if concrete(math.prod(x.shape), larger) != concrete(math.prod(new_sizes), larger):
        raise ShapeError(f"a reshape from {list(x.shape)} to {list(new_sizes)} does not fit every size.")
    return e.reshape(x if dimensions is None else e.transpose(x, dimensions), new_sizes)


def squeeze(e: Emitter, x: Value, dimensions: Sequence[int], **_: Any) -> Value:
    return e.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dimensions])


def cut(e: Emitter, x: Value, start_indices: Shape, limit_indices: Shape, strides: Any, **_: Any) -> Value:
    return e.slice(x, dict(enumerate(zip(start_indices, limit_indices, strides or [1] * x.ndim))))


def reverse(e: Emitter, x: Value, dimensions: Sequence[int], **_: Any) -> Value:
    if not len(dimensions):
        return x
    starts, ends = [-1] * len(dimensions), [-NO_END] * len(dimensions)
    return Value.of(e.emit(ops.Slice(), e.full(x), *map(e.vector, (starts, ends, dimensions, starts))), x.shape)


def split(e: Emitter, x: Value, sizes: Sequence[Size], axis: int, **_: Any) -> list[Value]:
    if len(sizes) == 1:
        return [x]
    parts = e.emit_all(ops.Split(int(axis)), e.full(x), e.vector(sizes))
    return [Value.of(part, _with_size(x.shape, axis, size)) for part, size in zip(parts, sizes)]


def stack(e: Emitter, *values: Value, axis: int, **_: Any) -> Value:
    return e.concat([e.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in values], axis)


def unstack(e: Emitter, x: Value, axis: int, **_: Any) -> list[Value]:
    return [squeeze(e, part, [axis]) for part in split(e, x, [1] * x.shape[axis], axis)]


def tile(e: Emitter, x: Value, reps: Shape, **_: Any) -> Value:
    return Value.of(e.emit(ops.Tile(), e.full(x), e.vector(reps)), [size * count for size, count in zip(x.shape, reps)])


def pad(e: Emitter, x: Value, value: Value, padding_config: Any, **_: Any) -> Value:
    for axis, (_before, _after, between) in enumerate(padding_config):
        if between:
            # Each element is padded on an axis of its own, which is then merged in.
            size, spread = x.shape[axis], e.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
            spread = pad(e, spread, value, [(0, between * (other == axis + 1), 0) for other in range(spread.ndim)])
            x = e.reshape(spread, _with_size(x.shape, axis, size * (between + 1)))
            x = e.slice(x, {axis: (0, x.shape[axis] - between, 1)})
    befores, afters = ([config[side] for config in padding_config] for side in (0, 1))
    if all(amount == 0 for amount in itertools.chain(befores, afters)):
        return x
    name = e.emit(ops.Pad(), e.full(x), e.vector(befores + afters), None if e.number(value) == 0 else value.name)
    return Value.of(name, [sum(parts) for parts in zip(befores, x.shape, afters)])


def iota(e: Emitter, dtype: Any, shape: Shape, dimension: int, **_: Any) -> Value:
    return e.broadcast(e.arange(shape[dimension], dtype), shape, [dimension])


def _with_size(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


PRIMITIVES: dict[str, Any] = {
    **dict.fromkeys(TRANSPARENT, lambda e, *values, **_: values),
    "broadcast_in_dim": lambda e, x, shape, broadcast_dimensions, **_: e.broadcast(x, shape, broadcast_dimensions),
    "concatenate": lambda e, *values, dimension, **_: e.concat(values, dimension),
    "dim_as_value": lambda e, dim: e.scalar(dim, jax.dtypes.canonicalize_dtype(np.int64)),
    "iota": iota,
    "pad": pad,
    "reshape": reshape,
    "rev": reverse,
    "slice": cut,
    "split": split,
    "squeeze": squeeze,
    "stack": stack,
    "tile": tile,
    "transpose": lambda e, x, permutation, **_: e.transpose(x, permutation),
    "unstack": unstack,
}
