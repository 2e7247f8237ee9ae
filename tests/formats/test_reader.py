import numpy as np
import onnx
import pytest

import jgraph as jg
from jgraph.errors import GraphError, ShapeError, UnsupportedError
from jgraph.formats.onnx import from_model, to_model
from tests.formats.models import dense, op_names, parse, unary
from tests.ops.cases import ints, real
from tests.ops.running import assert_close, assert_runs_as
from tests.support import run_ort


def test_keeps_names_sizes_and_metadata():
    model = parse("(float[n, t, 4] audio) => (float[n, frames, 4] scores) { scores = Concat<axis = 1>(audio, audio) }")
    onnx.helper.set_model_props(model, {"labels": "cat, chien, 猫"})
    exported = to_model(from_model(model))
    for part in ("input", "output"):
        assert getattr(exported.graph, part) == getattr(model.graph, part)
    assert exported.metadata_props == model.metadata_props


def test_folds_constants_and_drops_copies():
    nodes = """c = Constant<value = float[2, 2] {1, 2, 3, 4}>()  w = Transpose(c)  a = Identity(x)  f = Cast<to = 1>(a)
               m = MatMul(f, w)  d = Dropout(m)  y = Identity(d)"""
    model, inputs = unary(nodes, (3, 2))
    graph = from_model(model)
    assert (op_names(graph), graph.outputs) == (["MatMul"], ("y",))
    np.testing.assert_array_equal(graph.constants["w"], [[1, 3], [2, 4]])
    assert_runs_as(graph, model, inputs)


def test_outputs_that_copy_an_input_or_each_other_keep_their_names():
    model = parse("""(float[2] x) => (float[2] a, float[2] b, float[2] c, float[2] d) {
        a = Identity(x)  r = Relu(x)  b = Identity(r)  c = Identity(b)  d = Constant<value_floats = [1.0, 2.0]>() }""")
    graph = from_model(model)
    assert graph.outputs == ("a", "b", "c", "d")
    assert_runs_as(graph, model, {"x": real(2)})


def test_initializers_listed_as_inputs_are_weights():
    model = dense()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [4, 3]))
    assert from_model(model).inputs == ("x",)


def test_unnamed_and_repeated_nodes_get_their_own_names():
    model, _ = unary(
        "a = MatMul(x, w) b = Relu(a) c = Relu(b) [same] d = Neg(c) [same] y = Neg(d)", (2, 2), w=real(2, 2)
    )
    model.graph.node[0].input[1] = model.graph.initializer[0].name = "encoder.fc.weight"
    assert [node.name for node in from_model(model).nodes] == ["encoder.fc", "relu", "relu_1", "same", "same_1"]


def test_nodes_may_come_in_any_order():
    model, _ = unary("y = Neg(b) b = Exp(a) a = Abs(x)", (2,))
    assert op_names(from_model(model)) == ["Abs", "Exp", "Neg"]


def test_local_functions_are_expanded():
    model = parse("""(float[2, 3] x) => (float[2, 3] y) {
        [one] a = local.Twice<slope = 0.5>(x)  [two] y = local.Twice(a) }
        <domain: "local", opset_import: ["" : 21, "local" : 1]>
        Twice <slope: float = 0.25> (p) => (q) { t = local.Once<by: float = @slope>(p)  q = Add(t, t) }
        <domain: "local", opset_import: ["" : 21]>
        Once <by> (p) => (q) { q = LeakyRelu<alpha: float = @by>(p) }""")
    graph = from_model(model)
    assert [(node.name, getattr(node.op, "alpha", None)) for node in graph.nodes] == [
        ("one/once/leakyrelu", 0.5),
        ("one/add", None),
        ("two/once/leakyrelu", 0.25),
        ("two/add", None),
    ]
    x = real(2, 3)
    assert_close([run_ort(graph, x)], [np.where(x < 0, x / 2, 4 * x)])


