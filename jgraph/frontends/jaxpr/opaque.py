"""Runs a primitive that has no op of its own, as JAX would."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jgraph.frontends.jaxpr.emitter import Emitter, Value, declared
from jgraph.frontends.jaxpr.sizes import concrete
from jgraph.ir import Op
from jgraph.ir.range_rules import NotQuantized
from jgraph.numerics.arrays import Array

# The primitives that only call a jaxpr, and the parameter that holds it.
CALLS = {
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "composite": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}


@dataclass(frozen=True)
class Primitive(Op):
    """One equation of a jaxpr. If it mentions dynamic sizes, their values are its last input."""

    equation: Any
    symbols: tuple[str, ...] = ()
    ranges = NotQuantized()
    widens_float16 = False

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def static_inputs(self) -> tuple[int, ...]:
        return (len(self.equation.invars),) if self.symbols else ()

    def __call__(self, *inputs: Array) -> tuple[Array, ...]:
        values = dict(zip(self.symbols, inputs[-1].tolist())) if self.symbols else {}
        operands = [jnp.asarray(x, var.aval.dtype) for x, var in zip(inputs, self.equation.invars)]
        return tuple(y.astype(declared(y.dtype)) for y in _bind(self.equation, operands, values))


def translate(e: Emitter, equation: Any, operands: Sequence[Value], symbols: Mapping[str, Any]) -> list[Value]:
    used = tuple(symbols) if _is_symbolic(tuple(equation.params.values())) else ()
    sizes = [e.vector([symbols[name] for name in used])] if used else []
    names = e.emit_all(Primitive(equation, used), *map(e.full, operands), *sizes)
    return [Value.of(name, var.aval.shape) for name, var in zip(names, equation.outvars)]


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether it is closed or not."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, ())


def _is_symbolic(param: Any) -> bool:
    if isinstance(param, Jaxpr | ClosedJaxpr):
        jaxpr = opened(param)[0]
        shapes = [var.aval.shape for var in jaxpr.invars]
        return _is_symbolic((*shapes, *(value for equation in jaxpr.eqns for value in equation.params.values())))
    return any(map(_is_symbolic, param)) if isinstance(param, tuple | list) else is_symbolic_dim(param)


def _bind(equation: Any, operands: Sequence[Array], values: Mapping[str, int]) -> Sequence[Array]:
    primitive, params = equation.primitive, equation.params
    if primitive.name == "dim_as_value":
        return [np.asarray(concrete(params["dim"], values), equation.outvars[0].aval.dtype)]
    if primitive.name in CALLS:
        return _run(params[CALLS[primitive.name]], operands, values)
    results = primitive.bind(*operands, **{key: _resolved(param, values) for key, param in params.items()})
    return results if primitive.multiple_results else [results]


def _resolved(param: Any, values: Mapping[str, int]) -> Any:
    """A parameter with numbers in place of its symbols. A jaxpr is traced anew, on concrete shapes."""
    if not _is_symbolic(param):
        return param
    if isinstance(param, Jaxpr | ClosedJaxpr):
        inputs: Any = opened(param)[0].invars
        specs = [jax.ShapeDtypeStruct(_resolved(var.aval.shape, values), var.aval.dtype) for var in inputs]
        traced = jax.make_jaxpr(lambda *operands: _run(param, operands, values))(*specs)
        return traced if isinstance(param, ClosedJaxpr) else traced.jaxpr
    if isinstance(param, tuple | list):
        return getattr(param, "_make", type(param))(_resolved(part, values) for part in param)
    return concrete(param, values)


def _run(closed: Any, operands: Sequence[Array], values: Mapping[str, int]) -> list[Array]:
    jaxpr, constants = opened(closed)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *operands)))

    def read(var: Any) -> Array:
        dtype = var.aval.dtype
        return np.asarray(var.val, dtype) if isinstance(var, Literal) else known[var]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, _bind(equation, list(map(read, equation.invars)), values)))
    return list(map(read, jaxpr.outvars))
