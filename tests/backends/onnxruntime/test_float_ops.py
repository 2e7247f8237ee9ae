"""Float ops between integer ones take ONNX Runtime's steps, so that they round to the same codes."""

import numpy as np
import pytest

from jgraph import backends, ops
from tests.qdq import QdqBuilder, needs_x86
from tests.support import run_ort

pytestmark = needs_x86


def convolution(b, inputs, outputs, side, group=1, size=12, **attributes):
    weight = b.weight(outputs, inputs // group, side, side)
    op = ops.Conv(group=group, pads=(side // 2,) * 4, **attributes)
    return b.add(op, b.x(2, inputs, size, size), weight, b.floats(outputs))


CASES = {
    "stem": lambda b: convolution(b, 3, 32, 3, strides=(2, 2)),
    "wide stem": lambda b: convolution(b, 3, 64, 7, strides=(2, 2)),
    "depthwise": lambda b: convolution(b, 72, 72, 5, group=72),
    "pointwise": lambda b: convolution(b, 200, 80, 1),
    "narrow pointwise": lambda b: convolution(b, 32, 8, 1),
    "squeeze": lambda b: convolution(b, 672, 28, 1, size=1),
    "excite": lambda b: convolution(b, 8, 32, 1, size=1),
    "full": lambda b: convolution(b, 48, 32, 3),
    "full with a short block": lambda b: convolution(b, 36, 32, 3),
    "scaled": lambda b: b.add(ops.Mul(), convolution(b, 3, 16, 3), b.floats(16, 1, 1)),
    "pool": lambda b: b.add(ops.GlobalAveragePool(), convolution(b, 32, 32, 3, group=32)),
    "hard swish": lambda b: b.add(ops.HardSwish(), convolution(b, 3, 16, 3)),
    "silu": lambda b: b.add(ops.Silu(), convolution(b, 3, 16, 3)),
    "plain silu": lambda b: b.add(ops.Silu(), b.x(64, 64)),
    "sigmoid": lambda b: b.add(ops.Sigmoid(), b.given(b.floats(64, 64, spread=6))),
    "hard sigmoid": lambda b: b.add(ops.HardSigmoid(), b.x(64, 64)),
    "gelu": lambda b: b.add(ops.Gelu(), b.given(b.floats(64, 64, spread=3))),
    "biased gelu": lambda b: b.add(ops.Gelu(), b.add(ops.Add(), b.x(2, 32, 64), b.floats(64))),
    "arithmetic": lambda b: b.add(
        ops.Div(), b.add(ops.Add(), b.add(ops.Mul(), b.x(9, 9), b.x(9)), b.x(9)), np.float32(7)
    ),
    "softmax": lambda b: b.add(ops.Softmax(), b.given(b.floats(3, 40, 64, spread=4))),
    "long softmax": lambda b: b.add(ops.Softmax(), b.x(40, 197)),
    "norm": lambda b: b.add(ops.LayerNormalization(), b.x(2, 40, 768), b.floats(768), b.floats(768)),
    "attention": lambda b: b.add(ops.MatMul(), b.x(2, 3, 64, 64), b.x(2, 3, 64, 64)),
    "long attention": lambda b: b.add(ops.MatMul(), b.x(3, 40, 300), b.x(3, 300, 64)),
    "dense": lambda b: b.add(ops.Gemm(True), b.x(8, 600), b.weight(40, 600), b.floats(40)),
}


@pytest.fixture(scope="module")
def results():
    b = QdqBuilder()
    outputs = {name: case(b) for name, case in CASES.items()}
    graph = b.build([*outputs.values(), b.pair(b.conv(b.pair(b.x(1, 4, 4, 4))))])
    expected, actual = run_ort(graph, b.feed), backends.compile(graph, integer=True)(b.feed)
    return {name: (np.asarray(actual[tensor]), expected[tensor]) for name, tensor in outputs.items()}


@pytest.mark.parametrize("name", CASES)
def test_equals_the_runtime(results, name):
    np.testing.assert_array_equal(*results[name], strict=True)
