"""Seeded random graphs keep their outputs through every pass and both file formats."""

import numpy as np
import pytest

import jgraph as jg
from jgraph import ops
from jgraph.ir import Descriptor, GraphBuilder
from jgraph.passes.fold_affine import fold_affine
from jgraph.passes.fold_constants import fold_constants
from jgraph.passes.layout import to_layout
from jgraph.passes.recover import recover_layers
from jgraph.passes.single_precision import to_single_precision
from tests.ops.cases import ints
from tests.ops.running import as_list, assert_close, plain
from tests.support import run_ort

PASSES = [
    fold_constants,
    fold_affine,
    recover_layers,
    to_single_precision,
    lambda graph: to_layout(graph, "channels_last"),
    lambda graph: to_layout(graph, "channels_first"),
]


class RandomNetwork:
    """Each step reads earlier images and gives another, so tensors fan out and join again."""

    def __init__(self, seed):
        self.rng, self.builder = np.random.default_rng(seed), GraphBuilder()
        self.add = self.builder.add
        self.images = [self.builder.input("x", Descriptor((1, 4, 6, 6), np.float32, ("batch", None, None, None)))]

    def build(self):
        steps = [self.conv, self.conv, self.norm, self.affine, self.activation, self.pool, self.join, self.move]
        for _ in range(14):
            x = self.pick(self.images[-2:])
            self.images.append(self.pick(steps)(x, self.builder.descriptors[x].shape[1]))
        pooled = self.add(ops.Flatten(), self.add(ops.GlobalAveragePool(), self.images[-1]))
        weight = self.add(ops.Transpose((1, 0)), self.weight(3, self.builder.descriptors[pooled].shape[1]))
        logits = self.add(ops.Add(), self.add(ops.MatMul(), pooled, weight), self.weight(3))
        return self.builder.build([logits, *dict.fromkeys(self.pick(self.images[1:]) for _ in range(2))])

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def weight(self, *shape):
        return (self.rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def conv(self, x, channels):
        group, size, stride = self.pick([1, 2, channels]), self.pick([1, 3]), self.pick([1, 1, 2])
        op_type = self.pick([ops.Conv, ops.Conv, ops.ConvTranspose])
        op = op_type(group=group, strides=(stride, 1), pads=(size // 2,) * 4)
        return self.add(op, x, self.weight(channels, channels // group, size, size), self.bias(channels))

    def bias(self, channels):
        return self.pick([None, self.weight(channels)])

    def norm(self, x, channels):
        scale, bias, mean = (self.weight(channels) for _ in range(3))
        return self.add(ops.BatchNormalization(), x, scale, bias, mean, 0.5 + mean**2)

    def affine(self, x, channels):
        shape = self.pick([(), (channels, 1, 1), (1, 1, 1, self.builder.descriptors[x].shape[3])])
        operands = [x, np.asarray(self.rng.uniform(0.5, 1.5, shape), np.float32)]
        return self.add(self.pick([ops.Add(), ops.Sub(), ops.Mul()]), *operands[:: self.pick([1, -1])])

    def activation(self, x, channels):
        options = [ops.Relu(), ops.Clip(0, 6), ops.Silu(), ops.HardSwish(), ops.Gelu(), ops.Softmax(self.pick([1, 3]))]
        return self.add(self.pick(options), x)

    def pool(self, x, channels):
        return self.add(self.pick([ops.MaxPool, ops.AveragePool])((3, 2), pads=(1, 0, 1, 1)), x)

    def join(self, x, channels):
        described = self.builder.descriptors
        other = self.pick([name for name in self.images if described[name].shape == described[x].shape])
        gate = self.add(ops.Sigmoid(), self.add(ops.ReduceMean((2, 3)), other))
        op, operand = self.pick([(ops.Add(), other), (ops.Concat(1), other), (ops.Mul(), gate)])
        return self.add(op, x, operand)

    def move(self, x, channels):
        rows = self.add(ops.Flatten(), x)
        step = self.pick(
            [
                (ops.Transpose((0, 1, 3, 2)), x),
                (ops.Pad(self.pick(["constant", "edge"])), x, ints(0, 0, 1, 0, 0, 0, 0, 2)),
                (ops.Resize(self.pick(["nearest", "linear"])), x, None, np.float32([1, 1, 1, 2])),
                (ops.Slice(), x, ints(-1), ints(-999), ints(self.pick([1, 2])), ints(-1)),
                (ops.Reshape(), rows, self.add(ops.Shape(), x)),
            ]
        )
        return self.add(*step)


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs_keep_their_outputs(seed, tmp_path):
    graph = RandomNetwork(seed).build()
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3, 4, 6, 6)).astype(np.float32)
    expected = plain(graph)({"x": x})
    for step in (PASSES[index] for index in rng.permutation(len(PASSES))):
        graph = step(graph)
        assert_close(as_list(run_ort(graph, x, optimize=False)), expected, 1e-4)
    for name in ("model.safetensors", "model.onnx"):
        jg.save(graph, tmp_path / name)
        graph = jg.load(tmp_path / name)
    results = jg.compile(graph)(x)
    assert_close([np.asarray(results[name]) for name in graph.outputs], expected, 1e-4)
