"""The opset of a saved file, and each op's form in older opsets."""

import numpy as np
import onnx
import pytest

import jgraph as jg
from jgraph import ops
from jgraph.errors import UnsupportedError
from jgraph.formats.onnx import from_model, to_model
from tests.formats.models import dense, parse, unary
from tests.ops.cases import CASES, IMAGE, X, case, ints, real
from tests.ops.running import as_list, assert_close
from tests.support import run_ort

MORE_CASES = [
    case(ops.Shape(1, -1), X),
    case(ops.Softmax(1), X),
    case(ops.Softmax(1), real(2, 3, 1)),
    case(ops.Slice(), X, ints(1), ints(3), ints(-1), ints(1)),
    case(ops.Pad(), X, ints(0, 1, 0, 0, 2, 1), np.float32(7), constants_from=1),
    case(ops.Resize("linear", "asymmetric"), IMAGE, None, np.float32([1, 1, 2, 2])),
    case(ops.Resize(), IMAGE, None, None, ints(2, 4, 7, 9)),
    case(ops.LayerNormalization(), X.astype(np.float16) * 200, np.ones(4, np.float16)),
    case(ops.MaxPool((2, 2), dilations=(1, 1)), IMAGE),
    case(ops.ScatterElements("max", 1), X, np.zeros((2, 1, 4), np.int64), real(2, 1, 4)),
    case(ops.RoiAlign(coordinate_transformation_mode="output_half_pixel"), IMAGE, real(1, 4) + 3, ints(1)),
]


def opset_of(model):
    return next(entry.version for entry in model.opset_import if not entry.domain)


@pytest.mark.parametrize("case", [*CASES, *MORE_CASES], ids=lambda case: case.op.name)
def test_every_opset_gives_the_same_or_is_refused(case):
    graph = case.graph()
    try:
        lowest = opset_of(to_model(graph))
    except UnsupportedError:
        pytest.skip("ONNX has no form for it")
    if isinstance(case.op, ops.CumProd):
        pytest.skip("ONNX Runtime has no kernel for it")
    expected = as_list(run_ort(to_model(graph, opset=max(lowest, 21)), case.feeds, optimize=False))
    for opset in (7, 9, 10, 11, 12, 13, 17, 19):
        try:
            model = to_model(graph, opset=opset)
        except UnsupportedError as error:
            assert opset < lowest and "needs opset" in str(error)
            continue
        assert opset_of(model) == opset
        onnx.checker.check_model(model, full_check=True)
        tolerance = 2e-3 if expected[0].dtype == np.float16 else 1e-5
        assert_close(as_list(run_ort(model, case.feeds, optimize=False)), expected, tolerance)


@pytest.mark.parametrize(
    ("source", "nodes", "opset", "ir_version"),
    [
        (7, "y = Relu(x)", 7, 4),
        (11, "y = Relu(x)", 11, 6),
        (21, "y = Relu(x)", 13, 7),
        (21, "y = HardSwish(x)", 14, 7),
        (21, "y = Gelu(x)", 20, 9),
    ],
)
def test_the_lowest_opset_and_ir_version(source, nodes, opset, ir_version):
    model = to_model(from_model(unary(nodes, (2,), source)[0]))
    assert (opset_of(model), model.ir_version) == (opset, ir_version)


def test_recovered_layers_do_not_raise_the_opset_above_the_sources():
    nodes = """m = ReduceMean<axes = [-1]>(x) c = Sub(x, m) s = Pow(c, two) v = ReduceMean<axes = [-1]>(s)
        e = Add(v, epsilon) d = Sqrt(e) n = Div(c, d) g = Mul(n, gain) h = MatMul(g, w)
        a = Div(h, root) b = Erf(a) p = Add(b, one) q = Mul(h, p) y = Mul(q, half)"""
    numbers = {
        name: np.float32(v) for name, v in {"two": 2, "epsilon": 1e-5, "root": 2**0.5, "one": 1, "half": 0.5}.items()
    }
    model, inputs = unary(nodes, (3, 16), 14, gain=real(16), w=real(16, 16), **numbers)
    quantized = jg.quantize(from_model(model), recipe="w8")
    assert {"LayerNormalization", "Gelu"} <= {node.op.name for node in quantized.nodes}
    assert opset_of(to_model(quantized)) == 13
    np.testing.assert_allclose(run_ort(quantized, inputs), run_ort(to_model(quantized, opset=21), inputs), atol=0.05)


def test_an_opset_that_is_too_old_names_the_cause():
    with pytest.raises(UnsupportedError, match=r"needs opset 14 for node 'layer' \(Trilu\).* opset 13"):
        to_model(case(ops.Trilu(), X).graph(), opset=13)
    codes = case(ops.Dequantize(), np.zeros(3, "int4"), np.float32(1), np.zeros((), "int4"), constants_from=1)
    with pytest.raises(UnsupportedError, match="needs opset 21 for its int4 tensors"):
        to_model(codes.graph(), opset=17)


@pytest.mark.parametrize("opset", [6, 99, "13", 13.0])
def test_what_is_no_opset(opset):
    with pytest.raises(UnsupportedError, match="opset must be from 7"):
        to_model(from_model(dense()), opset=opset)


@pytest.mark.parametrize("opset", [13, 18])
def test_equal_parts_of_a_length_that_varies(opset):
    model = parse("(float[n] x) => (float[] a, float[] b, float[] c) { a, b, c = Split<num_outputs = 3>(x) }")
    saved = to_model(from_model(model, shapes={"x": (6,)}), opset=opset)
    for x in (real(6), real(8)):
        assert_close(as_list(run_ort(saved, x)), as_list(run_ort(model, x)))


def test_fixed_shapes(tmp_path):
    text = """(float[n, t, 4] x, float[n, t] mask) => (float[] y) {
        s = Shape<end = 1>(x)  size = Concat<axis = 0>(s, rest)
        flat = Reshape(x, size)  y = Concat<axis = 1>(flat, mask)
    }"""
    model = parse(text, rest=ints(-1))
    jg.save(from_model(model), path := tmp_path / "fixed.onnx", shapes={"x": (2, 3, 4)})
    saved = onnx.load(path).graph
    sizes = [[dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in (*saved.input, *saved.output)]
    assert sizes == [[2, 3, 4], [2, 3], [2, 15]] and [node.op_type for node in saved.node] == ["Reshape", "Concat"]
    inputs = {"x": real(2, 3, 4), "mask": real(2, 3)}
    np.testing.assert_array_equal(run_ort(path, inputs), run_ort(model, inputs))


def test_fixed_shapes_must_cover_every_size(tmp_path):
    graph = from_model(parse("(float[n] a, float[m] b) => (float[] y) { y = Concat<axis = 0>(a, b) }"))
    with pytest.raises(jg.Error, match="leaves a size of input 'b' open"):
        jg.save(graph, tmp_path / "fixed.onnx", shapes={"a": (3,)})
