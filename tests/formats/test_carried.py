"""Nodes that jgraph cannot trace, which it carries through unchanged."""

import pickle

import jax
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import jgraph as jg
from jgraph.errors import UnsupportedError
from jgraph.formats.onnx import from_model, to_model
from tests.formats.models import op_names, parse
from tests.ops.cases import ints, real
from tests.ops.running import as_list, assert_close
from tests.support import run_ort, sqnr

BRANCHES = """then_branch = a () => (int64[] t) { t = NonZero(h) },
    else_branch = b () => (int64[] e) { m = Neg(h)  r = Relu(m)  e = NonZero(r) }"""
LOOP = """body = b (int64 i, bool go, seq(float[]) s) => (bool on, seq(float[]) t) {
    on = Identity(go)  row = Gather(h, i)  t = SequenceInsert(s, row) }"""
# What follows `h = Relu(x)`, the type of y, and the ops that are carried.
TAILS = {
    "mask": ("i = NonZero(h) t = Transpose(i) y = GatherND(x, t)", "float[k]", ["NonZero"]),
    "count": ("i = NonZero(h) s = Shape(i) y = ConstantOfShape(s)", "float[2, k]", ["NonZero"]),
    "range": ("s = ReduceSum<keepdims = 0>(h) n = Cast<to = 7>(s) y = Range(zero, n, one)", "int64[k]", ["Range"]),
    "slice": (
        "a = ArgMax<axis = 1, keepdims = 0>(h) f = Gather(a, ones) y = Slice(x, zeros, f, ones)",
        "float[n, k]",
        ["Slice"],
    ),
    "unique": ("r = Round(h) u, i, j, c = Unique(r) f = Cast<to = 1>(c) y = Mul(u, f)", "float[k]", ["Unique"]),
    "branch": (f"s = ReduceSum<keepdims = 0>(x) c = Cast<to = 9>(s) y = If(c) <{BRANCHES}>", "int64[2, k]", ["If"]),
    "sequence": (
        f"e = SequenceEmpty() l = Loop(two, yes, e) <{LOOP}> y = ConcatFromSequence<axis = 0>(l)",
        "float[k]",
        ["SequenceEmpty", "Loop", "ConcatFromSequence"],
    ),
}


