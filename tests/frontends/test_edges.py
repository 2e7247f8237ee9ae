"""Every element-wise primitive and reduction at the edges of its domain: compiled, folded and exported, against JAX."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jgraph as jg
from jgraph.frontends.jaxpr import elementwise, special
from tests.frontends.support import op_counts
from tests.support import run_ort

random = np.random.default_rng(0)
MAGNITUDES = [
    1e-30,
    1e-8,
    1e-4,
    0.2,
    0.49999997,
    0.5,
    0.99999994,
    1,
    1.0000001,
    1.5,
    2.5,
    4,
    9,
    20,
    80,
    127.5,
    128,
    256,
]
MAGNITUDES += [7e4, 2**23 + 1, 2**31, 2**32, 1e19, 1e30, np.inf, *10 ** random.uniform(-10, 2, 40)]
FLOATS = np.float32([np.nan, -0.0, 0, *MAGNITUDES, *np.negative(MAGNITUDES)])
INTEGERS = np.int32([0, 1, -1, 2, -2, 3, 7, -7, 127, 128, -129, 256, 46341, 2**24 + 1, 2**31 - 1, -(2**31)])
BOOLEANS = np.array([False, True])


def pairs(values):
    """Every pair of values, as the two columns of a matrix."""
    return np.array(list(itertools.product(values, values)), values.dtype)


def binary(function):
    return lambda x: function(x[:, 0], x[:, 1])


FLOAT_UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor is_finite log log1p
    logistic neg round rsqrt sign sin sinh sqrt square tan tanh"""
BINARY = "add div eq ge gt le lt max min mul ne rem sub"
LOGIC = "bitwise_and bitwise_or bitwise_xor"


def sums(x):
    return x.sum(1), x.prod(1), x.cumsum(1)


def extremes(x):
    return x.max(1), x.min(1), x.argmax(1), x.argmin(1), lax.top_k(x, 1)


CASES = {
    **{name: (getattr(lax, name), FLOATS) for name in FLOAT_UNARY.split()},
    **{name: (binary(getattr(lax, name)), pairs(FLOATS)) for name in [*BINARY.split(), "pow"]},
    **{f"integer {name}": (getattr(lax, name), INTEGERS) for name in ("abs", "neg", "sign", "square", "bitwise_not")},
    **{f"integer {name}": (binary(getattr(lax, name)), pairs(INTEGERS)) for name in f"{BINARY} {LOGIC}".split()},
    **{
        f"boolean {name}": (binary(getattr(lax, name)), pairs(BOOLEANS)) for name in f"eq gt le max min {LOGIC}".split()
    },
    "sums": (sums, pairs(FLOATS)),
    "integer sums": (lambda x: (x.sum(1), x.cumsum(1)), pairs(INTEGERS)),
    # ONNX Runtime multiplies up a reduction in float64, which holds 53 bits.
    "integer products": (lambda x: x.prod(1), pairs(INTEGERS[:-2])),
    # Where NaN and -0 rank is not settled: for NaN, JAX's own answer depends on the array's size.
    "extremes": (extremes, pairs(FLOATS[2:])),
    "integer extremes": (extremes, pairs(INTEGERS)),
    "boolean reductions": (lambda x: (x.any(1), x.all(1), x.sum(1), x.argmax(1), ~x), pairs(BOOLEANS)),
    "log2": (jnp.log2, FLOATS),
    "round to even": (jnp.round, FLOATS),
    "powers": (lambda x: [x**power for power in (-2, -1, 0, 3)], FLOATS),
    "integer powers": (lambda x: [x**power for power in (0, 3, 5)], INTEGERS),
    "clamp": (lambda x: (lax.clamp(x[:, 0], x[:, 1], 1.0), jnp.clip(x, -1, 2), jnp.maximum(x, 0)), pairs(FLOATS)),
    "select": (lambda x: jnp.where(x[:, 0] > 0, x[:, 0], x[:, 1]), pairs(FLOATS)),
    "gradient of a sum": (jax.grad(lambda x: (jnp.tanh(x) + x).sum()), FLOATS),
    **{
        f"{values.dtype} to {dtype}": (lambda x, dtype=dtype: x.astype(dtype), values)
        for values in (FLOATS, INTEGERS)
        for dtype in ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "float32")
    },
    "float32 to int4": (lambda x: x.astype(jnp.int4).astype(np.float32), FLOATS),
    "float32 to float8": (lambda x: x.astype(jnp.float8_e4m3fn).astype(np.float32), FLOATS),
    "in a loop": (lambda x: lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, jnp.expm1(s[1])), (0, x)), FLOATS),
    "log of a normal tail": (lambda x: jnp.log(lax.erfc(x / 2**0.5) / 2), np.float32([12, 9, 6, 1, 0, -1])),
}


# ONNX Runtime's Sigmoid is an approximation with this absolute error, in a file from any source.
RUNTIME_ERRORS = {"logistic": 1e-7}
# XLA flushes results below the smallest normal number to zero.
SUBNORMAL = np.finfo(np.float32).tiny


def assert_same(actual, expected, atol=SUBNORMAL):
    """Each value by itself: floats to a relative error, and all else exactly."""
    actual = list(actual.values()) if isinstance(actual, dict) else [actual]
    for got, wanted in zip(actual, jax.tree.leaves(expected), strict=True):
        assert np.asarray(got).dtype == wanted.dtype
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=atol)
        else:
            np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("way", ["compiled", "folded", "exported"])
def test_primitive_matches_jax(name, way):
    function, x = CASES[name]
    expected = jax.jit(function)(x)
    if way == "folded":
        graph = jg.trace(lambda weights, _: function(weights), np.float32(0), params=x)
        assert_same(jg.compile(graph)(np.float32(0)), expected)
    elif way == "compiled":
        assert_same(jg.compile(jg.trace(function, x, dynamic=False))(x), expected)
    else:
        assert_same(run_ort(jg.trace(function, x, dynamic=False), x), expected, RUNTIME_ERRORS.get(name, SUBNORMAL))


def test_every_primitive_has_a_case():
    def primitives(jaxpr):
        inner = [primitives(body) for body in jax.extend.core.subjaxprs(jaxpr)]
        return {equation.primitive.name for equation in jaxpr.eqns}.union(*inner)

    tested = set().union(*(primitives(jax.make_jaxpr(function)(x).jaxpr) for function, x in CASES.values()))
    in_this_jax = {name for name in elementwise.PRIMITIVES | special.PRIMITIVES if hasattr(lax, f"{name}_p")}
    assert in_this_jax <= tested


def test_layers_made_of_special_functions_are_still_recovered():
    function = lambda x: jax.nn.softplus(jax.nn.elu(jax.nn.gelu(x, approximate=False)))  # noqa: E731
    assert op_counts(jg.trace(function, FLOATS)) == {"Gelu": 1, "Elu": 1, "Softplus": 1}


@pytest.mark.parametrize("function", [lax.erfc, lax.expm1, lax.log1p])
def test_special_functions_keep_their_gradients(function):
    x = np.float32([-0.9, -0.1, 1e-6, 0.2, 3])
    run = jg.compile(jg.trace(function, x))
    np.testing.assert_allclose(jax.grad(lambda x: run(x).sum())(x), jax.vmap(jax.grad(function))(x), rtol=1e-4)
