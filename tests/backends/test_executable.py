import gc
import logging
import weakref
from dataclasses import replace

import jax
import numpy as np
import pytest

import jgraph as jg
from jgraph import backends, ops
from jgraph.backends.xla import executable
from jgraph.backends.xla.program import select
from jgraph.ir import Descriptor, GraphBuilder
from tests.backends.networks import normal, one_node, small_cnn, start
from tests.support import run_ort, sqnr

GRAPH, X = small_cnn(), normal(3, 3, 12, 12)


@pytest.fixture(scope="module")
def run():
    return jg.compile(GRAPH)


def test_results_equal_onnx_runtimes(run):
    assert sqnr(run_ort(GRAPH, X), run(X)) > 110
    np.testing.assert_array_equal(run({"x": X}), run(X))


def test_any_tensors_come_back_by_name_in_their_declared_layout():
    found = jg.compile(GRAPH, outputs=["sum", "x", "depthwise"], device="cpu")(X)
    assert list(found) == ["sum", "x", "depthwise"]
    wanted = jax.jit(lambda x: jg.ir.evaluate(select(GRAPH, ["sum"]), {"x": x}))(X)
    assert sqnr(wanted["sum"], found["sum"]) > 110
    with pytest.raises(jg.Error, match=r"no tensor 'summ'.*'sum'"):
        jg.compile(GRAPH, outputs="summ")


def test_it_is_a_pytree_that_composes_with_jit_vmap_and_grad(run):
    assert sqnr(run(X), jax.jit(lambda run, x: run(x))(run, X)) > 110
    assert sqnr(run(X), jax.jit(lambda: run(X))()) > 110
    assert sqnr(run(X), jax.vmap(run)(X[:, None])[:, 0]) > 110
    loss = jax.jit(jax.value_and_grad(lambda run: (run(X) ** 2).mean()))
    before, slopes = loss(run)
    assert loss(jax.tree.map(lambda value, slope: value - 1e-3 * slope, run, slopes))[0] < before


def test_changed_parameters_count_even_where_weights_were_prepared_ahead():
    run = jg.compile(one_node(ops.Conv(), (32, 14, 14), normal(32, 32, 3, 3)))
    x, (name,) = normal(1, 32, 14, 14), run.params
    before = run(x)
    assert sqnr(2 * before, run.apply({name: 2 * run.params[name]}, x)) > 100
    run.params[name] *= 3
    assert sqnr(3 * before, run(x)) > 100
    with pytest.raises(jg.Error, match="'other' differs"):
        run.apply({"other": 1, **run.params}, x)


def test_the_log_has_a_line_for_each_node(caplog):
    with caplog.at_level(logging.INFO, "jgraph"):
        jg.compile(GRAPH, device="cpu")
    assert len(caplog.messages) == len(GRAPH.nodes)
    assert caplog.messages[2] == (
        "Instantiated 'depthwise' type=Conv operation=DepthwiseConv target=cpu:0 dtype=float32 "
        "inputs=(float32[batch,8,12,12], float32[8,1,3,3], float32[8]) outputs=(float32[batch,8,12,12])"
    )


class Tensor:
    """Like a PyTorch tensor that needs a gradient, it gives its values only when detached."""

    def detach(self):
        return self

    def cpu(self):
        return X


@pytest.mark.parametrize("given", [X.astype(np.float64), X.tolist(), jax.numpy.asarray(X), Tensor()], ids=type)
def test_any_kind_of_float_array_will_do(run, given):
    np.testing.assert_array_equal(run(given), run(X))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"y": X}, "'x' is missing and there is no input 'y'"),
        (X[0], r"needs 4 axes. Add a batch axis"),
        (X.transpose(0, 2, 3, 1), r"takes float32\[batch,3,12,12\], not float32\[3,12,12,3\]: axis 1"),
        (X.astype(np.uint8), "not uint8.*astype"),
        ("photo.jpg", "input 'x' takes float32"),
        ([[1], [1, 2]], "takes an array"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(run, given, message):
    with pytest.raises(jg.Error, match=message):
        run(given)


def test_integers_never_wrap_around():
    def negation(dtype):
        builder, x = start(dtype=dtype)
        return jg.compile(builder.build([builder.add(ops.Neg(), x)]))

    assert negation("int64")([5, -7]).tolist() == [-5, 7]
    assert negation("int64")([2**40]).tolist() == [-(2**40)]
    with pytest.raises(jg.Error, match="300 does not fit"):
        negation("int8")(np.array([300]))
    with pytest.raises(jg.Error, match="not float64"):
        negation("int64")([0.5])
    with jax.enable_x64(True):
        assert negation("int64")([2**40]).tolist() == [-(2**40)]


def test_several_inputs_need_names_and_devices_must_exist():
    builder = GraphBuilder()
    a, b = (builder.input(name, Descriptor((), "float32")) for name in "ab")
    graph = builder.build([builder.add(ops.Sub(), a, b)])
    assert jg.compile(graph)({"b": 1, "a": 3.0}) == 2
    with pytest.raises(jg.Error, match="2 inputs, so pass a dict"):
        jg.compile(graph)(1.0)
    with pytest.raises(jg.Error, match="no device 'cpu:99'"):
        jg.compile(graph, device="cpu:99")
    with pytest.raises(jg.Error, match="takes a Graph, not a str"):
        jg.compile("model.onnx")


def test_an_input_that_decides_a_shape_is_static_in_each_call():
    graph = one_node(ops.Reshape(), (6,), np.array([-1, 3]))
    run = jg.compile(replace(graph, inputs=("x", "layer/input1"), constants={}))
    for shape in ([4, 3], [1, 12]):
        assert run({"x": normal(2, 6), "layer/input1": shape}).shape == tuple(shape)
    with pytest.raises(jg.Error, match="depends on the values in 'layer/input1'"):
        jax.jit(run)({"x": normal(2, 6), "layer/input1": np.array([4, 3])})


def test_an_empty_batch_gives_empty_results(run):
    assert run(X[:0]).shape == (0, 5)


def test_the_cache_is_bounded_and_keeps_no_weights():
    graph = one_node(ops.MatMul(), (7,), normal(7, 3))
    weight = weakref.ref(graph.constants["layer/input1"])
    jg.compile(graph)(normal(1, 7)).block_until_ready()
    del graph
    # JAX lets go of the host's arrays at its next call.
    jax.device_put(np.zeros(1))
    gc.collect()
    assert weight() is None
    assert executable._jitted.cache_info().maxsize == executable.CACHED_PROGRAMS


def test_a_tap_sees_each_kept_tensor_once_and_replaces_it_for_every_reader():
    weight = GRAPH.node("pointwise").inputs[1]
    program, seen = backends.lower(GRAPH, keep=["sum", "relu", "x", weight]), {}

    def tap(name, value, axes):
        assert name not in seen
        seen[name] = value.transpose(np.argsort(axes))
        return value * (name not in ("relu", weight))

    found = backends.jit(lambda params: (program.apply(params, {"x": X}, tap), seen)[1])(program.params)
    assert list(seen) == ["x", weight, "relu", "sum"]
    assert sqnr(jg.compile(GRAPH, outputs="relu")(X), found["relu"]) > 110
    bias = GRAPH.constants[GRAPH.node("pointwise").inputs[2]]
    np.testing.assert_array_equal(found["sum"], np.broadcast_to(bias[:, None, None], (3, 8, 12, 12)))