def with_tail(name, opset=17):
    nodes, kind, _ = TAILS[name]
    numbers = {"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2), "zeros": ints(0), "ones": ints(1)}
    return parse(f"(float[n, 4] x) => ({kind} y) {{ h = Relu(x) {nodes} }}", opset, yes=np.True_, **numbers)


def carried(graph):
    return [node.op.name.rpartition(".")[2] for node in graph.nodes if isinstance(node.op, jg.ops.Foreign)]


@pytest.mark.parametrize("name", TAILS)
def test_shapes_that_the_data_decides(name, tmp_path):
    model = with_tail(name)
    graph = from_model(model)
    assert carried(graph) == TAILS[name][2]
    jg.save(graph, tmp_path / "model.safetensors")
    saved = to_model(pickle.loads(pickle.dumps(jg.load(tmp_path / "model.safetensors"))))
    onnx.checker.check_model(saved, full_check=True)
    run = jg.compile(graph)
    for x in (real(2, 4), real(5, 4), -np.ones((3, 4), np.float32)):
        expected = [run_ort(model, x)]
        assert_close([run(x)], expected)
        assert_close([run_ort(saved, x)], expected)


@pytest.mark.parametrize(("source", "opset"), [(11, 13), (11, 21), (17, 21), (17, 13)])
def test_a_carried_node_moves_to_the_files_opset(source, opset):
    model, x = with_tail("mask", source), real(3, 4)
    saved = to_model(from_model(model), opset=opset)
    onnx.checker.check_model(saved, full_check=True)
    np.testing.assert_array_equal(run_ort(saved, x), run_ort(model, x))


def between_layers(node):
    text = f"(float[n, 8, 8] x) => (float[n, 8, 8] y) {{ [a] h = MatMul(x, v) [odd] o = {node} [b] y = MatMul(o, w) }}"
    return parse(text, 17, v=real(8, 8) / 8 + 2 * np.eye(8, dtype=np.float32), w=real(8, 8))


@pytest.mark.parametrize("recipe", ["w8", "w4", "w8a8-dynamic"])
def test_layers_on_both_sides_of_an_unknown_op_are_quantized(recipe):
    model = between_layers("com.microsoft.Inverse(h)")
    x = real(2, 8, 8) / 8 + 2 * np.eye(8, dtype=np.float32)
    quantized = jg.quantize(from_model(model), recipe=recipe)
    assert quantized.weights.keys() == {"a", "b"} and "com.microsoft.Inverse" in str(quantized)
    saved = to_model(quantized)
    onnx.checker.check_model(saved, full_check=True)
    assert sqnr(run_ort(model, x), run_ort(saved, x)) > 10
    with pytest.raises(UnsupportedError, match=r"cannot run the op com\.microsoft\.Inverse"):
        jg.compile(quantized)(x)


def test_a_wrong_guess_at_an_unknown_ops_type_changes_nothing():
    text = """(float[n, 4] x) => (float[n, 1, 4] y) { o = com.microsoft.ExpandDims(x, axis)  t = Transpose(o)
        s = Softmax<axis = 0>(t)  y = Transpose(s) }"""
    model, x = parse(text, 17, axis=np.int32(1)), real(3, 4)
    np.testing.assert_allclose(run_ort(from_model(model), x), run_ort(model, x))


def test_random_numbers_are_not_folded():
    graph = from_model(parse("(float[3] x) => (float[3] y) { r = RandomNormal<shape = [3]>() y = Add(x, r) }"))
    assert op_names(jg.quantize(graph, recipe="w8")) == ["ai.onnx.RandomNormal", "Add"]


def test_tracing_says_where_to_cut():
    with pytest.raises(UnsupportedError, match=r"runs on the host.*outputs=\['h'"):
        jax.jit(jg.compile(from_model(with_tail("count"))))(real(2, 4))


def classifier(labels, transform, classes=3):
    """What skl2onnx writes for a scaler and a logistic regression."""
    is_text = isinstance(labels[0], str)
    code = TensorProto.STRING if is_text else TensorProto.INT64

    def node(op_type, inputs, outputs, **attributes):
        return helper.make_node(op_type, inputs, outputs, op_type, domain="ai.onnx.ml", **attributes)

    nodes = [
        node("Scaler", ["x"], ["z"], offset=real(4).tolist(), scale=real(4).tolist()),
        node(
            "LinearClassifier",
            ["z"],
            ["label", "scores"],
            coefficients=(real(classes * 4) / 9).tolist(),
            intercepts=real(classes).tolist(),
            post_transform=transform,
            **{"classlabels_strings" if is_text else "classlabels_ints": labels},
        ),
        node("Normalizer", ["scores"], ["p"], norm="L1"),
        node("ZipMap", ["p"], ["maps"], **{"classlabels_strings" if is_text else "classlabels_int64s": labels}),
        helper.make_node("Identity", ["label"], ["y"]),
    ]
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(code, helper.make_tensor_type_proto(1, [])))
    outputs = [helper.make_tensor_value_info("y", code, [None]), helper.make_value_info("maps", maps)]
    graph = helper.make_graph(nodes, "g", [helper.make_tensor_value_info("x", 1, [None, 4])], outputs)
    opsets = [helper.make_opsetid("", 9), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


@pytest.mark.parametrize(
    ("labels", "transform"), [([5, 7, 9], "NONE"), ([5, 7, 9], "SOFTMAX"), (["ash", "elm", "oak"], "LOGISTIC")]
)
def test_a_scikit_learn_classifier(labels, transform):
    model, x = classifier(labels, transform), real(20, 4)
    graph = from_model(model)
    assert "Gemm" in op_names(graph)
    onnx.checker.check_model(to_model(graph), full_check=True)
    expected = run_ort(model, x)
    for results in (run_ort(graph, x), jg.compile(graph)(x)):
        assert results["y"].tolist() == expected["y"].tolist()
        for row, wanted in zip(results["maps"], expected["maps"], strict=True):
            assert row == pytest.approx(wanted, abs=1e-5)


def test_calibration_before_a_zipmap():
    model, x = classifier(["ash", "elm", "oak"], "SOFTMAX"), real(200, 4)
    quantized = jg.quantize(from_model(model), x, "w8a8-fast")
    assert len(quantized.weights) == 1
    assert np.mean(run_ort(quantized, x)["y"] == run_ort(model, x)["y"]) > 0.95


@pytest.mark.parametrize(
    ("nodes", "dtype"),
    [
        ("y = ai.onnx.ml.Scaler<offset = [2.0], scale = [0.5]>(x)", "int64"),
        ("y = ai.onnx.ml.Scaler<offset = [1.0, 2.0], scale = [3.0, 4.0]>(x)", "double"),
        ('y = ai.onnx.ml.Normalizer<norm = "MAX">(x)', "float"),
        ('y = ai.onnx.ml.Normalizer<norm = "L2">(x)', "float"),
        ("y = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0], intercepts = [3.0]>(x)", "float"),
        ("y = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0, 3.0, 4.0], targets = 2>(x)", "float"),
        ("y = ai.onnx.ml.ArrayFeatureExtractor(x, i)", "float"),
        (
            'y = com.microsoft.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3, alpha = 2.0>(x, w, b)',
            "float",
        ),
        ("y = com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(x, w)", "float"),
        (
            'u = Reshape(x, s) c = com.microsoft.FusedConv<activation = "Clip", activation_params = [-1.0, 2.0]>'
            "(u, k, b, u) y = Flatten(c)",
            "float",
        ),
    ],
    ids=lambda value: value[:32],
)
def test_ops_of_other_domains_become_ordinary_ones(nodes, dtype):
    arrays = {"i": ints(1, 1, 0), "w": real(2, 2), "b": real(2), "s": ints(0, 2, 1, 1), "k": real(2, 2, 1, 1)}
    model = parse(f"({dtype}[n, 2] x) => (float[] y) {{ {nodes} }}", 17, **arrays)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    x = np.array([[0, 0], [3, -4], [-1, -2]], {"float": np.float32, "double": np.float64, "int64": np.int64}[dtype])
    graph, expected = from_model(model), as_list(run_ort(model, x))
    assert not carried(graph)
    assert_close([np.asarray(jg.compile(graph)(x))], expected)
    assert_close([run_ort(graph, x)], expected)
