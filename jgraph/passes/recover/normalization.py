"""Batch, layer, RMS, instance and group normalization."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jgraph import ops
from jgraph.ir import Node, Op
from jgraph.ops.base import Layout
from jgraph.passes.recover.matcher import Matcher
from jgraph.passes.recover.statistics import MEANS, Statistic, Views, mean_square, statistic, unview, variance

LAYOUTS: tuple[Layout, ...] = ("channels_first", "channels_last")
TRAILING = (ops.LayerNormalization, ops.RMSNormalization)
NORMS = (*TRAILING, ops.BatchNormalization, ops.InstanceNormalization, ops.GroupNormalization)


@dataclass(frozen=True)
class Norm:
    """`x` standardized by a statistic, or else by a stored mean and variance, then times `scale` if there is one."""

    x: str
    epsilon: float
    by: Statistic | tuple[str, str]
    scale: str = ""
    centres: bool = True


def normalization(m: Matcher, node: Node) -> bool:
    """(x - mean) / sqrt(variance + epsilon) * scale, in any order. Also as x * k + (bias - mean * k)."""
    if not isinstance(node.op, ops.Add):
        norm = _find(m, node)
        return bool(norm and _write(m, node, norm))
    for way in m.matches(node, (ops.Add, (ops.Mul, "x", "k"), (ops.Sub, "bias", (ops.Mul, "mean", "k"))), {}):
        number, powers = m.product(way["k"])
        if number == 1 and (norm := _centring(m, way["x"], way["mean"], powers)):
            return _write(m, node, norm, way["bias"])
    return False


def regrouped(m: Matcher, node: Node) -> bool:
    """Group normalization as a reshape, a normalization with no weights, and a reshape back."""
    inner = m.producer(m.inputs(node)[0])
    if inner and isinstance(inner.op, ops.LayerNormalization | ops.InstanceNormalization):
        x, scale, *bias = m.inputs(inner)
        op = inner.op
        ndim = len(m.shape(x))
        axes = op.spatial_axes(ndim) if isinstance(op, ops.InstanceNormalization) else _weight_axes(op, ndim)
        plain = m.is_filled(scale, 1) and all(m.is_filled(name, 0) for name in bias)
        norm = Norm(x, op.epsilon, Statistic(x, axes)) if plain else None
    else:
        norm = _find(m, inner) if inner and isinstance(inner.op, ops.Mul | ops.Div) else None
    split = m.producer(norm.x, ops.Reshape) if norm else None
    if not (norm and split and norm.centres and not norm.scale and getattr(norm.by, "source", "") == norm.x):
        return False
    return _write(m, node, Norm(m.inputs(split)[0], norm.epsilon, norm.by))


def weights(m: Matcher, node: Node) -> bool:
    """A normalization without a scale or a bias takes the constant that it is then multiplied by, or added to."""
    for y, constant in m.orders(node):
        inner = m.private_producer(y, NORMS) if y in node.inputs else None
        if inner is None:
            continue
        op = inner.op
        inputs = list(inner.inputs)
        shape = m.shape(y)
        is_scale = isinstance(node.op, ops.Mul)
        has_bias = len(inputs) > 2 and not m.is_filled(inputs[2], 0)
        has_room = m.is_filled(inputs[1], 1) if is_scale else not isinstance(op, ops.RMSNormalization)
        if has_bias or not has_room:
            continue
        per_channel = m.spans(constant, shape, [1])
        if is_scale and isinstance(op, ops.InstanceNormalization) and op.channel_axis == 1 and not per_channel:
            # Over trailing axes, only the shape of the scale tells an instance norm from a layer norm.
            op, inputs = ops.LayerNormalization(2, op.epsilon), inputs[:2]
        if m.spans(constant, shape, axes := _weight_axes(op, len(shape))):
            slot = 1 if is_scale else 2
            inputs[slot : slot + 1] = [m.reshaped(node, constant, tuple(shape[axis] for axis in axes))]
            return m.write(node, op, *inputs, name=inner.name)
    return False


def _find(m: Matcher, node: Node) -> Norm | None:
    number, powers = m.product(node)
    for factor, power in powers.items():
        found = m.match(factor, (ops.Sub, "x", "mean")) if number == 1 and power == 1 else None
        rest = {name: value for name, value in powers.items() if name != factor}
        if found and (norm := _centring(m, found["x"], found["mean"], rest)):
            return norm
    for factor, power in powers.items():
        deviation = _inverse_deviation(m, factor, power)
        if deviation and (squares := mean_square(m, deviation[0], m.shape(node.output), deviation[2])):
            # x may itself be a product, which the first expansion took apart.
            number, rest = m.product(node, stop=squares.source)
            if number == 1 and rest.pop(squares.source, 0) == 1 and rest.pop(factor, 0) == power:
                scale = _scale(m, rest)
                return None if scale is None else Norm(squares.source, deviation[1], squares, scale, centres=False)
    return None


def _centring(m: Matcher, x: str, mean: str, powers: dict[str, float]) -> Norm | None:
    """The normalization that is (x - mean) times these powers of tensors."""
    for factor, power in powers.items():
        deviation = _inverse_deviation(m, factor, power)
        scale = _scale(m, {name: value for name, value in powers.items() if name != factor})
        if deviation is None or scale is None:
            continue
        tensor, epsilon, views = deviation
        if m.is_constant(mean) and m.is_constant(tensor) and not m.is_constant(x):
            reshaped_only = not views or np.prod(m.shape(factor)) == np.prod(m.shape(tensor))
            return (
                Norm(x, epsilon, (mean, tensor), scale) if reshaped_only and m.shape(factor) == m.shape(mean) else None
            )
        by = statistic(m, mean, MEANS, m.shape(x))
        split = m.producer(by.source, ops.Reshape) if by else None
        if (
            by
            and (by.source == x or (split and m.inputs(split)[0] == x))
            and by == variance(m, tensor, m.shape(x), views)
        ):
            return Norm(x, epsilon, by, scale)
    return None


def _inverse_deviation(m: Matcher, factor: str, power: float) -> tuple[str, float, Views] | None:
    """v, epsilon and the views between them and the factor, if `factor ** power` is 1 / sqrt(v + epsilon)."""
    tensor, views = unview(m, factor)
    number, powers = m.product(tensor) if views and power % 1 == 0 else (1, {tensor: 1})
    if number != 1 or [value * power for value in powers.values()] != [-0.5]:
        return None
    tensor, views = unview(m, next(iter(powers)), views)
    for way in m.matches(tensor, (ops.Add, "v", "epsilon"), {}):
        if (epsilon := m.scalar(way["epsilon"])) is not None and epsilon >= 0:
            return way["v"], epsilon, views
    return None


def _scale(m: Matcher, powers: dict[str, float]) -> str | None:
    """The one constant among the remaining factors, "" if there are none, and None otherwise."""
    if not powers:
        return ""
    return next(iter(powers)) if list(powers.values()) == [1] and m.is_constant(next(iter(powers))) else None


def _write(m: Matcher, node: Node, norm: Norm, bias: str = "") -> bool:
    shape, dtype = m.shape(norm.x), m.builder.descriptors[norm.x].dtype
    for op in _candidates(m, norm) if shape == m.shape(node.output) else ():
        axes = _weight_axes(op, len(shape))
        given = [norm.scale, bias, *(norm.by if isinstance(norm.by, tuple) else ())]
        fixed = not any(m.builder.descriptors[norm.x].dynamic[axis] for axis in axes)
        if fixed and all(m.spans(name, shape, axes) for name in given if name):
            sizes = tuple(shape[axis] for axis in axes)
            inputs: list[Any] = [name and m.reshaped(node, name, sizes) for name in given]
            inputs[0] = inputs[0] or np.ones(sizes, dtype)
            inputs[1] = inputs[1] or (None if isinstance(op, TRAILING) else np.zeros(sizes, dtype))
            return m.write(node, op, norm.x, *inputs)
    return False


def _candidates(m: Matcher, norm: Norm) -> Iterator[Op]:
    """The ops that compute a normalization. They differ in the axes that their weights lie along."""
    shape, epsilon = m.shape(norm.x), norm.epsilon
    if isinstance(norm.by, tuple):
        yield from (ops.BatchNormalization(epsilon, layout=layout) for layout in LAYOUTS if len(shape) > 1)
        return
    source, axes = m.shape(norm.by.source), norm.by.axes
    for layout in LAYOUTS if norm.centres and len(shape) > 2 and source[0] == shape[0] else ():
        first = layout == "channels_first"
        is_grouped = norm.by.source != norm.x
        # With channels last, groups split the last axis in two: the group, and the channel within it.
        last_group_axis = len(source) - (2 if is_grouped else 1)
        group_axis = 1 if first else last_group_axis
        if group_axis < 1 or axes != tuple(axis for axis in range(1, len(source)) if axis != group_axis):
            continue
        if not is_grouped:
            # On three axes, the last one alone is more likely a layer's features than a signal.
            if not (first and len(shape) == 3 and not norm.scale):
                yield ops.InstanceNormalization(epsilon, layout=layout)
        elif shape[1] % source[1] == 0 if first else source[-2] * source[-1] == shape[-1]:
            yield ops.GroupNormalization(source[group_axis], epsilon, layout=layout)
    if norm.by.source == norm.x and axes and axes == tuple(range(axes[0], len(shape))):
        yield (ops.LayerNormalization if norm.centres else ops.RMSNormalization)(-len(axes), epsilon)


def _weight_axes(op: Any, ndim: int) -> tuple[int, ...]:
    return tuple(range(op.axis % ndim, ndim)) if isinstance(op, TRAILING) else (op.channel_axis % ndim,)


RULES = (
    ((ops.Mul, ops.Div, ops.Add), normalization),
    (ops.Reshape, regrouped),
    ((ops.Mul, ops.Add), weights),
)
