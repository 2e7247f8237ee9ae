"""How each op runs on tensors whose axes are stored in another order.

An op takes part by deriving from `Elementwise`, or from `Spatial` (with `weight_order` if input 1 is a kernel), or
through `reorder.register`. Any other op gets its inputs in their declared order.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import singledispatch
from typing import Any

import numpy as np

from jgraph import ops
from jgraph.ir import Op
from jgraph.ir.inference import Example
from jgraph.ops.base import Elementwise, Layout
from jgraph.ops.quantization import Affine
from jgraph.ops.reductions import Reduce
from jgraph.ops.windows import Spatial

# A tensor's axes as stored: axis i is the declared axis `order[i]`.
Order = tuple[int, ...]
# A node's inputs: a constant's values, another tensor's Spec, or None for one that is left out.
Inputs = Sequence[Example | None]


@dataclass(frozen=True)
class Reordered:
    """An op's stand-in.

    Attributes:
        op: What runs in its place.
        inputs: The order in which it takes each of these inputs, by index. It takes the others as declared.
        output: The order of its outputs; None for the declared one.
        constants: New values for these inputs, by index.
    """

    op: Op
    inputs: Mapping[int, Order]
    output: Order | None
    constants: Mapping[int, np.ndarray] = field(default_factory=dict)


def change_layout(op: Spatial, layout: Layout, ndim: int) -> Reordered:
    """A convolution, pool or norm in the other layout."""
    order = (0, *range(2, ndim), 1) if layout == "channels_last" else (0, ndim - 1, *range(1, ndim - 1))
    changed: Any = replace(op, layout=layout)
    inputs = {0: order}
    if hasattr(op, "weight_order"):
        declared = dict(zip(changed.weight_order(ndim), op.weight_order(ndim)))
        inputs[1] = tuple(declared[axis] for axis in range(ndim))
    return Reordered(changed, inputs, order)


@singledispatch
def reorder(op: Op, order: Order, inputs: Inputs) -> Reordered | None:
    """The op for an input that is stored in this order; None if it needs the declared one."""
    return None


def stored_axis(axis: int, order: Order) -> int:
    """Where a declared axis is stored."""
    return order.index(axis % len(order))


@reorder.register
def _elementwise(op: Elementwise, order: Order, inputs: Inputs) -> Reordered | None:
    if any(value is not None and value.ndim > len(order) for value in inputs):
        return None
    broadcast = [i for i, value in enumerate(inputs) if value is not None and value.ndim]
    return Reordered(op, dict.fromkeys(broadcast, order), order)


@reorder.register
def _affine(op: Affine, order: Order, inputs: Inputs) -> Reordered:
    reordered = range(len(inputs) if op.block_size else 1)
    return Reordered(replace(op, axis=stored_axis(op.axis, order)), dict.fromkeys(reordered, order), order)


@reorder.register
def _concat(op: ops.Concat, order: Order, inputs: Inputs) -> Reordered:
    return Reordered(replace(op, axis=stored_axis(op.axis, order)), dict.fromkeys(range(len(inputs)), order), order)


@reorder.register
def _along_axis(
    op: ops.Split | ops.Softmax | ops.LogSoftmax | ops.LpNormalization | ops.DynamicFakeQuant,
    order: Order,
    inputs: Inputs,
) -> Reordered:
    return Reordered(replace(op, axis=stored_axis(op.axis, order)), {0: order}, order)


@reorder.register
def _reduce(op: Reduce, order: Order, inputs: Inputs) -> Reordered:
    axes = range(len(order)) if op.axes is None else [axis % len(order) for axis in op.axes]
    left = [axis for axis in order if op.keepdims or axis not in axes]
    stored = tuple(sorted(stored_axis(axis, order) for axis in axes))
    return Reordered(replace(op, axes=stored), {0: order}, tuple(sorted(left).index(axis) for axis in left))


@reorder.register
def _transpose(op: ops.Transpose, order: Order, inputs: Inputs) -> Reordered:
    return Reordered(transposition(tuple(stored_axis(axis, order) for axis in op.perm)), {0: order}, None)


@reorder.register
def _slice(op: ops.Slice, order: Order, inputs: Inputs) -> Reordered | None:
    starts, axes = inputs[1], inputs[3] if len(inputs) > 3 else None
    axes = np.arange(starts.size) if axes is None and starts is not None else axes
    if not isinstance(axes, np.ndarray):
        return None
    dtype = starts.dtype if starts is not None else axes.dtype
    return Reordered(op, {0: order}, order, {3: np.array([stored_axis(axis, order) for axis in axes], dtype)})


@reorder.register
def _pad(op: ops.Pad, order: Order, inputs: Inputs) -> Reordered | None:
    pads, axes = inputs[1], inputs[3] if len(inputs) > 3 else None
    if axes is None and isinstance(pads, np.ndarray):
        return Reordered(op, {0: order}, order, {1: _per_axis(pads, order)})
    axes = np.arange(len(order)) if axes is None else axes
    if not isinstance(axes, np.ndarray):
        return None
    return Reordered(op, {0: order}, order, {3: np.array([stored_axis(axis, order) for axis in axes], np.int64)})


@reorder.register
def _resize(op: ops.Resize, order: Order, inputs: Inputs) -> Reordered:
    given = {index: value for index, value in enumerate(inputs) if index and value is not None and value.size}
    vectors = {index: value for index, value in given.items() if isinstance(value, np.ndarray)}
    if op.axes is None and len(vectors) == len(given):
        return Reordered(op, {0: order}, order, {index: _per_axis(value, order) for index, value in vectors.items()})
    axes = tuple(stored_axis(axis, order) for axis in op.axes or range(len(order)))
    return Reordered(replace(op, axes=axes), {0: order}, order)


def _per_axis(values: np.ndarray, order: Order) -> np.ndarray:
    """One or more lists with an entry for each axis, laid end to end, in the stored order."""
    return values.reshape(-1, len(order))[:, order].reshape(-1)


def transposition(perm: Order) -> Op:
    """The op that permutes axes so."""
    return ops.Identity() if perm == tuple(range(len(perm))) else ops.Transpose(perm)
