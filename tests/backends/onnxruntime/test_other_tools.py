"""Integer mode follows what ONNX Runtime does to files that other tools quantized."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import jgraph as jg
from jgraph import ops
from jgraph.formats.onnx import from_model, to_model
from jgraph.formats.onnx.provenance import FORM_KEY, QDQ
from tests.qdq import QdqBuilder, needs_x86
from tests.support import run_ort, sqnr

pytestmark = [needs_x86, pytest.mark.exhaustive]

PRECISE = {"session.x64quantprecision": "1"}


def network(b):
    def conv(x, outputs, side=3, group=1):
        weight = b.floats(outputs, b.descriptors[x].shape[1] // group, side, side, spread=0.2)
        return b.add(ops.Conv(group=group, pads=(side // 2,) * 4), x, weight, b.floats(outputs))

    x = b.add(ops.MaxPool((2, 2), strides=(2, 2)), b.add(ops.Relu(), conv(b.x(8, 3, 16, 16), 16)))
    y = b.add(ops.Clip(0.0, 6.0), conv(x, 16, group=16))
    y = b.add(ops.Mul(), y, b.add(ops.Sigmoid(), conv(b.add(ops.GlobalAveragePool(), y), 16, 1)))
    y = b.add(ops.Concat(1), b.add(ops.Add(), x, conv(y, 16, 1)), b.add(ops.LeakyRelu(0.1), conv(x, 8)))
    y = b.add(ops.Flatten(), b.add(ops.AveragePool((2, 2), strides=(2, 2)), y))
    y = b.add(ops.Gemm(True), y, b.floats(40, 384, spread=0.05), b.floats(40))
    return b.add(ops.Add(), b.add(ops.MatMul(), y, b.floats(40, 30)), b.floats(30))


class OneBatch(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.batches = iter([feed])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize(
    ("form", "activations", "weights"),
    [
        ("QDQ", "QUInt8", "QInt8"),
        ("QDQ", "QUInt8", "QUInt8"),
        ("QDQ", "QInt8", "QInt8"),
        ("QOperator", "QUInt8", "QInt8"),
        ("QOperator", "QInt8", "QInt8"),
        ("dynamic", None, "QUInt8"),
    ],
)
def test_the_runtimes_own_quantizer(tmp_path, form, activations, weights):
    b, source, path = QdqBuilder(), tmp_path / "float.onnx", tmp_path / "quantized.onnx"
    jg.save(b.build([network(b)]), source)
    # 7-bit weights cannot saturate. The precise option breaks kernels with int8 inputs, and misses some of QOperator's.
    narrow = activations == "QInt8" or form == "QOperator"
    options = {"weight_type": quantization.QuantType[weights], "reduce_range": narrow}
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, **options)
    else:
        options |= {"quant_format": quantization.QuantFormat[form], "per_channel": weights == "QInt8"}
        options["activation_type"] = quantization.QuantType[activations]
        quantization.quantize_static(source, path, OneBatch(b.feed), **options)
    graph, expected = jg.load(path), run_ort(path, b.feed, config=None if narrow else PRECISE)
    assert len(graph.weights) >= 6 and jg.evaluate(graph, b.feed).mode == "integer"
    np.testing.assert_array_equal(jg.compile(graph, integer=True)(b.feed), expected, strict=True)


@pytest.mark.data
def test_a_published_qlinear_model(data_dir):
    path = data_dir / "onnx" / "mnist_qlinear_int8.onnx"
    run = jg.compile(jg.load(path), integer=True)
    for x in np.random.default_rng(0).uniform(0, 255, (20, 1, 1, 28, 28)).astype(np.float32):
        np.testing.assert_array_equal(run(x), run_ort(path, x, config=PRECISE), strict=True)


def as_another_tool_writes(case):
    """A file with none of jgraph's forms, and values for its inputs."""
    b = QdqBuilder()
    b.metadata[FORM_KEY] = QDQ
    model = to_model(b.build([case(b)]))
    model.producer_name = "another tool"
    del model.metadata_props[:]
    return model, b.feed


def conv(b, weight, op=None):
    return b.pair(b.add(op or ops.Conv(), b.pair(b.x(4, 8, 9, 9)), weight, b.floats(8)))


def dense(b, *rows):
    product = b.add(ops.MatMul(), b.pair(b.x(*rows, 64)), b.weight(64, 32, axis=1))
    return b.pair(b.add(ops.Add(), product, b.floats(32)))


def pool(b):
    op = ops.AveragePool((2, 2), strides=(2, 2), ceil_mode=True, count_include_pad=True)
    return b.pair(b.add(op, b.pair(b.x(1, 8, 5, 5))))


REWRITTEN = {
    "float weight": lambda b: conv(b, b.floats(8, 8, 3, 3, spread=0.1)),
    "float bias": lambda b: conv(b, b.weight(8, 8, 3, 3)),
    "ConvTranspose": lambda b: conv(b, b.weight(8, 8, 1, 1, axis=1), ops.ConvTranspose()),
    "matrix and bias": lambda b: dense(b, 200),
    "MatMul and bias": lambda b: dense(b, 20, 10),
    "two pairs": lambda b: b.pair(b.pair(b.x(5, 64), 0.1), 0.01),
    "overhanging pool": pool,
    "weights alone": lambda b: b.add(ops.MatMul(), b.x(5, 64), b.weight(64, 32, axis=1)),
    "blocks alone": lambda b: b.add(ops.MatMul(), b.x(5, 70), b.weight(70, 32, dtype="int4", block_size=16)),
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_what_the_optimizer_changes(name):
    model, feed = as_another_tool_writes(REWRITTEN[name])
    expected, graph = run_ort(model, feed, config=PRECISE), from_model(model)
    assert sqnr(run_ort(model, feed, optimize=False), expected) < 80
    assert sqnr(expected, jg.compile(graph, integer=True)(feed)) > 110
    np.testing.assert_array_equal(run_ort(graph, feed, config=PRECISE), expected, err_msg="saved again")


def test_a_clamp_that_stays_leaves_its_sum_in_float():
    def case(b):
        total = b.add(ops.Add(), *(b.pair(b.x(64, 64), 0.25) for _ in range(2)))
        return b.pair(b.add(ops.Relu(), total), 0.5, 11)

    model, feed = as_another_tool_writes(case)
    onnx.checker.check_model(model)
    np.testing.assert_array_equal(jg.compile(from_model(model), integer=True)(feed), run_ort(model, feed), strict=True)
