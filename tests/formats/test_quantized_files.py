"""Files that other tools quantized."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import jgraph as jg
from jgraph.formats.onnx import from_model
from tests.formats.models import op_names, parse, unary
from tests.ops.cases import codes, positive, real
from tests.ops.running import assert_close, assert_runs_as, plain
from tests.support import ort_op_types, run_ort

EXACT = {"config": {"session.x64quantprecision": "1"}}
NETWORK = """(float[batch, 3, 8, 8] x) => (float[batch, 5] y) {
    [conv] a = Conv<pads = [1, 1, 1, 1]>(x, w, b)
    s = Sigmoid(a)  m = Mul(a, s)  l = LeakyRelu(a)  r = Add(m, l)  c = Concat<axis = 1>(r, a)
    p = AveragePool<kernel_shape = [2, 2]>(c)  g = GlobalAveragePool(p)  f = Flatten(g)
    [matmul] h = MatMul(f, u)  [gemm] y = Gemm<transB = 1>(h, v, d)
}"""


class Reader(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"x": x}])

    def get_next(self):
        return next(self.batches, None)


@pytest.fixture
def source(tmp_path):
    weights = {"w": real(4, 3, 3, 3) / 8, "b": real(4), "u": real(8, 6) / 8, "v": real(5, 6) / 8, "d": real(5)}
    onnx.save(parse(NETWORK, 17, **weights), tmp_path / "float.onnx")
    return tmp_path / "float.onnx"


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_static_files_load_with_their_integer_weights(source, form, per_channel):
    x, path = real(16, 3, 8, 8), source.with_name("int8.onnx")
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(source, path, Reader(x), per_channel=per_channel, **options)
    graph = jg.load(path)
    assert [weight.codes.shape for weight in graph.weights.values()] == [(4, 3, 3, 3), (8, 6), (5, 6)]
    assert all(weight.codes.dtype == np.int8 for weight in graph.weights.values())
    expected = run_ort(path, x, **EXACT)
    # Float arithmetic may round a tie the other way, which is one step of the output.
    step = graph.constants[graph.producer("y").inputs[1]]
    np.testing.assert_allclose(plain(graph)({"x": x})[0], expected, 0, 1.01 * step)
    np.testing.assert_array_equal(run_ort(graph, x, **EXACT), expected)
    assert ort_op_types(graph).keys() >= {"QLinearConv", "QLinearMatMul", "QGemm", "QLinearAdd"}


@pytest.mark.parametrize(
    ("fused", "meaning"),
    [
        ("QLinearSoftmax<axis = 1, opset = 13>(q, s, z, t, z)", "Softmax<axis = 1>(d)"),
        ("QLinearWhere(mask, q, s, z, q, t, z, t, z)", "Where(mask, d, e)"),
    ],
)
def test_fused_ops_mean_dequantize_op_quantize(fused, meaning):
    constants = {"s": np.float32(0.03), "t": np.float32(0.007), "z": np.uint8(99), "mask": real(4) > 0}
    start = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) e = DequantizeLinear(q, t, z)"
    end = "y = DequantizeLinear(r, t, z)"
    model, inputs = unary(f"{start} r = com.microsoft.{fused} {end}", (2, 3, 4), **constants)
    spelled, _ = unary(f"{start} f = {meaning} r = QuantizeLinear(f, t, z) {end}", (2, 3, 4), **constants)
    assert_runs_as(from_model(model), spelled, inputs)


def test_dynamic_files_load_with_their_integer_weights(source):
    x, path = real(4, 3, 8, 8), source.with_name("dynamic.onnx")
    quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    graph = jg.load(path)
    assert len(graph.weights) == op_names(graph).count("DynamicQuantize") == 3
    assert_runs_as(graph, path, {"x": x})


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamic_lstm_keeps_its_codes(tmp_path, per_channel):
    w, r = real(2, 12, 4) / 6, real(2, 12, 3) / 6
    model, inputs = unary('y = LSTM<hidden_size = 3, direction = "bidirectional">(x, w, r)', (5, 2, 4), 17, w=w, r=r)
    onnx.save(model, tmp_path / "float.onnx")
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx", per_channel=per_channel)
    graph = jg.load(tmp_path / "int8.onnx")
    for weight, original in zip(graph.weights.values(), (w, r), strict=True):
        np.testing.assert_allclose(weight.dequantize(), original, 0, 0.51 * 0.5 / 127)
    assert_close([run_ort(graph, inputs)], plain(graph)(inputs))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.DynamicQuantizeMatMul(x, w, scale, zero, bias)",
        "q, s, z = DynamicQuantizeLinear(x) y = com.microsoft.MatMulIntegerToFloat(q, w, s, scale, z, zero, bias)",
    ],
)
def test_fused_dynamic_products(nodes):
    model, inputs = unary(nodes, (3, 8), w=codes(8, 5), scale=positive(5) / 100, zero=codes(5), bias=real(5))
    graph = from_model(model)
    assert len(graph.weights) == 1
    assert_runs_as(graph, model, inputs)


@pytest.mark.parametrize(("bits", "zero_points"), [(4, ""), (4, ", z"), (8, ", z")])
def test_matmul_n_bits(bits, zero_points):
    nodes = f"y = com.microsoft.MatMulNBits<K = 40, N = 5, bits = {bits}, block_size = 16>(x, w, s{zero_points})"
    constants = {"w": codes(5, 3, 2 * bits), "s": positive(5, 3), "z": codes(5, -(-3 * bits // 8))}
    model, inputs = unary(nodes, (2, 40), **constants)
    graph = from_model(model)
    (weight,) = graph.weights.values()
    assert (weight.codes.dtype.name, weight.codes.shape, weight.block_size) == (f"uint{bits}", (40, 5), 16)
    assert_runs_as(graph, model, inputs)


def test_float_weights_behind_a_quantize_become_codes():
    nodes = "q = QuantizeLinear(w, s) d = DequantizeLinear(q, s) [fc] y = MatMul(x, d)"
    model, inputs = unary(nodes, (2, 4), w=positive(4, 3), s=np.float32([0.1]))
    graph = from_model(model)
    assert graph.weights["fc"].codes.dtype == np.uint8 and graph.weights["fc"].scale.shape == ()
    assert_runs_as(graph, model, inputs)
