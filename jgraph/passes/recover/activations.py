"""Activations that choose between values: ReLU and its kin."""

import math
from dataclasses import replace

from jgraph import ops
from jgraph.ir import Node
from jgraph.passes.recover.gates import hard_sigmoid
from jgraph.passes.recover.matcher import Matcher, Pattern

# Tests of x against zero, and whether each holds for a positive x.
SIGN_TESTS: list[tuple[Pattern, bool]] = [
    (((ops.Greater, ops.GreaterOrEqual), "x", 0), True),
    (((ops.Less, ops.LessOrEqual), 0, "x"), True),
    (((ops.Less, ops.LessOrEqual), "x", 0), False),
    (((ops.Greater, ops.GreaterOrEqual), 0, "x"), False),
]
SOFTPLUS: Pattern = (ops.Add, (ops.Relu, "x"), (ops.Log, (ops.Add, 1, (ops.Exp, (ops.Neg, (ops.Abs, "x"))))))


def clip(m: Matcher, node: Node) -> bool:
    """max(x, a) and min(x, b) are clips, two clips in a row are one, and a clip at zero alone is a ReLU."""
    if isinstance(node.op, ops.Clip):
        x = m.inputs(node)[0]
        low, high = node.op.ranges.low, node.op.ranges.high
    else:
        bounded = [pair for pair in m.orders(node) if len(pair) == 2 and m.scalar(pair[1]) is not None]
        bound = m.scalar(bounded[0][1]) if bounded else None
        if bound is None or math.isnan(bound):
            return False
        x = bounded[0][0]
        low, high = (bound, math.inf) if isinstance(node.op, ops.Max) else (-math.inf, bound)
    if inner := m.private_producer(x, (ops.Clip, ops.Relu)):
        both = max(low, inner.op.ranges.low), min(high, inner.op.ranges.high)
        if both[0] <= both[1]:
            x = m.inputs(inner)[0]
            low, high = both
    clipping = ops.Clip(None if low == -math.inf else low, None if high == math.inf else high)
    op = ops.Relu() if clipping == ops.Clip(min=0) else clipping
    return hard_sigmoid(m, replace(node, op=op, inputs=(x,))) or m.replace(node, op, x)


def leaky_maximum(m: Matcher, node: Node) -> bool:
    """max(x, a * x) is a leaky ReLU for a in (0, 1)."""
    found = m.match(node, (ops.Max, "x", (ops.Mul, "x", "slope")))
    slope = m.scalar(found["slope"]) if found else None
    return bool(found and slope and 0 < slope < 1 and m.replace(node, ops.LeakyRelu(slope), found["x"]))


def choice(m: Matcher, node: Node) -> bool:
    """where(x > 0, x, f(x)) is a ReLU, a leaky ReLU, a PReLU or an ELU, by what f is."""
    condition, *branches = m.inputs(node)
    for test, positive in SIGN_TESTS:
        kept, other = branches if positive else branches[::-1]
        if m.match(condition, test) == {"x": kept}:
            return _negative_side(m, node, kept, other)
    return False


def _negative_side(m: Matcher, node: Node, x: str, other: str) -> bool:
    if m.scalar(other) == 0:
        return m.replace(node, ops.Relu(), x)
    for slope, inner, offset in m.lines(other):
        if inner == x and not offset:
            return m.replace(node, ops.LeakyRelu(slope), x)
        # JAX keeps the exponential from overflowing where its result is not used.
        exponentials = ((ops.Exp, "x"), (ops.Exp, (ops.Where, (ops.Greater, "x", 0), 0, "x")))
        if offset == -slope and any(m.match(inner, pattern) == {"x": x} for pattern in exponentials):
            return m.replace(node, ops.Elu(slope), x)
    found = next(m.matches(other, (ops.Mul, "x", "slope"), {"x": x}), None)
    return bool(found and m.is_constant(found["slope"]) and m.replace(node, ops.PRelu(), x, found["slope"]))


def softplus(m: Matcher, node: Node) -> bool:
    """max(x, 0) + log(1 + exp(-|x|)), also behind JAX's guard that passes a NaN on."""
    found = m.match(node, SOFTPLUS) or m.match(
        node, (ops.Where, (ops.Not, (ops.Equal, "x", "x")), "x", (ops.Softplus, "x"))
    )
    return bool(found and m.replace(node, ops.Softplus(), found["x"]))


RULES = (
    ((ops.Max, ops.Min, ops.Clip), clip),
    (ops.Max, leaky_maximum),
    (ops.Where, choice),
    ((ops.Add, ops.Where), softplus),
)
