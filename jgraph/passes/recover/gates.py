"""Activations of the form x * gate(x), and the gates themselves."""

import math
from collections.abc import Iterator

from jgraph import ops
from jgraph.ir import Node, Op
from jgraph.passes.recover.matcher import Matcher, close

GELU_CUBIC = 0.044715


def gated(m: Matcher, node: Node) -> bool:
    """x times a gate of x, however the product and its constants are arranged."""
    for x in _operands(m, node, depth=3):
        number, powers = m.product(node, stop=x)
        if powers.pop(x, 0) == 1 and len(powers) == 1:
            ((gate, power),) = powers.items()
            if op := _activation(m, x, number, gate, power):
                return m.replace(node, op, x)
    return False


def _operands(m: Matcher, node: Node, depth: int) -> Iterator[str]:
    for name in m.inputs(node):
        if not m.is_constant(name):
            yield name
            if depth and (inner := m.producer(name, (ops.Mul, ops.Div))):
                yield from _operands(m, inner, depth - 1)


def _activation(m: Matcher, x: str, number: float, gate: str, power: float) -> Op | None:
    """The op that is `number * x * gate ** power`."""
    if power != 1:
        return ops.Silu() if power == -1 and number == 1 and _logistic_argument(m, gate) == x else None
    for slope, inner, offset in m.lines(gate):
        function = m.producer(inner, (ops.Sigmoid, ops.HardSigmoid, ops.Clip, ops.Erf, ops.Tanh))
        if function is None:
            continue
        op = function.op
        argument = m.inputs(function)[0]
        slope *= number
        offset *= number
        if isinstance(op, ops.Sigmoid) and argument == x and (slope, offset) == (1, 0):
            return ops.Silu()
        if any(found == x and close(alpha, 1 / 6) for found, alpha in _hard_sigmoids(m, function, slope, offset)):
            return ops.HardSwish()
        if isinstance(op, ops.Erf | ops.Tanh) and close(abs(slope), 0.5) and close(offset, 0.5):
            # Both functions are odd, so a sign in front can move inside.
            terms = {power: math.copysign(1, slope) * factor for power, factor in _polynomial(m, argument, x).items()}
            if isinstance(op, ops.Erf) and terms.keys() == {1} and close(terms[1], math.sqrt(0.5)):
                return ops.Gelu("none")
            cubic = isinstance(op, ops.Tanh) and terms.keys() == {1, 3} and close(terms[1], math.sqrt(2 / math.pi))
            if cubic and close(terms[3] / terms[1], GELU_CUBIC):
                return ops.Gelu("tanh")
    return None


def _polynomial(m: Matcher, tensor: str, x: str, depth: int = 2) -> dict[float, float]:
    """The factor of each power of x in a tensor. Empty if it is not a simple polynomial in x."""
    number, powers = m.product(tensor, stop=x)
    degree = powers.pop(x, 0)
    if not powers:
        return {degree: number}
    total = m.producer(next(iter(powers)), ops.Add) if depth and list(powers.values()) == [1] else None
    parts = [_polynomial(m, part, x, depth - 1) for part in m.inputs(total)] if total else [{}]
    if not all(parts):
        return {}
    return {degree + power: number * sum(part.get(power, 0) for part in parts) for power in set().union(*parts)}


def _hard_sigmoids(m: Matcher, node: Node, slope: float, offset: float) -> Iterator[tuple[str, float]]:
    """Each (x, alpha) for which `slope * node + offset` is `clip(alpha * x + 1 / 2, 0, 1)`."""
    op = node.op
    if not isinstance(op, ops.HardSigmoid | ops.Clip):
        return
    alpha, beta = (op.alpha, op.beta) if isinstance(op, ops.HardSigmoid) else (1, 0)
    if close(slope * op.ranges.low + offset, 0) and close(slope * op.ranges.high + offset, 1):
        for inner_slope, x, inner_offset in m.lines(m.inputs(node)[0]):
            if close(slope * (alpha * inner_offset + beta) + offset, 0.5):
                yield x, slope * alpha * inner_slope


def hard_sigmoid(m: Matcher, node: Node) -> bool:
    """A line, clipped and scaled to [0, 1], with the slope of PyTorch's hard sigmoid or of Keras's."""
    clips = (
        [(1.0, node, 0.0)]
        if isinstance(node.op, ops.Clip)
        else [(slope, m.producer(inner, ops.Clip), offset) for slope, inner, offset in m.lines(node)]
    )
    for slope, clip, offset in clips:
        for x, alpha in _hard_sigmoids(m, clip, slope, offset) if clip else ():
            for usual in (1 / 6, 0.2):
                if close(alpha, usual):
                    return m.replace(node, ops.HardSigmoid(usual, 0.5), x)
    return False


def sigmoid(m: Matcher, node: Node) -> bool:
    """1 / (1 + exp(-x))."""
    found = m.match(node, (ops.Div, 1, "sum")) or m.match(node, (ops.Reciprocal, "sum"))
    x = _logistic_argument(m, found["sum"]) if found else None
    return bool(x and m.replace(node, ops.Sigmoid(), x))


def _logistic_argument(m: Matcher, tensor: str) -> str | None:
    found = m.match(tensor, (ops.Add, 1, (ops.Exp, (ops.Neg, "x"))))
    return found["x"] if found else None


RULES = (
    ((ops.Mul, ops.Div), gated),
    ((ops.Mul, ops.Div, ops.Add), hard_sigmoid),
    ((ops.Div, ops.Reciprocal), sigmoid),
)
