"""Scales and offsets without data, against the values in Arm NN's own quantizer tests."""

import numpy as np
import pytest

import jgraph as jg
from jgraph import ops
from tests.quantization.models import add_input, chain, normal, parameters, run, start

IMAGE = (1, 4, 4, 4)
WEIGHTS = np.array([-1, 1.5, 2], np.float32)
SCHEMES = [("uint8", False), ("int8", False), ("int8", True), ("int16", True)]
schemes = pytest.mark.parametrize("scheme", range(4), ids=["u8", "s8", "symmetric-s8", "symmetric-s16"])


def row(span, offset, largest):
    return [(span / 255, offset), (span / 255, offset - 128), (largest / 127, 0), (largest / 32767, 0)]


WIDE, LEAKY = row(30, 128, 15), row(20, 64, 15)


def quantize(graph, scheme, inputs=None, **settings):
    activations, symmetric = SCHEMES[scheme]
    recipe = jg.Recipe(activations=activations, symmetric_activations=symmetric, **settings)
    return jg.quantize(graph, ranges=jg.static_ranges(graph, inputs), recipe=recipe)


def check(graph, tensor, expected):
    assert parameters(graph, tensor) == (np.float32(expected[0]), expected[1])


def integers(*values):
    return np.array(values, np.int64)


@schemes
@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ((ops.Add(), "x"), row(40, 128, 20)),
        ((ops.Relu(),), row(15, 0, 15)),
        ((ops.Clip(0.0, 3.5),), row(3.5, 0, 3.5)),
        ((ops.Tanh(),), row(2, 128, 1)),
        ((ops.LeakyRelu(),), LEAKY),
        ((ops.Softmax(),), row(1, 0, 1)),
        ((ops.BatchNormalization(), *np.ones((4, 4), np.float32)), WIDE),
    ],
    ids=lambda value: value[0].name if isinstance(value, tuple) else "",
)
def test_layer_and_its_input(scheme, step, expected):
    graph = quantize(chain(IMAGE, step), scheme)
    check(graph, "x", WIDE[scheme])
    check(graph, "y", expected[scheme])


@schemes
@pytest.mark.parametrize(
    ("dims", "op", "shape"),
    [
        ((1, 1), ops.Gemm(), (1, 3)),
        ((1, 1, 2, 2), ops.Conv(), (3, 1, 1, 1)),
        ((1, 3, 2, 2), ops.Conv(group=3), (3, 1, 1, 1)),
        ((1, 1, 2, 2), ops.ConvTranspose(), (1, 3, 1, 1)),
    ],
    ids=["dense", "convolution", "depthwise", "transposed"],
)
def test_weights_and_bias(scheme, dims, op, shape):
    graph = chain(dims, (op, WEIGHTS.reshape(shape), WEIGHTS))
    graph = quantize(graph, scheme, weights="uint8", symmetric_weights=False, granularity="tensor")
    check(graph, "y", WIDE[scheme])
    weight = graph.weights["n0"]
    assert (weight.scale, weight.zero_point, weight.codes.ravel().tolist()) == (np.float32(3 / 255), 85, [0, 213, 255])
    scale, zero_point = parameters(graph, "n0/bias")
    assert (scale, zero_point) == (pytest.approx(3 / 255 * WIDE[scheme][0], rel=2e-7), 0)
    codes = graph.constants["n0/bias/codes"]
    assert codes.dtype == np.int32
    assert np.abs(codes * np.float64(scale) - WEIGHTS).max() <= scale / 2


@schemes
def test_constant(scheme):
    builder = start(9)
    graph = builder.build([builder.add(ops.Add(), "x", builder.constant(np.arange(-2, 7), "c", np.float32))])
    check(quantize(graph, scheme), "c", row(8, 64, 6)[scheme])


@schemes
def test_concat_takes_the_union(scheme):
    inputs = {"a": (-13.4, 42.1), "b": (-8.8, 45.3), "c": (-15.5, 37.5)}
    builder = jg.GraphBuilder()
    joined = builder.add(ops.Concat(0), *(add_input(builder, name, 3) for name in inputs))
    graph = quantize(builder.build([joined]), scheme, inputs)
    check(graph, joined, row(60.8, 65, 45.3)[scheme])
    check(graph, "b", row(54.1, 41, 45.3)[scheme])


