"""Every op keeps 64-bit types through tracing and lowering, while JAX's 64-bit mode is off."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jgraph import backends, ops
from jgraph.numerics.arrays import keep_width
from tests.ops.cases import CASES, case

LARGE = 2**40 + np.array([[3, 1, 2], [5, 9, 7]])
CASE_OF = {each.op.name: each for each in CASES if not each.op.subgraphs}


@pytest.mark.parametrize("name", CASE_OF)
def test_an_op_lowers_in_float64(name):
    single = CASE_OF[name]
    inputs = [x.astype(np.float64) if x is not None and x.dtype == np.float32 else x for x in single.inputs]
    double = replace(single, inputs=tuple(inputs))
    graph = double.graph()
    program = backends.lower(graph)
    lowered = jax.jit(program.apply).lower(program.params, jax.tree.map(keep_width, double.feeds))
    assert all(y.dtype == graph.descriptors[name].dtype for name, y in lowered.out_info.items())


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (ops.ArgMax(1, keepdims=False), [0, 1]),
        (ops.ArgMin(1, keepdims=False), [1, 0]),
        (ops.CumSum(1), LARGE.cumsum(1)),
        (ops.ReduceMax((1,), keepdims=False), LARGE.max(1)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_values_that_differ_only_beyond_32_bits_stay_apart(op, expected, dtype):
    x = LARGE.astype(dtype)
    np.testing.assert_array_equal(backends.compile(case(op, x).graph())(x), expected)
