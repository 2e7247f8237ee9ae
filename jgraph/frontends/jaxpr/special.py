"""`expm1`, `log1p` and `erfc`, which no file format has an op for.

Their textbook formulas, such as `exp(x) - 1`, cancel to zero just where these functions are needed. But those formulas
are also how ELU, softplus and GELU are recognised. So a trace first writes the textbook form, and once the layers
have been recovered, `without_cancellation` rewrites what is left in forms that keep their relative precision.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.special

from jgraph import ops
from jgraph.frontends.jaxpr.emitter import Emitter, NoOpError, Value
from jgraph.ir import Graph, GraphBuilder, Node, Op
from jgraph.passes.recover.matcher import Origin
from jgraph.passes.rewrite import rewrite

# Beyond this distance from zero, the textbook forms of expm1 and log1p lose at most two bits.
NEAR_ZERO = 0.25


@dataclass(frozen=True)
class _Formula:
    """Adds element-wise nodes on the way to a new form of `node`."""

    builder: GraphBuilder
    node: Node
    dtype: np.dtype

    def __call__(self, op: Op, *operands: str | float) -> str:
        inputs = [x if isinstance(x, str) else np.array(x, self.dtype) for x in operands]
        return self.builder.add_step(self.node.name, op, *inputs)

    def polynomial(self, x: str, coefficients: Sequence[float]) -> str:
        """Horner's rule. The coefficients start with the constant term."""
        total = self(ops.Add(), self(ops.Mul(), x, coefficients[-1]), coefficients[-2])
        for coefficient in coefficients[-3::-1]:
            total = self(ops.Add(), self(ops.Mul(), total, x), coefficient)
        return total


# Each gives a condition, the result where it holds, and the result elsewhere.
def _expm1(f: _Formula, x: str) -> tuple[str, str, str]:
    """exp(x) - 1 = tanh(x / 2) * (exp(x) + 1)."""
    power = f(ops.Exp(), x)
    near = f(ops.Mul(), f(ops.Tanh(), f(ops.Mul(), x, 0.5)), f(ops.Add(), power, 1))
    return f(ops.Less(), f(ops.Abs(), x), NEAR_ZERO), near, f(ops.Sub(), power, 1)


def _log1p(f: _Formula, x: str) -> tuple[str, str, str]:
    """log(1 + x) = 2 * (s + s^3 / 3 + s^5 / 5 + ...), where s = x / (2 + x)."""
    largest = NEAR_ZERO / (2 - NEAR_ZERO)
    terms = math.ceil(math.log(np.finfo(f.dtype).eps) / math.log(largest**2))
    is_near = f(ops.Less(), f(ops.Abs(), x), NEAR_ZERO)
    # Far from zero the series overflows, which would turn the other branch's gradient into NaN.
    small = f(ops.Where(), is_near, x, 0)
    s = f(ops.Div(), small, f(ops.Add(), small, 2))
    series = f.polynomial(f(ops.Mul(), s, s), [2 / (2 * term + 1) for term in range(terms)])
    return is_near, f(ops.Mul(), s, series), f(ops.Log(), f(ops.Add(), x, 1))


def _erfc(f: _Formula, x: str) -> tuple[str, str, str]:
    """erfc(x) = exp(-x^2) * t * p(2t - 1) for x >= 0, where t = 2 / (2 + x). And erfc(-x) = 2 - erfc(x)."""
    t = f(ops.Div(), 2, f(ops.Add(), f(ops.Abs(), x), 2))
    smooth_part = f.polynomial(f(ops.Sub(), f(ops.Mul(), t, 2), 1), _erfc_polynomial(f.dtype))
    tail = f(ops.Mul(), f(ops.Exp(), f(ops.Neg(), f(ops.Mul(), x, x))), f(ops.Mul(), t, smooth_part))
    return f(ops.Less(), x, 0), f(ops.Sub(), 2, tail), tail


@functools.cache
def _erfc_polynomial(dtype: np.dtype) -> list[float]:
    """The p of `_erfc`, interpolated at Chebyshev's points to the precision of this type."""

    def smooth_part(u: Any) -> Any:
        t = (u + 1) / 2
        return scipy.special.erfcx(2 / t - 2) / t

    degree = 24 if dtype == np.float64 else 11
    return np.polynomial.chebyshev.cheb2poly(np.polynomial.chebyshev.chebinterpolate(smooth_part, degree)).tolist()


def without_cancellation(e: Emitter, graph: Graph) -> Graph:
    """The traced graph with a precise form for each textbook formula that did not become part of a layer."""

    def precise(builder: GraphBuilder, node: Node) -> Node | str | None:
        if node.op.subgraphs:
            bodies = [without_cancellation(e, body) for body in node.op.subgraphs]
            return builder.append(replace(node, op=node.op.with_subgraphs(bodies)))
        form, x = e.meanings.get(("textbook", node.output), (None, ""))
        if form is None or x not in builder or node != e.builder.producer(node.output):
            return None
        choice = form(_Formula(builder, node, builder.descriptors[x].dtype), x)
        return builder.add(ops.Where(), *choice, name=node.name, output=node.output)

    return rewrite(graph, precise) if any(kind == "textbook" for kind, _ in e.meanings) else graph


def _primitive(textbook: Callable[[Emitter, Value], Value], precise: Callable[..., Any]) -> Callable[..., Value]:
    def translate(e: Emitter, x: Value, **_: Any) -> Value:
        if e.matcher.origin(x.name) == Origin.FIXED:
            raise NoOpError  # JAX computes the constant itself.
        result = textbook(e, x)
        e.meanings["textbook", result.name] = precise, x.name
        return result

    return translate


PRIMITIVES = {
    "erfc": _primitive(lambda e, x: e.apply(ops.Sub(), 1, e.apply(ops.Erf(), x)), _erfc),
    "expm1": _primitive(lambda e, x: e.apply(ops.Sub(), e.apply(ops.Exp(), x), 1), _expm1),
    "log1p": _primitive(lambda e, x: e.apply(ops.Log(), e.apply(ops.Add(), x, 1)), _log1p),
}