@schemes
@pytest.mark.parametrize(
    "step",
    [
        (ops.Reshape(), integers(1, -1)),
        (ops.Flatten(),),
        (ops.Transpose((0, 2, 3, 1)),),
        (ops.MaxPool((2, 2)),),
        (ops.AveragePool((2, 2)),),
        (ops.Resize(), None, np.array([1, 1, 2, 2], np.float32)),
        (ops.Resize(mode="linear"), None, np.array([1, 1, 2, 2], np.float32)),
        (ops.Slice(), integers(0), integers(4), integers(2), integers(2)),
        (ops.SpaceToDepth(2),),
        (ops.Pad(), integers(0, 0, 1, 1, 0, 0, 1, 1)),
    ],
    ids=lambda step: step[0].name,
)
def test_forwarding(scheme, step):
    check(quantize(chain(IMAGE, (ops.LeakyRelu(),), step), scheme), "y", LEAKY[scheme])


@schemes
@pytest.mark.parametrize("layer", [jg.layers.SpaceToBatch, jg.layers.BatchToSpace])
def test_forwarding_through_batch_rearrangements(scheme, layer):
    graph = (jg.Stream((4, 4, 4, 1)) << jg.layers.LeakyRelu() << layer(2, name="y")).build()
    check(quantize(graph, scheme), "y", LEAKY[scheme])


@schemes
def test_every_part_of_a_split_is_forwarded(scheme):
    builder = start(*IMAGE)
    parts = builder.add_node(ops.Split(1, 2), builder.add(ops.LeakyRelu(), "x")).outputs
    graph = quantize(builder.build(parts), scheme)
    for part in parts:
        check(graph, part, LEAKY[scheme])


def test_refining_twice():
    graph = chain((None, 2), (ops.Relu(),))
    first = jg.calibrate(graph, np.array([[-56, 98]], np.float32))
    ranges = jg.calibrate(graph, np.array([[-77, 65]], np.float32), refine=first)
    assert (first["x"], ranges["x"]) == ((-56, 98), (-77, 98))
    check(jg.quantize(graph, ranges=ranges), "x", (175 / 255, 112))


@pytest.mark.parametrize(
    ("step", "given", "expected"),
    [
        ((ops.Identity(),), None, (-15, 15)),
        ((ops.Clip(-10.0, 3.5),), None, (-10, 3.5)),
        ((ops.LeakyRelu(0.5),), None, (-7.5, 15)),
        ((ops.Sigmoid(),), None, (0, 1)),
        ((ops.LogSoftmax(),), None, (-15, 0)),
        ((ops.Mul(), "x"), None, (-225, 225)),
        ((ops.Exp(),), (0, 5), (1, np.exp(5))),
        ((ops.Relu(),), (0, 255), (0, 255)),
        ((ops.Add(), "x"), (0, 255), (0, 510)),
        ((ops.Pad(), integers(0, 0, 1, 1, 0, 0, 1, 1), np.float32(40)), (0, 1), (0, 40)),
    ],
)
def test_sound_rules_replace_the_unsound(step, given, expected):
    assert jg.static_ranges(chain(IMAGE, step), given and {"x": given})["y"] == pytest.approx(expected)


def test_a_layer_on_raw_pixels_is_not_clipped_at_15():
    graph = chain((None, 4), (ops.Gemm(), np.full((4, 2), 0.15, np.float32)))
    x = np.abs(normal(8, 4) * 100).clip(0, 255)
    quantized = jg.quantize(graph, ranges=jg.static_ranges(graph, {"x": (0, 255)}))
    np.testing.assert_allclose(run(quantized, x), run(graph, x), atol=1.5)


def test_a_mistyped_input_is_refused():
    with pytest.raises(jg.Error, match=r"no input 'z'.*'x'"):
        jg.static_ranges(chain(IMAGE, (ops.Relu(),)), {"z": (0, 1)})
