"""Weight-only layers, tied tables and subgraphs run on the runtime's kernels, and integer mode follows them."""

import numpy as np
import onnx
import pytest

import jgraph as jg
from jgraph import ops
from jgraph.backends import has_integer_kernels
from jgraph.formats.onnx import from_model, to_model
from jgraph.ir import Descriptor
from jgraph.ir.subgraphs import SubgraphBuilder, close
from jgraph.targets import target_of
from tests.qdq import QdqBuilder, needs_x86
from tests.support import run_ort, sqnr

pytestmark = needs_x86

TOKENS = np.array([[1, 5, 99], [0, 7, 5]])
BLOCKS = {"dtype": "int4", "block_size": 32}


def hidden(b, *rows):
    """Values that a layer computed. One channel stands out, so that rounding them shows."""
    weight = b.floats(8, 64)
    weight[:, 3] *= 30
    return b.add(ops.Tanh(), b.add(ops.MatMul(), b.x(*rows, 8), weight / 100))


def tied(b, quantized=False, between=None, **weights):
    table = b.weight(100, 64, **weights)
    rows = b.add(ops.Gather(), table, b.given(TOKENS))
    if between:
        rows = b.add(ops.MatMul(), rows, b.weight(64, 64, **between))
    return b.add(
        ops.MatMul(), b.pair(rows, 0.004) if quantized else rows, b.add(ops.Transpose((1, 0)), table), name="layer"
    )


def layer(b, op, x, weight, *bias):
    return b.add(op, x, weight, *bias, name="layer")


def residual(b):
    x = hidden(b, 5)
    return b.add(ops.Add(), layer(b, ops.MatMul(), x, b.weight(64, 64, axis=1)), x)


CASES = {
    "w8": lambda b: layer(b, ops.MatMul(), hidden(b, 2, 5), b.weight(64, 32, axis=1)),
    "w8 per tensor": lambda b: layer(b, ops.MatMul(), hidden(b, 5), b.weight(64, 32, axis=None)),
    "w4": lambda b: layer(b, ops.MatMul(), hidden(b, 2, 5), b.weight(64, 32, **BLOCKS)),
    "w8 Gemm": lambda b: layer(b, ops.Gemm(True), hidden(b, 5), b.weight(32, 64), b.floats(32)),
    "w4 Gemm": lambda b: layer(b, ops.Gemm(True), hidden(b, 5), b.weight(32, 64, axis=1, **BLOCKS), b.floats(32)),
    "residual": residual,
    "tied w8": tied,
    "tied w4": lambda b: tied(b, axis=1, **BLOCKS),
    "tied w8 among w4": lambda b: tied(b, between=BLOCKS),
    "tied w8a8": lambda b: tied(b, quantized=True),
}


def checked(graph, feed, path):
    jg.save(graph, path)
    onnx.checker.check_model(path, full_check=True)
    return jg.check_export(graph, path, feed)


@pytest.mark.parametrize("name", CASES)
def test_the_kernel_runs_and_integer_mode_follows_it(name, tmp_path):
    b = QdqBuilder()
    graph, path = b.build([CASES[name](b)]), tmp_path / "model.onnx"
    check = checked(graph, b.feed, path)
    assert check.integer_layers["layer"] == ("MatMulIntegerToFloat" if "a8" in name else "MatMulNBits")
    assert check.outputs[graph.outputs[0]].sqnr > 100
    expected = run_ort(path, b.feed)
    assert 35 < sqnr(jg.compile(graph)(b.feed), expected) < (np.inf if "a8" in name else 90)

    loaded = jg.load(path)
    assert sqnr(expected, jg.compile(loaded, integer=True)(b.feed)) > 100
    for layer, weight in graph.quantized_weights.items():
        np.testing.assert_array_equal(loaded.quantized_weights[layer].codes, weight.codes, strict=True)
    if "tied" in name:
        assert ("MatMulNBits" in {node.op_type for node in onnx.load(path).graph.node}) == ("among" in name)
        for model in (onnx.load(path), to_model(loaded)):
            assert sum(np.prod(tensor.dims) == 100 * 64 for tensor in model.graph.initializer) == 1


