"""Small networks that between them have every kind of layer that LiteRT's targets treat specially."""

import functools

import jax
import numpy as np
from flax import linen as nn

import jgraph as jg
from jgraph import ops
from jgraph.ir import Descriptor, GraphBuilder


class Builder(GraphBuilder):
    """Builds channels-first networks with seeded weights, as an exporter from PyTorch would."""

    def __init__(self, *shape):
        super().__init__("network")
        self.rng = np.random.default_rng(0)
        self.x = self.input("image", Descriptor((1, *shape), np.float32, ("batch", *[None] * len(shape))))

    def weights(self, *shape, fan_in=1):
        return self.rng.normal(0, fan_in**-0.5, shape).astype(np.float32)

    def conv(self, x, outputs, size=1, stride=1, group=1, bias=True):
        _, inputs, *spatial = self.descriptors[x].shape
        rank = len(spatial)
        op = ops.Conv(strides=(stride,) * rank, pads=(size // 2,) * 2 * rank, group=group)
        weight = self.weights(outputs, inputs // group, *[size] * rank, fan_in=inputs // group * size**rank / 2)
        return self.add(op, x, weight, self.weights(outputs, fan_in=10) if bias else None)

    def head(self, x):
        x = self.add(ops.Flatten(), x)
        inputs = self.descriptors[x].shape[1]
        return self.add(ops.Gemm(transB=True), x, self.weights(10, inputs, fan_in=inputs), self.weights(10), output="y")


def mobile():
    """Inverted residuals with hard swish, SiLU and squeeze-and-excitation."""
    b = Builder(3, 16, 16)
    stem = b.add(ops.HardSwish(), b.conv(b.x, 8, 3, stride=2))
    x = b.add(ops.Clip(0.0, 6.0), b.conv(stem, 16, bias=False))
    x = b.add(ops.Silu(), b.conv(x, 16, 3, group=16))
    gate = b.conv(b.add(ops.Relu(), b.conv(b.add(ops.ReduceMean((2, 3)), x), 8)), 16)
    x = b.add(ops.Mul(), x, b.add(ops.HardSigmoid(1 / 6), gate))
    x = b.add(ops.Relu(), b.add(ops.Add(), stem, b.conv(x, 8)))
    x = b.add(ops.MaxPool((3, 3), strides=(2, 2), pads=(1,) * 4), x)
    return b.build([b.head(b.add(ops.AveragePool((2, 2), strides=(2, 2)), x))])


def detector():
    """Joins of several scales, a channel shuffle, upsampling and a bounded output."""
    b = Builder(3, 8, 8)
    fine = b.add(ops.LeakyRelu(0.1), b.conv(b.x, 8, 3))
    coarse = b.add(ops.Tanh(), b.conv(fine, 8, 3, stride=2, group=2))
    nearest = b.add(ops.Resize("nearest", "asymmetric", "floor"), coarse, None, np.float32([1, 1, 2, 2]))
    linear = b.add(ops.Resize("linear"), coarse, None, np.float32([1, 1, 2, 2]))
    up = ops.ConvTranspose(strides=(2, 2), pads=(1,) * 4, output_padding=(1, 1))
    learned = b.add(ops.Relu(), b.add(up, coarse, b.weights(8, 8, 3, 3, fan_in=18), b.weights(8)))
    pooled = b.add(ops.AveragePool((3, 3), pads=(1,) * 4, count_include_pad=True), fine)
    x = b.add(ops.Concat(1), pooled, nearest, linear, learned)
    x = b.add(ops.Transpose((0, 2, 1, 3, 4)), b.add(ops.Reshape(), x, np.array([0, 4, 8, 8, 8])))
    x = b.add(ops.Sigmoid(), b.conv(b.add(ops.Reshape(), x, np.array([0, 32, 8, 8])), 6))
    return b.build([b.add(ops.Reshape(), b.add(ops.Transpose((0, 2, 3, 1)), x), np.array([0, -1, 6]), output="y")])


def signal():
    """One-dimensional convolutions around a batch norm that nothing can absorb, and a softmax."""
    b = Builder(4, 16)
    x = b.add(ops.Relu(), b.conv(b.x, 8, 5, stride=2))
    x = b.add(ops.BatchNormalization(), x, b.weights(8), b.weights(8), b.weights(8), 1 + abs(b.weights(8)))
    x = b.add(ops.Flatten(), b.conv(b.add(ops.Clip(-0.5, 2.0), x), 4, 3))
    return b.build([b.add(ops.Softmax(), b.add(ops.MatMul(), x, b.weights(32, 5, fan_in=32)), output="y")])


class _Transformer(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(32)(x)
        x = x + nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        x = x + nn.Dense(32)(nn.gelu(nn.Dense(64)(nn.LayerNorm()(x))))
        return nn.Dense(10)(x.mean(1))


class _Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.RNN(nn.GRUCell(8))(nn.RNN(nn.OptimizedLSTMCell(8))(x))
        return nn.Dense(10)(x[:, -1])


def _traced(module, *shape):
    example = np.zeros((1, *shape), np.float32)
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(module.init, jax.random.key(0), example)
    params = jax.tree.map(lambda each: rng.normal(0, each.shape[0] ** -0.5, each.shape).astype(np.float32), shapes)
    return jg.trace(module, example, params=params)


def transformer():
    return _traced(_Transformer(), 6, 32)


def recurrent():
    return _traced(_Recurrent(), 3, 4)


NETWORKS = {each.__name__: functools.cache(each) for each in (mobile, detector, signal, transformer, recurrent)}


def samples(graph, count, seed=0):
    shape = graph.descriptors[graph.inputs[0]].shape[1:]
    return np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)
