"""Element-wise primitives and reductions."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgraph import ops
from jgraph.frontends.jaxpr.emitter import Emitter, NoOpError, Value
from jgraph.frontends.jaxpr.sizes import long_axes, padded
from jgraph.ir import Op

DIRECT: dict[str, Op] = {
    "abs": ops.Abs(),
    "acos": ops.Acos(),
    "acosh": ops.Acosh(),
    "asin": ops.Asin(),
    "asinh": ops.Asinh(),
    "atan": ops.Atan(),
    "atanh": ops.Atanh(),
    "ceil": ops.Ceil(),
    "cos": ops.Cos(),
    "cosh": ops.Cosh(),
    "eq": ops.Equal(),
    "erf": ops.Erf(),
    "exp": ops.Exp(),
    "floor": ops.Floor(),
    "log": ops.Log(),
    "logistic": ops.Sigmoid(),
    "neg": ops.Neg(),
    "pow": ops.Pow(),
    "sign": ops.Sign(),
    "sin": ops.Sin(),
    "sinh": ops.Sinh(),
    "sqrt": ops.Sqrt(),
    "tan": ops.Tan(),
    "tanh": ops.Tanh(),
}


def _direct(op: Op) -> Any:
    return lambda e, *operands, **_: e.apply(op, *operands)


def _ordering(op: Op) -> Any:
    """A comparison. ONNX orders no booleans, so those are compared as integers."""
    return lambda e, a, b: e.apply(op, *(e.cast(x, np.int32) if e.is_boolean(x) else x for x in (a, b)))


def _commutative(op: Op, neutral: float, on_booleans: Op | None = None, true_is_neutral: bool = False) -> Any:
    def translate(e: Emitter, a: Value, b: Value, out_dtype: Any = None, **_: Any) -> Value:
        a, b = (e.cast(x, out_dtype) if out_dtype else x for x in (a, b))
        boolean = on_booleans is not None and e.is_boolean(a)
        for kept, other in ((a, b), (b, a)):
            if e.number(other) == (true_is_neutral if boolean else neutral):
                return kept
        return e.apply(on_booleans if boolean and on_booleans else op, a, b)

    return translate


def divide(e: Emitter, a: Value, b: Value, **_: Any) -> Value:
    if e.number(b) == 1:
        return a
    # A mean over a dynamic axis, whose count no later pass could check.
    total, _ = e.meanings.get(("reshaped", a.name), (a.name, None))
    terms, axes, shape = e.meanings.get(("sum", total), (None, (), ()))
    count = e.meanings.get(("size", b.name))
    if terms and e.dtype(a).kind == "f" and count == math.prod(terms.shape[axis] for axis in axes):
        mean = Value.of(e.emit(ops.ReduceMean(axes, keepdims=False), e.full(terms)), shape)
        return replace(e.reshape(mean, a.stored), shape=a.shape)
    if not _may_be_integer_zero(e, b):
        return e.apply(ops.Div(), a, b)
    is_zero, divisor = _nonzero_divisor(e, b)
    quotient = e.apply(ops.Mul(), e.apply(ops.Div(), a, divisor), e.apply(ops.Sub(), 1, is_zero))
    return e.apply(ops.Sub(), quotient, is_zero)


def remainder(e: Emitter, a: Value, b: Value, **_: Any) -> Value:
    if not _may_be_integer_zero(e, b):
        return e.apply(ops.Mod(fmod=True), a, b)
    is_zero, divisor = _nonzero_divisor(e, b)
    return e.apply(ops.Add(), e.apply(ops.Mod(fmod=True), a, divisor), e.apply(ops.Mul(), a, is_zero))


def _may_be_integer_zero(e: Emitter, divisor: Value) -> bool:
    """In JAX, an integer `a / 0` is -1 and `a % 0` is `a`, which code may rely on under a mask. Runtimes fail."""
    if e.dtype(divisor).kind == "f":
        return False
    known = e.matcher.value(divisor.name)
    return not e.is_static(divisor.name) if known is None else not known.all()


def _nonzero_divisor(e: Emitter, divisor: Value) -> tuple[Value, Value]:
    """1 where the divisor is zero and 0 elsewhere, and the divisor with ones in place of its zeros."""
    is_zero = e.cast(e.apply(ops.Equal(), divisor, 0), e.dtype(divisor))
    return is_zero, e.apply(ops.Add(), divisor, is_zero)


def select(e: Emitter, which: Value, *cases: Value, **_: Any) -> Value:
    if (number := e.number(which)) is not None:
        return cases[int(number)]
    if e.is_constant(which) and not long_axes(which.stored) and _reads_only_counters(e, which):
        return cases[e.bake(which.name).item()]
    result = cases[0]
    for index, case in enumerate(cases[1:], 1):
        result = where(e, which if e.is_boolean(which) else e.apply(ops.Equal(), which, index), case, result)
    return result


def _reads_only_counters(e: Emitter, value: Value) -> bool:
    """Training code chooses by a step counter whether to use its running statistics. For inference that is settled."""
    return all(e.builder.constants[name].dtype.kind in "iu" for name in e.weights_behind(value.name))


def where(e: Emitter, condition: Value, a: Value, b: Value) -> Value:
    known = e.matcher.value(condition.name)
    if known is not None and known.all():
        return a
    if not e.is_boolean(a):
        return e.apply(ops.Where(), condition, a, b)
    # ONNX Runtime has no Where for booleans.
    return e.apply(ops.Or(), e.apply(ops.And(), condition, a), e.apply(ops.And(), e.apply(ops.Not(), condition), b))


def integer_power(e: Emitter, x: Value, y: int, **_: Any) -> Value:
    if y == 1:
        return x
    # A runtime's Pow computes in floats, which neither hold large integers nor wrap as they do.
    if y == 2 or (y > 2 and e.dtype(x).kind != "f"):
        return e.apply(ops.Mul(), integer_power(e, x, y // 2), integer_power(e, x, y - y // 2))
    return e.apply(ops.Pow(), x, y)


def round_to_integer(e: Emitter, x: Value, rounding_method: Any, **_: Any) -> Value:
    nearest = e.apply(ops.Round(), x)
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return nearest
    tie = e.apply(ops.Equal(), e.apply(ops.Abs(), e.apply(ops.Sub(), x, nearest)), 0.5)
    return where(e, tie, e.apply(ops.Add(), x, e.apply(ops.Mul(), e.apply(ops.Sign(), x), 0.5)), nearest)


def convert(e: Emitter, x: Value, new_dtype: Any, **_: Any) -> Value:
    """JAX turns NaN into the integer 0 and saturates at a type's ends. A file's Cast leaves both undefined."""
    source = e.dtype(x)
    if not (jnp.issubdtype(source, np.floating) and jnp.issubdtype(new_dtype, np.integer)):
        return e.cast(x, new_dtype)
    x = e.cast(x, np.float64 if source == np.float64 else np.float32)
    limits = jnp.iinfo(new_dtype)
    # The greatest integer that the float type holds exactly. For 32 bits and more, that is below the type's end.
    top = int(np.nextafter(np.array(limits.max + 1, e.dtype(x)), 0, dtype=e.dtype(x)))
    inside = where(e, e.apply(ops.Equal(), x, x), e.apply(ops.Clip(limits.min, top), x), e.constant(0, e.dtype(x)))
    # A cast to fewer than 8 bits would round, so the fraction is cut off on the way there.
    result = e.cast(e.cast(inside, np.int8) if limits.bits < 8 else inside, new_dtype)
    if top == limits.max:
        return result
    beyond = e.cast(e.apply(ops.Greater(), x, top), new_dtype)
    return e.apply(ops.Add(), result, e.apply(ops.Mul(), beyond, limits.max - top))


def _reduction(kind: Any) -> Any:
    def translate(e: Emitter, x: Value, axes: Any, **_: Any) -> Value:
        axes = tuple(sorted(map(int, axes)))
        if not axes:
            return x
        whole = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        # Leading ones that are not stored stay so, which keeps this the tensor that other ops read.
        absent = x.ndim - len(x.stored)
        if absent <= axes[0] and padded(x.stored, x.ndim) == x.shape:
            x, axes = Value.of(x.name, x.stored), tuple(axis - absent for axis in axes)
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        terms = e.cast(x, np.int32) if e.is_boolean(x) else x
        if kind in (ops.ReduceSum, ops.ReduceProd) and e.dtype(x).kind in "iu":
            # JAX wraps around where ONNX Runtime saturates. The cast back from 64 bits wraps in both.
            terms = e.cast(x, np.int64)
        result = Value(e.emit(kind(axes, keepdims=False), e.full(terms)), whole, shape)
        if kind is ops.ReduceSum:
            e.meanings["sum", result.name] = x, axes, shape
        return e.cast(result, e.dtype(x))

    return translate


def _boolean_reduction(kind: Any) -> Any:
    def translate(e: Emitter, x: Value, **params: Any) -> Value:
        if not e.is_boolean(x):
            raise NoOpError
        return _reduction(kind)(e, x, **params)

    return translate


def _arg_extreme(kind: Any) -> Any:
    def translate(e: Emitter, x: Value, axes: Any, index_dtype: Any, **_: Any) -> Value:
        axis = int(axes[0])
        found = e.emit(kind(axis=axis, keepdims=False), e.full(e.cast(x, np.int32) if e.is_boolean(x) else x))
        return e.cast(Value.of(found, x.shape[:axis] + x.shape[axis + 1 :]), index_dtype)

    return translate


def top_k(e: Emitter, x: Value, k: Any, axis: int, **_: Any) -> list[Value]:
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    values, indices = e.emit_all(ops.TopK(axis), e.full(x), e.vector([k]))
    return [Value.of(values, shape), e.cast(Value.of(indices, shape), np.int32)]


def cumulative_sum(e: Emitter, x: Value, axis: int, reverse: bool, **_: Any) -> Value:
    return Value.of(e.emit(ops.CumSum(axis=int(axis), reverse=reverse), e.full(x)), x.shape)


add = _commutative(ops.Add(), 0)
multiply = _commutative(ops.Mul(), 1, ops.And(), true_is_neutral=True)
maximum = _commutative(ops.Max(), -math.inf, ops.Or())
minimum = _commutative(ops.Min(), math.inf, ops.And(), true_is_neutral=True)

PRIMITIVES: dict[str, Any] = {
    **{name: _direct(op) for name, op in DIRECT.items()},
    "add": add,
    "add_any": add,
    "and": _commutative(ops.BitwiseAnd(), -1, ops.And(), true_is_neutral=True),
    "argmax": _arg_extreme(ops.ArgMax),
    "argmin": _arg_extreme(ops.ArgMin),
    "clamp": lambda e, low, x, high: minimum(e, maximum(e, x, low), high),
    "convert_element_type": convert,
    "cumsum": cumulative_sum,
    "div": divide,
    "exp2": lambda e, x, **_: e.apply(ops.Pow(), 2, x),
    "ge": _ordering(ops.GreaterOrEqual()),
    "gt": _ordering(ops.Greater()),
    "integer_pow": integer_power,
    "is_finite": lambda e, x: e.apply(ops.Less(), e.apply(ops.Abs(), x), math.inf),
    "le": _ordering(ops.LessOrEqual()),
    "log2": lambda e, x, **_: e.apply(ops.Div(), e.apply(ops.Log(), x), math.log(2)),
    "lt": _ordering(ops.Less()),
    "max": maximum,
    "min": minimum,
    "mul": multiply,
    "ne": lambda e, a, b: e.apply(ops.Not(), e.apply(ops.Equal(), a, b)),
    "not": lambda e, x: e.apply(ops.Not() if e.is_boolean(x) else ops.BitwiseNot(), x),
    "one_minus_square": lambda e, x, **_: e.apply(ops.Sub(), 1, e.apply(ops.Mul(), x, x)),
    "or": _commutative(ops.BitwiseOr(), 0, ops.Or()),
    "reduce_and": _boolean_reduction(ops.ReduceMin),
    "reduce_max": _reduction(ops.ReduceMax),
    "reduce_min": _reduction(ops.ReduceMin),
    "reduce_or": _boolean_reduction(ops.ReduceMax),
    "reduce_prod": _reduction(ops.ReduceProd),
    "reduce_sum": _reduction(ops.ReduceSum),
    "rem": remainder,
    "round": round_to_integer,
    "rsqrt": lambda e, x, **_: e.apply(ops.Reciprocal(), e.apply(ops.Sqrt(), x)),
    "select_n": select,
    "square": lambda e, x, **_: e.apply(ops.Mul(), x, x),
    "sub": lambda e, a, b, **_: a if e.number(b) == 0 else e.apply(ops.Sub(), a, b),
    "top_k": top_k,
    "xor": _commutative(ops.BitwiseXor(), 0, ops.Xor()),
}
