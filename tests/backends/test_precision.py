"""Graphs compute in their declared dtypes, without JAX's 64-bit mode."""

import jax
import numpy as np
import pytest

import jgraph as jg
from jgraph import ops
from jgraph.backends.xla import batching
from jgraph.ir.evaluator import fold
from tests.backends.networks import normal, start
from tests.support import run_ort, sqnr

EPOCH = 1.7e9


def hashed_embedding():
    builder, ids = start(dtype="int64")
    row = builder.add(ops.Mod(), builder.add(ops.Mul(), ids, np.int64(1_000_003)), np.int64(1000))
    return builder.build([builder.add(ops.Gather(), normal(1000, 4), row, name="rows")])


def timestamp_regressor():
    """Removes an epoch, runs two dense layers, and adds the epoch back."""
    builder, x = start(4, dtype="float64")
    y = builder.add(ops.Sub(), x, np.float64(EPOCH), name="seconds")
    y = builder.add(ops.Relu(), builder.add(ops.MatMul(), y, normal(4, 32).astype(float)))
    y = builder.add(ops.MatMul(), y, normal(32, 2).astype(float))
    return builder.build([builder.add(ops.Add(), y, np.float64(EPOCH))]), EPOCH + normal(128, 4).astype(float)


def test_hashed_ids_pick_the_right_rows():
    graph, ids = hashed_embedding(), np.array([5, 999_999, 123_456, 2**40 + 1])
    run = jg.compile(graph)
    np.testing.assert_array_equal(run(ids), run_ort(graph, ids))
    # The caller's own jit narrows the ids, but not their products.
    np.testing.assert_array_equal(jax.jit(run)(ids[:3]), run_ort(graph, ids[:3]))
    assert not jax.enable_x64.value


@pytest.mark.parametrize("in_chunks", [False, True])
def test_timestamps_keep_their_seconds(in_chunks, monkeypatch):
    graph, x = timestamp_regressor()
    if in_chunks:
        monkeypatch.setattr(batching, "LEAST_VALUES", 64)
        x = x[:101]
    y = jg.compile(graph)(x)
    assert y.dtype == np.float64
    np.testing.assert_allclose(y - EPOCH, run_ort(graph, x) - EPOCH, atol=1e-5)


def test_timestamps_are_calibrated_and_quantized_without_their_epoch():
    graph, x = timestamp_regressor()
    low, high = jg.calibrate(graph, x, observer="minmax")["seconds"]
    np.testing.assert_allclose([low, high], [x.min() - EPOCH, x.max() - EPOCH], rtol=1e-5)
    quantized, wanted = jg.quantize(graph, x, "w8a8-fast"), run_ort(graph, x) - EPOCH
    assert len(quantized.weights) == 2
    assert sqnr(wanted, run_ort(quantized, x) - EPOCH) > 25
    assert sqnr(wanted, jg.compile(quantized, integer=True)(x) - EPOCH) > 25


def test_a_float64_graph_has_gradients():
    builder, x = start(3, dtype="float64")
    run, x = jg.compile(builder.build([builder.add(ops.Mul(), x, x)])), normal(2, 3)
    np.testing.assert_allclose(jax.grad(lambda x: run(x).sum())(x), 2 * x)


@pytest.mark.parametrize(
    "chain",
    [
        [ops.AveragePool((56, 56))],
        [ops.LpPool((56, 56))],
        [ops.ReduceSum((2, 3)), ops.Sqrt()],
        [ops.ReduceSumSquare((2, 3)), ops.Flatten(), ops.Log()],
        [ops.Exp(), ops.ReduceMean((2, 3)), ops.Log()],
    ],
    ids=lambda chain: chain[0].name,
)
def test_float16_does_not_overflow_on_the_way(chain):
    builder, y = start(2, 56, 56, dtype="float16")
    x = (30 + normal(1, 2, 56, 56)).astype(np.float16)
    wanted = x.astype(np.float64)
    for op in chain:
        y, (wanted,) = builder.add(op, y), fold(op, [wanted])
    found = jg.compile(builder.build([y]))(x)
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, wanted, rtol=1e-3)


@pytest.mark.parametrize("to", ["int4", "uint8", "int8", "int32", "uint32", "int64", "uint64", "bool", "float16"])
def test_a_folded_cast_equals_a_compiled_one(to):
    x = np.float32([0, -0.9, 2.9, -1, 127.5, 128, -129, 256, 2**31, -(2**32), 2**63, 2**64, np.inf, -np.inf, np.nan])
    builder, name = start()
    compiled = jg.compile(builder.build([builder.add(ops.Cast(to), name)]))(x)
    (folded,) = fold(ops.Cast(to), [x])
    assert folded.dtype == compiled.dtype == np.dtype(to)
    np.testing.assert_array_equal(folded.astype(float), np.asarray(compiled).astype(float))


@pytest.mark.parametrize("op", [ops.Div(), ops.Mod(), ops.Mod(True), ops.Pow(), ops.Mul(), ops.BitShift("RIGHT")])
def test_folded_integer_arithmetic_equals_compiled_at_the_edges(op):
    edges = np.int32([0, 1, -1, 2, -7, 31, 32, 65, 2**31 - 1, -(2**31)])
    a, b = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    np.testing.assert_array_equal(fold(op, [a, b])[0], jax.jit(op)(a, b))
