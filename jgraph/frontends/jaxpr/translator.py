"""Walks a jaxpr, with its calls inlined."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import DropVar, Literal

from jgraph.frontends import embedding
from jgraph.frontends.jaxpr import (
    control,
    elementwise,
    indexing,
    linear,
    movement,
    opaque,
    quantizers,
    special,
    spelled_quantizers,
)
from jgraph.frontends.jaxpr.emitter import Emitter, NoOpError, Value
from jgraph.frontends.jaxpr.sizes import is_one
from jgraph.numerics import Format
from jgraph.numerics.markers import read_label

PRIMITIVES = {
    name: translate
    for family in (elementwise, special, spelled_quantizers, movement, indexing, linear)
    for name, translate in family.PRIMITIVES.items()
}

# None stands for a random key, and for everything that was drawn from one.
Values = Sequence[Value | None]


def module_scope(path: Sequence[Any]) -> Any:
    """A context in which the primitives that JAX traces belong to the module at this path."""
    return jax.named_scope(f"<<{'/'.join(map(str, path))}>>")


class Translator:
    """`symbols` holds the dynamic sizes by name. `weight` gives the value of a constant that is one of the weights."""

    def __init__(self, emitter: Emitter, symbols: Mapping[str, Any], weight: Callable[[Any], Value | None]) -> None:
        self.emitter, self._symbols, self._weight = emitter, symbols, weight
        self._stack = ""

    def run(self, closed: Any, operands: Values) -> list[Value | None]:
        jaxpr, constants = opaque.opened(closed)
        known = dict(zip(jaxpr.invars, operands, strict=True))
        known |= {var: self._constant(value, var.aval) for var, value in zip(jaxpr.constvars, constants)}

        def read(var: Any) -> Value | None:
            return self._constant(var.val, var.aval) if isinstance(var, Literal) else known[var]

        outer = self._stack
        for equation in jaxpr.eqns:
            if all(isinstance(var, DropVar) for var in equation.outvars):
                continue
            self._stack = f"{outer}/{equation.source_info.name_stack}"
            self.emitter.scope = _scope(self._stack)
            for var, value in zip(equation.outvars, self._translate(equation, list(map(read, equation.invars)))):
                known[var] = value and _shaped(value, var.aval.shape)
        self._stack, self.emitter.scope = outer, _scope(outer)
        return list(map(read, jaxpr.outvars))

    def _translate(self, equation: Any, operands: list[Any]) -> Values:
        name, params = equation.primitive.name.replace("-", "_"), equation.params
        dtypes = [var.aval.dtype for var in (*equation.invars, *equation.outvars)]
        if name == "jit" and None not in operands and (label := read_label(params["name"])):
            with contextlib.suppress(NoOpError):
                return self._labelled(label, operands, [var.aval for var in equation.outvars])
        if name in opaque.CALLS:
            return self.run(params[opaque.CALLS[name]], operands)
        try:
            if name in control.PRIMITIVES:
                return control.PRIMITIVES[name](self.emitter, self.run, operands, equation)
            if None in operands or any(map(_is_key, dtypes)):
                return [None] * len(equation.outvars)
            if name in PRIMITIVES and not any(dtype.kind == "c" for dtype in dtypes):
                results = PRIMITIVES[name](self.emitter, *operands, **params)
                return [results] if isinstance(results, Value) else results
        except NoOpError:
            if None in operands:
                return [None] * len(equation.outvars)
        return opaque.translate(self.emitter, equation, operands, self._symbols)

    def _labelled(self, label: Mapping[str, Any], operands: list[Value], results: list[Any]) -> Values:
        """A call that jgraph itself made. Under `vmap` or `grad` it keeps its label, but has other operands."""
        if "graph" in label:
            return embedding.inline(self.emitter, label["graph"], operands, results)
        if len(operands) != 3 or len(results) != 1 or results[0].ndim != label["ndim"]:
            raise NoOpError
        x, scale, zero_point = operands
        return [quantizers.fake_quant(self.emitter, x, scale, zero_point, Format(**label["fake_quant"]))]

    def _constant(self, value: Any, aval: Any) -> Value | None:
        if _is_key(aval.dtype):
            return None
        return self._weight(value) or self.emitter.constant(np.asarray(value), aval.dtype)


def _shaped(value: Value, shape: tuple[Any, ...]) -> Value:
    """The value under JAX's own spelling of its sizes, to which later equations refer."""
    pairs = zip(value.stored, shape[len(shape) - len(value.stored) :])
    return replace(value, shape=tuple(shape), stored=tuple(1 if is_one(own) else size for own, size in pairs))


def _is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def _scope(stack: str) -> str:
    """The innermost module's path, or else the names given with `jax.named_scope`."""
    modules = re.findall(r"<<(.*?)>>", stack)
    return modules[-1] if modules else "/".join(part for part in stack.split("/") if re.fullmatch(r"\w[\w.]*", part))
