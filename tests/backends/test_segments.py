import operator

import jax
import numpy as np
import pytest

import jgraph as jg
from jgraph import backends, ops
from tests.backends.networks import normal, small_cnn
from tests.quantization.models import chain, start
from tests.support import run_ort, sqnr


def in_segments(graph, x, tap=None, keep=(), **options):
    program = backends.lower(graph, keep=keep, **options)
    run = backends.jit_quickly(program.key, operator.call, "cpu", None)
    return run(program.params, backends.place(program.pin({"x": x})), tap)[graph.outputs[0]]


def test_results_equal_onnx_runtimes():
    graph, x = small_cnn(), normal(8, 3, 12, 12)
    assert sqnr(run_ort(graph, x), in_segments(graph, x)) > 110
    quantized = jg.quantize(graph, x, "w8a8-fast")
    np.testing.assert_array_equal(in_segments(quantized, x, integer=True), run_ort(quantized, x))


def test_equal_layers_compile_once(caplog):
    random = np.random.default_rng(0)
    # A width of its own, so that no other test has compiled it.
    layers = [[(ops.Gemm(), random.normal(size=(37, 37)).astype(np.float32) / 6), (ops.Tanh(),)] for _ in range(20)]
    graph, x = chain((None, 37), *(step for layer in layers for step in layer)), normal(3, 37)
    with jax.log_compiles():
        found = in_segments(graph, x)
    assert sqnr(run_ort(graph, x), found) > 100
    # The last layer differs in that it makes an output.
    assert sum("Compiling jit(run)" in line for line in caplog.messages) == 2


@pytest.mark.parametrize("rows", [2, 5])
def test_shapes_stay_known_from_one_segment_to_the_next(rows):
    builder = start(None, 4, 6)
    shape = builder.add(ops.Shape(), "x")
    flat = builder.add(ops.Reshape(), builder.add(ops.MatMul(), "x", normal(6, 6)), np.array([-1, 24]))
    graph = builder.build([builder.add(ops.Reshape(), builder.add(ops.MatMul(), flat, normal(24, 24)), shape)])
    assert sqnr(run_ort(graph, normal(rows, 4, 6)), in_segments(graph, normal(rows, 4, 6))) > 110


def test_float16_is_not_rounded_between_segments():
    builder, large = start(None, 2, dtype="float16"), np.full((2, 2), 300, np.float16)
    hidden = builder.add(ops.MatMul(), "x", large)
    graph = builder.build([builder.add(ops.MatMul(), hidden, np.full((2, 2), 1 / 1024, np.float16))])
    assert in_segments(graph, large).tolist() == [[np.float16(2 * 180000 / 1024)] * 2] * 2


def test_the_speed_options_leave_an_arctangent_right():
    x = normal(4, 256)
    np.testing.assert_allclose(in_segments(chain((None, 256), (ops.Atan(),)), x), np.arctan(x), rtol=1e-6)


def test_the_tap_sees_each_kept_tensor():
    graph, x, seen = small_cnn(), normal(2, 3, 12, 12), {}

    def tap(name, value, axes):
        seen[name] = value.transpose(np.argsort(axes))

    in_segments(graph, x, tap, keep=("x", "depthwise", "sum"))
    wanted = jg.compile(graph, outputs=["x", "depthwise", "sum"])(x)
    assert list(seen) == list(wanted)
    assert all(sqnr(wanted[name], seen[name]) > 110 for name in seen)


def test_an_error_names_its_own_node_and_not_an_equal_one():
    def reshaping(name):
        builder = start(None, 3)
        return builder.build([builder.add(ops.Reshape(), "x", np.array([2, 3]), name=name)])

    in_segments(reshaping("first"), normal(2, 3))
    with pytest.raises(jg.Error, match="'second'"):
        in_segments(reshaping("second"), normal(3, 3))
