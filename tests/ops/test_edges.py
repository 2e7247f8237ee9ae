"""Ops at the edges where ONNX leaves room, against ONNX Runtime."""

import numpy as np
import pytest

import jgraph as jg
from jgraph import ops
from jgraph.ir import Descriptor, GraphBuilder
from jgraph.ir.subgraphs import SubgraphBuilder, close
from tests.ops.cases import case, ints, real
from tests.ops.running import as_list, assert_close, plain
from tests.support import run_ort


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric", "half_pixel_symmetric"])
def test_nearest_resize_breaks_ties_alike(coordinates, rounding):
    op = ops.Resize("nearest", coordinates, rounding)
    # In float32, these sizes put a position within an ulp or two of a tie.
    for size, length in ((14, 19), (14, 39), (7, 38), (7, 4), (3, 11), (19, 15)):
        x, sizes = np.arange(size, dtype=np.float32).reshape(1, 1, 1, size), ints(1, 1, 1, length)
        np.testing.assert_array_equal(op(x, None, None, sizes), run_ort(case(op, x, None, None, sizes).graph(), x))


@pytest.mark.parametrize("op", [ops.RNN(3), ops.GRU(3), ops.LSTM(3)], ids=lambda op: op.name)
def test_an_empty_sequence_ends_in_zeros(op):
    weights = real(1, 3 * op.gates, 2), real(1, 3 * op.gates, 3)
    empty = case(op, real(4, 2, 2), *weights, None, np.int32([0, 2]), real(1, 2, 3))
    assert_close(plain(empty.graph())(empty.feeds), as_list(run_ort(empty.graph(), empty.feeds)))


def test_an_integer_clip_may_be_unbounded():
    x = ints(-3, 2**62)
    assert jg.compile(case(ops.Clip(0, float(2**63 - 1)), x).graph())(x).tolist() == [0, 2**62]


def test_nested_ifs_trace_the_innermost_op_once():
    calls = []

    class Counted(jg.Op):
        ranges = ops.Neg.ranges

        def __call__(self, x):
            calls.append(x)
            return -x

    def nest(builder, flag, x, depth):
        if not depth:
            return builder.add(Counted(), x)
        taken, other = SubgraphBuilder(builder), SubgraphBuilder(builder)
        inner = nest(taken, taken.capture(flag), taken.capture(x), depth - 1)
        branches, captured = close([(taken, [inner]), (other, [other.add(ops.Abs(), other.capture(x))])])
        return builder.add(ops.If(*branches), flag, *captured)

    builder = GraphBuilder()
    flag, x = builder.input("flag", Descriptor((), bool)), builder.input("x", Descriptor((2,), np.float32))
    run = jg.compile(builder.build([nest(builder, flag, x, 6)]))
    calls.clear()
    assert run({"flag": True, "x": [1, 2]}).tolist() == [-1, -2]
    assert len(calls) == 1
