from collections import Counter

import numpy as np
import pytest

from jgraph import ops
from jgraph.ir import evaluate
from jgraph.passes.layout import to_layout
from jgraph.passes.rewrite import rewrite
from tests.backends.networks import normal, quantized_weight, round_trip, start
from tests.support import ort_op_types, run_ort

OTHER = {"channels_first": "channels_last", "channels_last": "channels_first"}


def ints(*values):
    return np.array(values, np.int64)


def doubled_sizes(b, x):
    return b.add(ops.Mul(), b.add(ops.Shape(), x), ints(1, 1, 2, 1))


def per_axis_round_trip(b, x, size, **attributes):
    parameters = np.abs(normal(*size)) / 8 + np.float32(0.01), np.zeros(size, np.int8)
    return b.add(ops.Dequantize(**attributes), b.add(ops.Quantize(**attributes), x, *parameters), *parameters)


# Ops on a tensor of shape [batch, 4, 6, 8], which all run in either order.
BETWEEN = {
    "broadcast": lambda b, x: b.add(ops.Add(), b.add(ops.Mul(), normal(6, 1), x), np.float32(2)),
    "dequantized vector": lambda b, x: b.add(ops.Mul(), x, quantized_weight(b, normal(6, 8), 1)),
    "per-channel codes": lambda b, x: per_axis_round_trip(b, x, (6,), axis=-2),
    "concat": lambda b, x: b.add(ops.Concat(-1), x, b.add(ops.Relu(), x)),
    "split": lambda b, x: b.add(ops.Sub(), *b.add_node(ops.Split(axis=2, num_outputs=2), x).outputs),
    "slice": lambda b, x: b.add(ops.Slice(), x, ints(0, 1), ints(9, 3)),
    "slice of axes": lambda b, x: b.add(ops.Slice(), x, ints(5), ints(0), ints(-1), ints(-2)),
    "pad": lambda b, x: b.add(ops.Pad(), x, ints(0, 1, 2, 0, 0, 0, 1, 3), np.float32(7)),
    "pad of axes": lambda b, x: b.add(ops.Pad("edge"), x, ints(1, 2), None, ints(-1)),
    "resize": lambda b, x: b.add(ops.Resize("linear"), x, None, np.float32([1, 1, 2, 0.5])),
    "resize to computed sizes": lambda b, x: b.add(ops.Resize(), x, None, None, doubled_sizes(b, x)),
    "softmax": lambda b, x: b.add(ops.Softmax(1), x),
    "reduction": lambda b, x: b.add(ops.Mul(), x, b.add(ops.ReduceMean((1, -2)), x)),
}
# These need transposes of their own.
APART = {
    "computed vector": lambda b, x: b.add(
        ops.Add(), x, b.add(ops.ReduceSum((0, 2), keepdims=False), b.add(ops.Transpose((0, 2, 1, 3)), x))
    ),
    "dropped axes": lambda b, x: b.add(ops.Unsqueeze((1,)), b.add(ops.ReduceMax((2,), keepdims=False), x)),
    "reshape": lambda b, x: b.add(ops.Reshape(), x, ints(0, 8, 6, 4)),
    "wider operand": lambda b, x: b.add(
        ops.ReduceSum((0,), keepdims=False), b.add(ops.Add(), x, normal(2, 1, 1, 1, 8))
    ),
}


def assert_same(graph, changed, x):
    for found, wanted in zip(evaluate(changed, {"x": x}).values(), evaluate(graph, {"x": x}).values(), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)
    assert (changed.inputs, changed.outputs) == (graph.inputs, graph.outputs)
    inferred = rewrite(changed).descriptors
    assert {name: found.shape for name, found in changed.descriptors.items()} == {
        n: d.shape for n, d in inferred.items()
    }


@pytest.mark.parametrize("layout", OTHER)
@pytest.mark.parametrize("case", BETWEEN | APART)
def test_transposes_sink_to_the_graphs_edges(layout, case):
    builder, x = start(4, 6, 8)
    pool = ops.MaxPool(layout=layout, kernel_shape=(1, 1))
    graph = builder.build([builder.add(pool, (BETWEEN | APART)[case](builder, builder.add(pool, x)))])
    changed = to_layout(graph, OTHER[layout])
    assert_same(graph, changed, normal(2, 4, 6, 8))
    assert {node.op.layout for node in changed.nodes if node.op.name == "MaxPool"} == {OTHER[layout]}
    assert case in APART or Counter(node.op.name for node in changed.nodes)["Transpose"] == 2


@pytest.mark.parametrize(
    ("op", "weight"), [(ops.Conv(group=2), (6, 2, 3)), (ops.ConvTranspose(group=2, strides=(2,)), (4, 3, 2))]
)
def test_weights_are_transposed_there_and_back(op, weight):
    builder, x = start(4, 7)
    graph = builder.build([builder.add(op, x, normal(*weight), normal(6))])
    last = to_layout(graph, "channels_last")
    assert_same(graph, last, normal(2, 4, 7))
    back = to_layout(last, "channels_first")
    assert_same(graph, back, normal(2, 4, 7))
    assert "Transpose" not in {node.op.name for node in back.nodes}
    assert to_layout(graph, "channels_first") is graph


def test_codes_in_blocks_behind_a_cast_are_transposed_with_their_scales():
    builder, x = start(5, 5, 4)
    codes = builder.add(ops.Cast("int8"), np.rint(normal(3, 3, 4, 6) * 2).astype("int4"))
    scale = np.abs(normal(3, 3, 2, 6))
    weight = builder.add(ops.Dequantize(axis=2, block_size=2), codes, scale, np.zeros(scale.shape, np.int8))
    graph = builder.build([builder.add(ops.Conv(layout="channels_last"), x, weight)])
    changed = to_layout(graph, "channels_first")
    assert_same(graph, changed, normal(2, 5, 5, 4))
    assert Counter(node.op.name for node in changed.nodes)["Transpose"] == 2


def test_onnx_runtime_fuses_a_quantized_graph_that_had_channels_last():
    builder, x = start(6, 6, 4)
    y = round_trip(builder, x, 1 / 32, np.uint8(128))
    for name in ("first", "second"):
        weight = quantized_weight(builder, normal(3, 3, 4, 4) / 6, 3, greatest=63)
        y = builder.add(ops.Conv(layout="channels_last"), y, weight, name=name)
        y = round_trip(builder, y, 1 / 32, np.uint8(128))
    graph, x = builder.build([y]), normal(2, 6, 6, 4)
    changed = to_layout(graph, "channels_first")
    assert (changed.weights["first"].axis, changed.weights["first"].codes.shape) == (0, (4, 4, 3, 3))
    assert ort_op_types(changed)["QLinearConv"] == 2
    np.testing.assert_allclose(run_ort(changed, x), evaluate(graph, {"x": x})[y], atol=1.01 / 32)