def test_shape_arithmetic_stays_dynamic():
    text = """(float[n, 2, h, w] x) => (float[n, rest] y) {
        s = Shape(x)  n = Slice(s, zero, one)  target = Concat<axis = 0>(n, minus)  y = Reshape(x, target) }"""
    model = parse(text, zero=ints(0), one=ints(1), minus=ints(-1))
    graph = from_model(model)
    assert graph.descriptors["x"].shape == (1, 2, 224, 224)
    for shape in ((1, 2, 3, 4), (3, 2, 5, 1)):
        assert_runs_as(graph, model, {"x": real(*shape)})


def test_an_example_size_is_found_that_the_model_accepts():
    model = parse("(float[n, 1, t] x) => (float[] y) { y = Conv(x, w) }", w=real(1, 1, 400))
    assert from_model(model).descriptors["x"].shape == (1, 1, 1024)


def test_a_decoders_mask_covers_its_cache():
    text = """(float[batch, seq] x, float[batch, past_seq] cache, float[batch, total_seq] mask) => (float[] y) {
        all = Concat<axis = 1>(cache, x)  y = Mul(all, mask) }"""
    assert from_model(parse(text)).descriptors["mask"].shape == (1, 32)


def test_shapes_give_the_example_and_reach_inputs_with_the_same_names():
    model = parse(
        "(float[n, t] x, float[n, t] mask) => (float[] y) { a = Mul(x, mask) y = MatMul(a, w) }", w=real(77, 2)
    )
    with pytest.raises(ShapeError, match=r"'matmul' \(MatMul\).*Pass shapes="):
        from_model(model)
    mask = from_model(model, shapes={"x": (3, 77)}).descriptors["mask"]
    assert (mask.shape, mask.dims) == ((3, 77), ("n", "t"))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"X": (1, 4)}, "not an input.*'x'"),
        ({"x": (1, 5)}, r"declares as float32\[batch,4\]"),
        ({"x": (-1, 4)}, "not -1"),
        ((1, 4), "by input name"),
    ],
)
def test_wrong_shapes_are_explained(shapes, message):
    with pytest.raises(ShapeError, match=message):
        from_model(dense(), shapes=shapes)


def test_a_batch_that_the_model_cannot_vary_is_fixed():
    text = "(float[batch, 2, 2] x) => (float[batch, 3] y) { f = Reshape(x, s) y = MatMul(f, w) }"
    graph = from_model(parse(text, s=ints(1, -1), w=real(4, 3)))
    assert [graph.descriptors[name].dims for name in "xy"] == [(1, 2, 2), (1, 3)]
    assert [batch.size for batch in jg.data.batches(graph, real(3, 2, 2))] == [1, 1, 1]


def test_what_the_outputs_do_not_need_is_left_out():
    model = parse("""(float[1, 5, 4] x, float[1, 1, 5] s, float[3] other) => (int64[] y, int64[] z) {
        boxes = Abs(x)  scores = Sigmoid(s)  y = NonMaxSuppression(boxes, scores)  z = NonZero(other) }""")
    cut = from_model(model, outputs=["boxes", "scores"])
    assert (cut.inputs, op_names(cut)) == (("x", "s"), ["Abs", "Sigmoid"])


def test_a_mistyped_output_gets_the_nearest_names():
    with pytest.raises(GraphError, match=r"'hh'.*nearest names are 'h'"):
        from_model(dense(), outputs=["hh"])


@pytest.mark.parametrize(
    ("nodes", "opset", "message"),
    [
        ("y = Relu<leak = 0.1>(x)", 21, "unknown attribute 'leak'"),
        ("y = Relu(x)", 6, "opset 6"),
        ("y = Relu(x)", 99, "99"),
    ],
)
def test_what_is_not_understood_is_refused(nodes, opset, message):
    with pytest.raises(UnsupportedError, match=message):
        from_model(unary(nodes, (2,), opset)[0])
