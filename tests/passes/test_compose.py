import numpy as np
import pytest

import jgraph as jg
from jgraph import layers as L
from tests.support import run_ort

X = np.random.default_rng(0).normal(size=(32, 6)).astype(np.float32)


def network(seed=0, features=4):
    stream = jg.Stream((None, 6), seed=seed) << L.Dense(6, name="a") << L.Relu(name="h")
    left, right = stream << L.Split(2, name="halves")
    return (left << L.Mul(right) << L.Dense(features, name="b") << L.Output("y")).build()


@pytest.mark.parametrize("recipe", [None, "w8a8-fast"])
def test_joining_undoes_cutting(recipe):
    graph = jg.quantize(network(), X, recipe) if recipe else network()
    head, tail = jg.cut(graph, outputs="h"), jg.cut(graph, inputs="h")
    assert (head.outputs, tail.inputs) == (("h",), ("h",))
    np.testing.assert_allclose(run_ort(tail, run_ort(head, X)), run_ort(graph, X), atol=1e-5)
    joined = jg.join(head, tail)
    assert (joined.nodes, joined.inputs, joined.outputs) == (graph.nodes, graph.inputs, graph.outputs)
    assert joined.descriptor("y").dims == ("batch", 4)
    if recipe:
        assert "b" not in [layer.name for layer in head.report.layers]
        assert (joined.report.layers, joined.report.tensors) == (graph.report.layers, graph.report.tensors)


def test_cutting_at_one_of_a_nodes_outputs_keeps_the_other():
    graph = network()
    part = jg.cut(graph, inputs="halves:0")
    assert part.inputs == ("halves:0", "x")
    left = jg.compile(graph, outputs="halves:0")(X)
    np.testing.assert_allclose(run_ort(part, {"halves:0": left, "x": X}), run_ort(graph, X), atol=1e-5)


def test_two_graphs_with_the_same_names():
    first, second = network(0, features=6), network(1)
    joined = jg.join(first, second)
    assert (joined.inputs, joined.outputs) == (("x",), ("y_1",))
    np.testing.assert_allclose(run_ort(joined, X), run_ort(second, run_ort(first, X)), atol=1e-5)


def test_a_quantized_graph_keeps_its_report_behind_a_float_one():
    quantized = jg.quantize(network(1), recipe="w8")
    joined = jg.join(network(0, features=6), quantized)
    assert set(joined.weights) == {"a_1", "b_1"} <= {layer.name for layer in joined.report.layers}


def test_links_and_further_inputs():
    second = jg.Stream() << L.Input((None, 6), name="u")
    second << L.Add(jg.SubStream(second) << L.Input((None, 6), name="v"), name="sum")
    joined = jg.join(network(), second.build(), {"u": "h"})
    assert (joined.inputs, joined.outputs) == (("x", "v"), ("y", "sum"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda graph: jg.cut(graph, outputs="hh"), "no tensor 'hh'.*'h'"),
        (lambda graph: jg.cut(graph, inputs="y", outputs="h"), "do not depend on the input 'y'"),
        (lambda graph: jg.cut(graph, outputs=[]), "at least one output"),
        (lambda graph: jg.cut("model.onnx"), "takes a Graph"),
        (lambda graph: jg.join(graph, graph), r"input 'x' of the second graph takes float32\[batch,6\]"),
        (lambda graph: jg.join(graph, graph, {"z": "h"}), "no input 'z'"),
        (lambda graph: jg.join(jg.cut(graph, outputs=["h", "y"]), graph), "Pass links="),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(jg.Error, match=message):
        call(network())
