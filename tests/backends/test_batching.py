"""A batch is split only where that changes no result."""

import jax
import numpy as np
import pytest

import jgraph as jg
from jgraph import backends, ops
from jgraph.backends.xla import batching, executable
from jgraph.backends.xla.streams import in_streams
from jgraph.ir import Descriptor, evaluate
from tests.backends.networks import normal, small_cnn, start
from tests.support import sqnr


def ints(*values):
    return np.array(values, np.int64)


def batch_size(b, x):
    return b.add(ops.Shape(end=1), x)


def count_up(b, x):
    return b.add(ops.Range(), np.int64(0), b.add(ops.Squeeze(), batch_size(b, x)), np.int64(1))


def heads_in_the_batch(b, x):
    heads = b.add(ops.Softmax(), b.add(ops.Reshape(), x, ints(-1, 2, 3)))
    return b.add(ops.Reshape(), heads, b.add(ops.Concat(0), batch_size(b, x), ints(-1)))


def class_token(b, x):
    shape = b.add(ops.Concat(0), batch_size(b, x), ints(1, 6))
    return b.add(ops.Concat(1), b.add(ops.Expand(), normal(1, 1, 6), shape), x)


def time_first(b, x):
    return b.add(ops.Transpose((1, 0, 2)), b.add(ops.Softmax(0), b.add(ops.Transpose((1, 0, 2)), x)))


def own_rows(b, x):
    rows = b.add(ops.Add(), b.add(ops.Mul(), b.add(ops.Unsqueeze((1,)), count_up(b, x)), ints(4)), ints(3, 0))
    return b.add(ops.Gather(0), b.add(ops.Reshape(), x, ints(-1, 6)), rows)


def first_samples_rows(b, x):
    return b.add(ops.Gather(0), b.add(ops.Reshape(), x, ints(-1, 6)), count_up(b, x))


def interleaved(b, x):
    return b.add(ops.Reshape(), b.add(ops.Transpose((1, 0, 2)), x), ints(-1, 4, 6))


def divided_by_the_batch_size(b, x):
    return b.add(ops.Div(), x, b.add(ops.Cast("float32"), batch_size(b, x)))


def shifted_in_batches_above_four(b, x):
    is_large = b.add(ops.Greater(), batch_size(b, x), ints(4))
    return b.add(ops.Add(), x, b.add(ops.Cast("float32"), is_large))


def numbered(b, x):
    return b.add(ops.Add(), x, b.add(ops.Cast("float32"), b.add(ops.Unsqueeze((1, 2)), count_up(b, x))))


def centred(b, x):
    return b.add(ops.Sub(), x, b.add(ops.ReduceMean((0,)), x))


def similarities(b, x):
    rows = b.add(ops.Flatten(), x)
    return b.add(ops.ReduceSum((1,)), b.add(ops.MatMul(), rows, b.add(ops.Transpose((1, 0)), rows)))


def dynamically_quantized(b, x):
    return b.add(ops.Dequantize(), *b.add_node(ops.DynamicQuantize(), x).outputs)


def reversed_batch(b, x):
    return b.add(ops.Slice(), x, ints(-1), ints(-(2**30)), ints(0), ints(-1))


class Roll(jg.Op):
    """A user's op that says nothing about samples."""

    ranges = jg.ir.range_rules.SameAsInput()

    def __call__(self, x):
        return jax.numpy.roll(x, 1, 0)


def users_op(b, x):
    return b.add(Roll(), x)


APART = [heads_in_the_batch, class_token, time_first, own_rows]
MIXING = [
    *(first_samples_rows, interleaved, divided_by_the_batch_size, shifted_in_batches_above_four, numbered, centred),
    *(similarities, dynamically_quantized, reversed_batch, users_op),
]


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Has batches split into chunks of two for three streams, however small the graph."""
    monkeypatch.setattr(batching, "LEAST_VALUES", 1)
    monkeypatch.setattr(batching, "VALUES_PER_WEIGHT", 2)
    monkeypatch.setattr(batching, "_sizes", lambda *_: (1, 1, 1))
    monkeypatch.setattr(executable, "free_cores", lambda: 3)
    yield
    executable._split.cache_clear()
    executable._jitted.cache_clear()


@pytest.mark.parametrize("layers", APART + MIXING)
def test_only_graphs_that_keep_samples_apart_are_split(tiny_chunks, layers):
    builder, x = start(4, 6)
    graph, x = builder.build([layers(builder, x)]), normal(11, 4, 6)
    assert backends.keeps_samples_apart(graph) == (layers in APART)
    run = jg.compile(graph, device="cpu")
    assert ("scan" in str(jax.make_jaxpr(run)(x))) == (layers in APART)
    (wanted,) = jax.jit(lambda x: evaluate(graph, {"x": x}))(x).values()
    np.testing.assert_allclose(run(x), wanted, atol=1e-5)


def test_streams_and_the_traced_loop_give_the_whole_batchs_results_and_gradients(tiny_chunks):
    graph, x = small_cnn(), normal(11, 3, 12, 12)
    run, program = jg.compile(graph, device="cpu"), backends.lower(graph, device="cpu")
    assert executable._split(run.launch, (("x", x.shape),), 3) == batching.Split(("x",), 11, 3, 2, 2)

    def with_slopes(function):
        y, pull_back = jax.vjp(function, run.params, x)
        return y, pull_back(normal(11, 5))

    wanted = jax.jit(lambda: with_slopes(lambda params, x: program.apply(params, {"x": x})["logits"]))()
    assert sqnr(wanted[0], run(x)) > 110
    for ours, whole in zip(jax.tree.leaves(jax.jit(lambda: with_slopes(run.apply))()), jax.tree.leaves(wanted)):
        assert sqnr(whole, ours) > 100


def test_inputs_without_samples_go_whole_to_every_chunk(tiny_chunks):
    builder, x = start(6)
    scaled = builder.add(ops.Mul(), x, builder.input("gain", Descriptor((), "float32")))
    graph = builder.build([builder.add(ops.MatMul(), scaled, builder.input("w", Descriptor((6, 2), "float32")))])
    # With six samples, the weights' first axis looks like a batch as well.
    for size in (6, 11):
        x, w = normal(size, 6), normal(6, 2)
        np.testing.assert_allclose(jg.compile(graph)({"x": x, "gain": 2.0, "w": w}), 2 * x @ w, atol=1e-5)


def test_streams_keep_the_callers_precision_and_pass_errors_on():
    with jax.enable_x64(True):
        results = in_streams(jax.jit(lambda x: x + 1), [np.int64(2**40), np.int64(1)])
    assert [int(result) for result in results] == [2**40 + 1, 2]
    with pytest.raises(ZeroDivisionError):
        in_streams(lambda x: 1 // x, [1, 0])
