"""Graphs as ONNX exporters spell them. ONNX Runtime must give the same before and after."""

import numpy as np
import pytest

import jgraph as jg
from jgraph import ops
from jgraph.passes.recover import recover_layers
from tests.frontends.support import assert_close, normal, op_counts
from tests.support import ort_session, run_ort

SHAPE = (2, 4, 6, 6)


class Tensor:
    """Lets a test write a graph as a formula."""

    def __init__(self, builder, name):
        self.builder, self.name = builder, name

    def __call__(self, op, *rest, first=None):
        operands = (self, *rest) if first is None else (first, self)
        return Tensor(self.builder, self.builder.add(op, *map(_operand, operands)))

    def __add__(self, other):
        return self(ops.Add(), other)

    def __sub__(self, other):
        return self(ops.Sub(), other)

    def __mul__(self, other):
        return self(ops.Mul(), other)

    def __truediv__(self, other):
        return self(ops.Div(), other)

    def mean(self, *axes):
        return self(ops.ReduceMean(axes))

    def reshape(self, *shape):
        return self(ops.Reshape(), np.array(shape))


def _operand(value):
    return value.name if isinstance(value, Tensor) else np.float32(value) if isinstance(value, int | float) else value


def build(formula):
    builder = jg.GraphBuilder()
    x = Tensor(builder, builder.input("x", jg.Descriptor(SHAPE, "float32", ("batch", None, None, None))))
    return builder.build([formula(x).name])


def relu6(x):
    return x(ops.Clip(0, 6))


def standardized(x, *axes, mean=None):
    centred = x - (mean or x.mean(*axes))
    return centred / (centred(ops.Pow(), 2).mean(*axes) + 1e-5)(ops.Sqrt())


def torch_group_norm(x):
    groups = x.reshape(0, 2, -1)(ops.InstanceNormalization(), np.ones(2, np.float32), np.zeros(2, np.float32))
    return groups(ops.Reshape(), x(ops.Shape())) * normal(4, 1, 1) + normal(4, 1, 1, seed=1)


def softmax(x, axis, sum_axis):
    exponentials = (x - x(ops.ReduceMax((axis,))))(ops.Exp())
    return exponentials / exponentials(ops.ReduceSum((sum_axis,)))


def conv(x, **attributes):
    return x(ops.Conv(**attributes), normal(3, 4, 3, 3))


def padded(x, *pads, value=None, mode="constant"):
    return x(ops.Pad(mode=mode), np.array(pads), value)


RECOVERED = {
    "silu": (lambda x: x(ops.Sigmoid()) * x, "Silu"),
    "silu through an identity": (lambda x: x(ops.Identity()) * x(ops.Cast("float32"))(ops.Sigmoid()), "Silu"),
    "hard swish of pytorch": (lambda x: x * x(ops.HardSigmoid(1 / 6)), "HardSwish"),
    "hard swish of paddle": (lambda x: x * relu6(x + 3) / 6, "HardSwish"),
    "hard swish of tensorflow": (lambda x: relu6(x + 3) * 0.16667 * x, "HardSwish"),
    "hard swish scaled first": (lambda x: x / 6 * (x + 3)(ops.Relu())(ops.Min(), 6), "HardSwish"),
    "hard swish by a line": (lambda x: x * (x / 6 + 0.5)(ops.Clip(0, 1)), "HardSwish"),
    "hard sigmoid": (lambda x: relu6(x + 3) / 6, "HardSigmoid"),
    "hard sigmoid of keras": (lambda x: (x * 0.2 + 0.5)(ops.Min(), 1)(ops.Max(), 0), "HardSigmoid"),
    "erf gelu": (lambda x: x * ((x / 2**0.5)(ops.Erf()) + 1) * 0.5, "Gelu"),
    "tanh gelu": (lambda x: x * 0.5 * (((x + x(ops.Pow(), 3) * 0.044715) * 0.7978845608)(ops.Tanh()) + 1), "Gelu"),
    "relu": (lambda x: x(ops.Max(), first=0), "Relu"),
    "clip": (lambda x: x(ops.Max(), -1)(ops.Min(), 2), "Clip"),
    "layer norm": (lambda x: standardized(x, -1) * normal(6) + normal(6, seed=1), "LayerNormalization"),
    "layer norm of two axes": (
        lambda x: standardized(x, 2, 3) * normal(6, 6) + normal(6, 6, seed=1),
        "LayerNormalization",
    ),
    "rms norm": (
        lambda x: x * (x(ops.Pow(), 2).mean(-1) + 1e-6)(ops.Sqrt())(ops.Div(), first=1) * normal(6),
        "RMSNormalization",
    ),
    "instance norm": (lambda x: standardized(x, 2, 3) * normal(4, 1, 1), "InstanceNormalization"),
    "group norm": (torch_group_norm, "GroupNormalization"),
    "softmax": (lambda x: softmax(x, 1, 1), "Softmax"),
    "global pool": (lambda x: x.mean(-1, -2), "GlobalAveragePool"),
    "padding": (lambda x: conv(padded(x, 0, 0, 0, 2, 0, 0, 1, 0), pads=(1, 1, 1, 1)), "Conv"),
    "bias": (lambda x: conv(x) + normal(3, 1, 1), "Conv"),
}

