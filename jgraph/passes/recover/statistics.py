"""Finds the reduction behind a tensor, however it was reshaped and repeated on the way."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jgraph import ops
from jgraph.ir import Node
from jgraph.ir.evaluator import fold
from jgraph.passes.recover.matcher import DEPTH, RESHAPES, Matcher

MEANS = (ops.ReduceMean, ops.GlobalAveragePool)
# The nodes that moved a tensor's values, the last one first.
Views = tuple[Node, ...]


@dataclass(frozen=True)
class Statistic:
    """A reduction of `source` over `axes`."""

    source: str
    axes: tuple[int, ...]


def unview(m: Matcher, tensor: str, views: Views = ()) -> tuple[str, Views]:
    """The tensor whose values this one rearranges, and the nodes between them after those in `views`."""
    while len(views) < 2 * DEPTH and (node := m.producer(tensor, (*RESHAPES, ops.Expand))):
        tensor, views = m.inputs(node)[0], (*views, node)
    return tensor, views


def reduced_axes(m: Matcher, node: Node) -> tuple[int, ...]:
    op: Any = node.op
    ndim = len(m.shape(node.inputs[0]))
    axes = op.spatial_axes(ndim) if isinstance(op, ops.GlobalAveragePool) else op.axes
    return tuple(range(ndim)) if axes is None else tuple(sorted(normalize_axis_tuple(axes, ndim)))


def kept_shape(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def statistic(m: Matcher, tensor: str, kinds: Any, shape: tuple[int, ...], views: Views = ()) -> Statistic | None:
    """The reduction behind a tensor, if broadcasting it to `shape` puts each result where its terms were.

    `shape` is that of the reduction's input, or a reshaping of it.
    """
    tensor, views = unview(m, tensor, views)
    node = m.producer(tensor, kinds)
    if node is None:
        return None
    source, axes = m.inputs(node)[0], reduced_axes(m, node)
    if math.prod(m.shape(source)) != math.prod(shape):
        return None
    # Numbering the results and moving the numbers the same way shows where each one lands.
    landed = numbers = np.arange(math.prod(m.shape(tensor)), dtype=np.int32).reshape(m.shape(tensor))
    for view in reversed(views):
        if landed.shape != m.shape(view.inputs[0]):
            return None
        (landed,) = fold(view.op, [landed, *(m.builder.examples[name] for name in view.inputs[1:])])
    wanted = numbers.reshape(kept_shape(m.shape(source), axes))
    if m.shape(source) != shape:
        wanted = np.broadcast_to(wanted, m.shape(source)).reshape(shape)
    fits = landed.ndim <= len(shape) and all(own in (1, size) for own, size in zip(landed.shape[::-1], shape[::-1]))
    return Statistic(source, axes) if fits and (landed == wanted).all() else None


def centred(m: Matcher, tensor: str) -> tuple[str, Statistic] | None:
    """x and its mean, if the tensor is their difference."""
    found = m.match(tensor, (ops.Sub, "x", "mean"))
    mean = found and statistic(m, found["mean"], MEANS, m.shape(found["x"]))
    return (found["x"], mean) if found and mean else None


def mean_square(m: Matcher, tensor: str, shape: tuple[int, ...], views: Views) -> Statistic | None:
    mean = statistic(m, tensor, MEANS, shape, views)
    root = _square_root(m, mean.source) if mean else None
    return Statistic(root, mean.axes) if mean and root else None


def variance(m: Matcher, tensor: str, shape: tuple[int, ...], views: Views) -> Statistic | None:
    """mean((x - mean(x))²), or mean(x²) - mean(x)², which may be clipped at zero."""
    tensor, views = unview(m, tensor, views)
    if found := m.match(tensor, (ops.Relu, "variance")):
        tensor, views = unview(m, found["variance"], views)
    if found := m.match(tensor, (ops.Sub, "mean square", "square mean")):
        root = _square_root(m, found["square mean"])
        mean = statistic(m, root, MEANS, shape, views) if root else None
        return mean if mean and mean == mean_square(m, found["mean square"], shape, views) else None
    squares = mean_square(m, tensor, shape, views)
    deviation = centred(m, squares.source) if squares else None
    return deviation[1] if squares and deviation and deviation[1] == Statistic(deviation[0], squares.axes) else None


def _square_root(m: Matcher, tensor: str) -> str | None:
    found = m.match(tensor, (ops.Mul, "x", "x")) or m.match(tensor, (ops.Pow, "x", 2))
    return found["x"] if found and m.shape(found["x"]) == m.shape(tensor) else None
