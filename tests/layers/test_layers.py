"""Every layer against Flax or its definition, in both layouts, compiled and exported."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jgraph as jg
from jgraph import layers as L
from jgraph import ops
from tests.frontends.support import assert_close, assert_runs_like, normal
from tests.support import run_ort

X = normal(2, 6, 4, 8)
A, B, C, POSITIVE = normal(8, seed=1), normal(8, seed=2), normal(8, seed=3), np.exp(normal(8, seed=4))


def linen(module, **params):
    return functools.partial(jax.jit(module.apply), {"params": params})


def windows(x, size, axes):
    """The windows around each position, on new last axes, with zeros beyond the edges."""
    padded = np.pad(x, [(size // 2,) * 2 if axis in axes else (0, 0) for axis in range(x.ndim)])
    return np.lib.stride_tricks.sliding_window_view(padded, (size,) * len(axes), axes)


def response_norm(*axes):
    return lambda x: x / (2 + 0.5 * windows(x * x, 3, axes).reshape(*x.shape, -1).mean(-1)) ** 0.75


def blocks(x):
    return [x[:, down::2, across::2] for down in (0, 1) for across in (0, 1)]


def unblocks(parts):
    result = np.empty(np.multiply(parts[0].shape, (1, 2, 2, 1)), np.float32)
    for block, part in zip(blocks(result), parts):
        block[...] = part
    return result


def logistic(x):
    return 1 / (1 + np.exp(-x))


def yolo(x):
    return np.concatenate([logistic(x[..., :2]), x[..., 2:4], logistic(x[..., 4:])], -1)


def rounded(x, scale, zero_point, low, high):
    return (np.clip(np.rint(x / scale) + zero_point, low, high) - zero_point) * scale


def resized(height, width, method):
    return lambda x: jax.image.resize(x, (len(x), height, width, 8), method, antialias=False)


# Layers that know where the channels are, and what they compute with channels last.
BY_LAYOUT = {
    "max pool": (L.MaxPool(3, 2, "same"), lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME")),
    "max pool rounding up": (
        L.MaxPool((4, 2), ceil_mode=True),
        lambda x: nn.max_pool(x, (4, 2), (4, 2), ((0, 2), (0, 0))),
    ),
    "average pool": (L.AveragePool(3, 1, 1), lambda x: nn.avg_pool(x, (3, 3), padding="SAME", count_include_pad=False)),
    "average pool with zeros": (
        L.AveragePool(3, 1, 1, count_include_pad=True),
        lambda x: windows(x, 3, (1, 2)).mean((-1, -2)),
    ),
    "l2 pool": (L.L2Pool(2), lambda x: np.sqrt(np.mean(np.square(blocks(x)), 0))),
    "global average pool": (L.GlobalAveragePool(), lambda x: x.mean((1, 2))),
    "global max pool": (L.GlobalMaxPool(keepdims=True), lambda x: x.max((1, 2), keepdims=True)),
    "batch norm": (
        L.BatchNorm(0.1, scale=A, bias=B, mean=C, variance=POSITIVE),
        lambda x: (x - C) / np.sqrt(POSITIVE + 0.1) * A + B,
    ),
    "instance norm": (L.InstanceNorm(0.1, scale=A, bias=B), linen(nn.InstanceNorm(0.1), scale=A, bias=B)),
    "group norm": (L.GroupNorm(2, 0.1, scale=A, bias=B), linen(nn.GroupNorm(2, epsilon=0.1), scale=A, bias=B)),
    "l2 normalize": (L.L2Normalize(), lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True)),
    "response norm": (L.LocalResponseNorm(3, 0.5, bias=2), response_norm(3)),
    "response norm across the width": (L.LocalResponseNorm(3, 0.5, bias=2, across="width"), response_norm(2)),
    "response norm across space": (L.LocalResponseNorm(3, 0.5, bias=2, across="space"), response_norm(1, 2)),
    "normalize": (L.Normalize(A, POSITIVE), lambda x: (x - A) / POSITIVE),
    "scale": (L.Scale(scale=A, bias=0.5), lambda x: x * A + 0.5),
    "prelu": (L.PRelu(A), lambda x: np.where(x > 0, x, x * A)),
    "pad": (L.Pad(((1, 0), 2), value=3), lambda x: np.pad(x, ((0, 0), (1, 0), (2, 2), (0, 0)), constant_values=3)),
    "reflecting pad": (L.Pad(2, mode="reflect"), lambda x: np.pad(x, ((0, 0), (2, 2), (2, 2), (0, 0)), "reflect")),
    "nearest resize": (L.Resize((3, 7)), resized(3, 7, "nearest")),
    "linear resize": (L.Resize((9, 3), method="linear"), resized(9, 3, "linear")),
    "upsample": (L.Upsample(3), lambda x: x.repeat(3, 1).repeat(3, 2)),
    "bilinear upsample": (L.Upsample(2, "bilinear"), resized(12, 8, "linear")),
    "channel shuffle": (L.ChannelShuffle(2), lambda x: x[..., [0, 4, 1, 5, 2, 6, 3, 7]]),
    "space to depth": (L.SpaceToDepth(2), lambda x: np.concatenate(blocks(x), -1)),
    "reorg": (L.Reorg(2), lambda x: np.concatenate(blocks(x), -1)),
    "depth to space": (L.DepthToSpace(2), lambda x: unblocks(np.split(x, 4, -1))),
    "space to batch": (
        L.SpaceToBatch(2, (0, (2, 0))),
        lambda x: np.concatenate(blocks(np.pad(x, ((0, 0), (0, 0), (2, 0), (0, 0))))),
    ),
    "batch to space": ([L.SpaceToBatch(2), L.BatchToSpace(2, ((1, 0), (0, 2)))], lambda x: x[:, 1:, :2]),
    "yolo": (L.Yolo(classes=3), yolo),
    "fake quant": (L.FakeQuant(POSITIVE / 64, 3, "int8"), lambda x: rounded(x, POSITIVE / 64, 3, -128, 127)),
    "quantize": ([L.Quantize(1 / 64, 100), L.Dequantize()], lambda x: rounded(x, 1 / 64, 100, 0, 255)),
    "requantize": (
        [L.Quantize(2**-9, dtype="int16"), L.Quantize(1 / 64, -5, "int8"), L.Dequantize()],
        lambda x: rounded(np.rint(x * 512) / 512, 1 / 64, -5, -128, 127),
    ),
    "pad of codes": (
        [L.Quantize(1 / 64, 100), L.Pad(1), L.Dequantize(1 / 64, 100)],
        lambda x: np.pad(rounded(x, 1 / 64, 100, 0, 255), ((0, 0), (1, 1), (1, 1), (0, 0))),
    ),
}

PLAIN = {
    "identity": (L.Identity(), lambda x: x),
    "print": (L.Print(), lambda x: x),
    "relu": (L.Relu(), nn.relu),
    "relu6": ([L.Mul(5), L.Relu6()], lambda x: nn.relu6(5 * x)),
    "clip": (L.Clip(-0.5, 1), lambda x: x.clip(-0.5, 1)),
    "leaky relu": (L.LeakyRelu(0.1), lambda x: nn.leaky_relu(x, 0.1)),
    "elu": (L.Elu(0.5), lambda x: nn.elu(x, 0.5)),
    "gelu": (L.Gelu(), lambda x: nn.gelu(x, approximate=False)),
    "tanh gelu": (L.Gelu(approximate=True), nn.gelu),
    "sigmoid": (L.Sigmoid(), logistic),
    "hard sigmoid": (L.HardSigmoid(), nn.hard_sigmoid),
    "tanh": (L.Tanh(), np.tanh),
    "silu": (L.Silu(), nn.silu),
    "hard swish": (L.HardSwish(), nn.hard_swish),
    "softplus": (L.Softplus(), nn.softplus),
    "roots": ([L.Abs(), L.Sqrt(), L.Log()], lambda x: np.log(np.abs(x)) / 2),
    "powers": ([L.Exp(), L.Square()], lambda x: np.exp(2 * x)),
    "softmax": (L.Softmax(1, beta=2), lambda x: nn.softmax(2 * x, 1)),
    "log softmax": (L.LogSoftmax(), nn.log_softmax),
    "cast": (L.Cast("int32"), np.trunc),
    "arithmetic": ([L.Add(A), L.Sub(2), L.Mul(B), L.Div(POSITIVE)], lambda x: (x + A - 2) * B / POSITIVE),
    "extremes": ([L.Maximum(A), L.Minimum(1)], lambda x: np.minimum(np.maximum(x, A), 1)),
    "matrix product": (L.MatMul(normal(8, 3)), lambda x: x @ normal(8, 3)),
    "dense": (
        [L.Flatten(), L.Dense(8, weight=normal(192, 8), bias=A)],
        lambda x: x.reshape(2, -1) @ normal(192, 8) + A,
    ),
    "dense on pixels": (L.Dense(8, weight=normal(8, 8), bias=A), lambda x: x @ normal(8, 8) + A),
    "layer norm": (L.LayerNorm(0.1, scale=A, bias=B), linen(nn.LayerNorm(0.1), scale=A, bias=B)),
    "rms norm": (L.RMSNorm(0.1, scale=A), linen(nn.RMSNorm(0.1), scale=A)),
    "reshape": (L.Reshape((None, -1, 16)), lambda x: x.reshape(2, 12, 16)),
    "permute": (L.Permute((0, -1, 1, 2)), lambda x: x.transpose(0, 3, 1, 2)),
    "change of layout": ([L.ToLayout("NCHW"), L.MaxPool(2)], lambda x: np.max(blocks(x), 0).transpose(0, 3, 1, 2)),
    "slice": (L.Slice((0, 1), (None, -2)), lambda x: x[:, 1:-2]),
    "strided slice": (L.Slice((None, 1), (None, 7), (-2, 3), axes=(1, -1)), lambda x: x[:, ::-2, :, 1:7:3]),
    "pad of every axis": (L.Pad((0, 0, 1, (0, 2))), lambda x: np.pad(x, ((0, 0), (0, 0), (1, 1), (0, 2)))),
    "split": (L.Split((1, -1, 2), axis=1), lambda x: np.split(x, [1, 4], 1)),
    "sum": (L.ReduceSum((1, 2)), lambda x: x.sum((1, 2))),
    "mean": (L.ReduceMean(-1, keepdims=True), lambda x: x.mean(-1, keepdims=True)),
    "product": (L.ReduceProd(2), lambda x: x.prod(2)),
    "greatest and least": ([L.ReduceMax(1), L.ReduceMin(1)], lambda x: x.max(1).min(1)),
    "sum of squares": (L.ReduceSumSquare(1), lambda x: (x * x).sum(1)),
    "arg max": (L.ArgMax(), lambda x: x.argmax(-1)),
    "arg min": (L.ArgMin(1, keepdims=True), lambda x: x.argmin(1, keepdims=True)),
    "min max": (L.MinMax(), lambda x: np.stack([x.min((1, 2, 3)), x.max((1, 2, 3))], -1)),
    "any op": (L.Apply(ops.Gather(axis=1), np.array([5, 0])), lambda x: x[:, [5, 0]]),
}

# Each convolution's class and arguments, the shape of its weight with channels last, and Flax's module.
CONVOLUTIONS = {
    "same": (functools.partial(L.Conv, 8, 3, 2), (3, 3, 8, 8), nn.Conv(8, (3, 3), 2)),
    "grouped": (
        functools.partial(L.Conv, 8, (2, 3), padding=(0, (2, 1)), dilation=(2, 1), groups=2),
        (2, 3, 4, 8),
        nn.Conv(8, (2, 3), padding=(0, (2, 1)), kernel_dilation=(2, 1), feature_group_count=2),
    ),
    "depthwise": (
        functools.partial(L.DepthwiseConv, 3, padding="valid"),
        (3, 3, 1, 8),
        nn.Conv(8, (3, 3), padding="VALID", feature_group_count=8),
    ),
    "transposed": (
        functools.partial(L.ConvTranspose, 8, 3, 2),
        (3, 3, 8, 8),
        nn.ConvTranspose(8, (3, 3), (2, 2), transpose_kernel=True),
    ),
    "transposed with gaps": (
        functools.partial(L.ConvTranspose, 8, 2, 3),
        (2, 2, 8, 8),
        nn.ConvTranspose(8, (2, 2), (3, 3), transpose_kernel=True),
    ),
}
LAYOUTS = ["channels_last", "channels_first"]


def check(layers, function, layout="channels_last"):
    def arranged(x):
        return np.moveaxis(x, -1, 1) if layout == "channels_first" and np.ndim(x) == 4 else x

    stream = jg.Stream((None, *arranged(X).shape[1:]), layout=layout) << layers
    assert_runs_like(stream.build(), arranged(X), jax.tree.map(arranged, function(X)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", BY_LAYOUT)
def test_layer_in_either_layout(name, layout):
    check(*BY_LAYOUT[name], layout)


@pytest.mark.parametrize("name", PLAIN)
def test_layer(name):
    check(*PLAIN[name])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, layout):
    layer, shape, module = CONVOLUTIONS[name]
    weight = normal(*shape) if layout == "channels_last" else normal(*shape).transpose(3, 2, 0, 1)
    check(layer(weight=weight, bias=A), linen(module, kernel=normal(*shape), bias=A), layout)


def test_joins():
    stream = jg.Stream((None, 6, 4, 8))
    left, right = stream << L.Split(2)
    twice = jg.SubStream(stream) << L.Constant(2.0)
    stream << L.Concat(right, left, right) << L.Output("joined")
    stream << L.Stack(left, right, axis=-1) << L.Output("stacked")
    stream << L.Sub(1, jg.SubStream(stream) << L.Mul(left, right, twice)) << L.Output("combined")
    a, b = np.split(X, 2, -1)
    assert_runs_like(stream.build(), X, (np.concatenate([b, a, b], -1), np.stack([a, b], -1), 1 - 2 * a * b))


def test_suppression_keeps_each_samples_and_class_best_boxes():
    boxes, scores = jg.Stream((None, 3, 6)) << L.Split((4, 2))
    graph = (boxes << L.NonMaxSuppression(scores, iou_threshold=0.5, score_threshold=0.3, max_per_class=2)).build()
    a, near_a, b = [0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 9, 9]
    x = np.float32([[[*a, 0.5, 1], [*near_a, 0.75, 0], [*b, 0.25, 0.5]], [[*a, 0, 0], [*near_a, 0, 0], [*b, 0.5, 0]]])
    expected = [[0, 0, 0.75, *near_a], [0, 1, 1, *a], [0, 1, 0.5, *b], [1, 0, 0.5, *b]]
    assert jg.compile(graph)(x).tolist() == run_ort(graph, x).tolist() == expected


def test_prior_boxes():
    layer = L.PriorBox((60, 80), min_sizes=[10], max_sizes=[40], aspect_ratios=[4], clip=True)
    graph = (jg.Stream((None, 6, 4, 8)) << layer).build()
    boxes = [
        [(x - width / 2) / 80, (y - height / 2) / 60, (x + width / 2) / 80, (y + height / 2) / 60]
        for y in range(5, 60, 10)
        for x in range(10, 80, 20)
        for width, height in [(10, 10), (20, 20), (20, 5), (5, 20)]
    ]
    assert_runs_like(graph, X, np.array([[np.clip(boxes, 0, 1).ravel(), [0.1, 0.1, 0.2, 0.2] * len(boxes)]]))


def test_an_input_of_codes_carries_its_quantization():
    stream = jg.Stream() << L.Input((None, 4), "uint8", scale=0.5, zero_point=3) << L.Flatten() << L.Dequantize()
    assert_runs_like(stream.build(), np.uint8([[0, 3, 4, 255]]), np.float32([[-1.5, 0, 0.5, 126]]))


def test_fake_quant_passes_the_gradient_inside_its_range():
    run = jg.compile((jg.Stream((3,)) << L.FakeQuant(0.1)).build())
    assert_close(jax.grad(lambda x: run(x).sum())(jnp.array([-1.0, 0.33, 99.0])), np.array([0, 1, 0]))


def test_min_max_of_an_item_with_a_nan_is_nan():
    graph, x = (jg.Stream((None, 3)) << L.MinMax(axes=1)).build(), np.float32([[-3, -1, -2], [1, np.nan, 2]])
    for result in (jg.compile(graph)(x), run_ort(graph, x)):
        np.testing.assert_array_equal(result, [[-3, -1], [np.nan, np.nan]])


def test_every_layer_has_a_case():
    listed = jax.tree.leaves([case[0] for case in (*BY_LAYOUT.values(), *PLAIN.values())])
    tested = {type(layer) for layer in listed} | {case[0].func for case in CONVOLUTIONS.values()}
    tested |= {L.Concat, L.Constant, L.Input, L.Layer, L.NonMaxSuppression, L.Output, L.PriorBox, L.Stack}
    assert {getattr(L, name) for name in L.__all__} == tested