# Each is a step away from a layer, whose op it must not become.
NEAR_MISSES = {
    "gate of something else": (lambda x: x * (x * 1.702)(ops.Sigmoid()), "Silu"),
    "scaled silu": (lambda x: x * 2 * x(ops.Sigmoid()), "Silu"),
    "other slope": (lambda x: x * x(ops.HardSigmoid(0.2)), "HardSwish"),
    "other offset": (lambda x: x * relu6(x + 2.9) / 6, "HardSwish"),
    "other cubic": (lambda x: x * 0.5 * (((x + x * x * x * 0.0448) * 0.7978845608)(ops.Tanh()) + 1), "Gelu"),
    "mirrored gelu": (lambda x: x * ((x / -(2**0.5))(ops.Erf()) + 1) * 0.5, "Gelu"),
    "bound that adds an axis": (lambda x: x(ops.Max(), np.zeros((1,) * 5, np.float32)), "Relu"),
    "clips that do not overlap": (lambda x: x(ops.Min(), -1)(ops.Max(), 0) + x(ops.Max(), 2)(ops.Min(), 1), ""),
    "mean of another axis": (lambda x: standardized(x, 3, mean=x.mean(2)), "LayerNormalization"),
    "mean put back on another axis": (
        lambda x: standardized(x, 3, mean=x.mean(3).reshape(0, 4, 1, 6)),
        "LayerNormalization",
    ),
    "scale after a bias": (lambda x: (standardized(x, -1) + normal(6)) * normal(6, seed=1), ""),
    "sum along another axis": (lambda x: softmax(x, 2, 3), ""),
    "mean of one spatial axis": (lambda x: x.mean(2), "GlobalAveragePool"),
    "padding with ones": (lambda x: conv(padded(x, 0, 0, 1, 1, 0, 0, 1, 1, value=1)), ""),
    "reflected padding": (lambda x: conv(padded(x, 0, 0, 1, 1, 0, 0, 1, 1, mode="reflect")), ""),
    "padding before same": (lambda x: conv(padded(x, 0, 0, 1, 1, 0, 0, 1, 1), auto_pad="SAME_UPPER"), ""),
    "constant along the width": (lambda x: conv(x, pads=(0, 1, 0, 0), strides=(1, 2)) + normal(3), ""),
    "convolution read twice": (lambda x: (y := conv(x)) * (y + normal(3, 1, 1)), ""),
}


def recovered(formula):
    graph = build(formula)
    result, x = recover_layers(graph), 3 * normal(3, *SHAPE[1:])
    assert result.outputs == graph.outputs
    assert_close(run_ort(result, x, optimize=False), run_ort(graph, x, optimize=False), 5e-5)
    return result


@pytest.mark.parametrize("name", RECOVERED)
def test_layer_is_recovered(name):
    formula, op = RECOVERED[name]
    assert op_counts(recovered(formula)) == {op: 1}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_keeps_its_meaning(name):
    formula, op = NEAR_MISSES[name]
    assert op not in op_counts(recovered(formula))


def test_a_gate_of_a_product_keeps_the_product():
    assert op_counts(recovered(lambda x: (y := x * 2) * relu6(y + 3) / 6)) == {"Mul": 1, "HardSwish": 1}


def test_a_layer_that_takes_a_bias_keeps_its_name():
    (node,) = [node for node in recovered(RECOVERED["bias"][0]).nodes if node.op.name == "Conv"]
    assert (node.name, node.output) == ("conv", "add")


@pytest.mark.data
@pytest.mark.parametrize(("name", "op"), [("magika_v3_3", "Gelu"), ("gtcrn", "LayerNormalization")])
def test_real_file(name, op, data_dir):
    path = data_dir / "onnx" / f"{name}.onnx"
    graph, random = recover_layers(jg.load(path)), np.random.default_rng(0)
    descriptors = [(name, graph.descriptors[name]) for name in graph.inputs]
    inputs = {
        name: random.uniform(0, 1 if given.dtype.kind == "f" else 256, given.shape).astype(given.dtype)
        for name, given in descriptors
    }
    assert op in op_counts(graph)
    assert_close(run_ort(graph, inputs), ort_session(path).run(None, inputs), 1e-4)