@pytest.mark.parametrize("weights", [{"axis": 1}, BLOCKS])
def test_raw_inputs_are_not_rounded(weights):
    b = QdqBuilder()
    x = b.add(ops.Sub(), b.given(b.floats(5, 64) + 1000), np.float32(1))
    graph = b.build([b.add(ops.MatMul(), x, b.weight(64, 32, **weights))])
    assert sqnr(jg.compile(graph)(b.feed), run_ort(graph, b.feed)) > 100


@pytest.mark.parametrize("level", [0, 4])
def test_another_tools_kernel_keeps_its_accuracy_level(level):
    b = QdqBuilder()
    model = to_model(b.build([b.add(ops.MatMul(), b.x(5, 64), b.weight(64, 32, **BLOCKS))]))
    model.producer_name = "another tool"
    (node,) = model.graph.node
    node.attribute.append(onnx.helper.make_attribute("accuracy_level", level))
    graph, expected = from_model(model), run_ort(model, b.feed)
    assert sqnr(expected, jg.compile(graph, integer=True)(b.feed)) > 100
    assert sqnr(expected, run_ort(graph, b.feed)) > 100


def branches(b, activations):
    """An If whose two branches share their weights, which are constants outside it."""
    x, condition = b.x(4, 64), b.given(np.array([True]))
    weights = [b.producer(b.weight(64, 64, axis=1, dtype=dtype, scale=0.01)) for dtype in ("int8", "int4")]
    bodies = []
    for side in ("then", "else"):
        body = SubgraphBuilder(b)
        y = body.add(ops.Abs() if side == "then" else ops.Neg(), body.capture(x))
        for index, weight in enumerate(weights):
            if activations:
                y = body.add(ops.Dequantize(), *body.add_node(ops.DynamicQuantize(), y).outputs)
            y = body.add(ops.MatMul(), y, body.add(weight.op, *map(body.capture, weight.inputs)), name=f"{side}{index}")
        bodies.append((body, [y]))
    graphs, captured = close(bodies)
    return b.add(ops.If(*graphs), condition, *captured), condition


@pytest.mark.parametrize("activations", [True, False])
def test_layers_in_branches_get_kernels_and_share_their_weights(activations, tmp_path):
    b = QdqBuilder()
    output, condition = branches(b, activations)
    graph, path = b.build([output]), tmp_path / "model.onnx"
    jg.save(graph, path)
    assert sum(np.prod(tensor.dims) == 64 * 64 for tensor in onnx.load(path).graph.initializer) == 2
    assert path.stat().st_size < 2.5 * 64 * 64
    for source in (graph, jg.load(path)):
        run = jg.compile(source, integer=True)
        for side in (True, False):
            feed = b.feed | {condition: np.array([side])}
            assert sqnr(run_ort(path, feed), run(feed)) > (200 if activations else 100)
    layers = {layer.name: layer.kernel for layer in target_of(graph).session(path, graph).layers()}
    expected = "DynamicQuantizeMatMul" if activations else "MatMulNBits"
    assert layers["then1"] == layers["else1"] == expected


def test_a_layer_in_a_scan_gets_a_kernel():
    b = QdqBuilder()
    state, steps = b.x(4, 64), b.x(3, 4, 64)
    weight, body = b.producer(b.weight(64, 64, axis=1)), SubgraphBuilder(b)
    y = body.add(ops.Add(), *(body.parameter(name, Descriptor((4, 64), np.float32)) for name in ("state", "step")))
    parameters = np.float32(0.05), np.uint8(128)
    y = body.add(ops.Dequantize(), body.add(ops.Quantize(), y, *parameters), *parameters)
    y = body.add(ops.MatMul(), y, body.add(weight.op, *map(body.capture, weight.inputs)))
    (subgraph,), captured = close([(body, [y])])
    graph = b.build([b.add(ops.Scan(subgraph, 1, len(captured)), state, steps, *captured)])
    assert has_integer_kernels(graph)
    np.testing.assert_array_equal(jg.compile(graph, integer=True)(b.feed), run_ort(graph, b.feed), strict=True)
