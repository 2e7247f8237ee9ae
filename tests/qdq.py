"""Builds small quantized graphs by hand, in the form that the quantizer gives them."""

import platform

import ml_dtypes
import numpy as np
import pytest

from jgraph import ops
from jgraph.ir import Descriptor, GraphBuilder
from jgraph.numerics import Format

needs_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="integer mode follows x86")


class QdqBuilder(GraphBuilder):
    """A builder with seeded random weights, and random values for its inputs in `feed`."""

    def __init__(self, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.feed = {}

    def floats(self, *shape, spread=1.0):
        return (self.rng.normal(size=shape) * spread).astype(np.float32)

    def codes(self, shape, dtype, bits=0):
        format = Format(dtype, bits=bits)
        if format.is_float:
            return (self.floats(*shape) * 16).astype(getattr(ml_dtypes, dtype))
        low, high = format.bounds
        return self.rng.integers(low, high + 1, shape).astype(format.storage)

    def given(self, value):
        """An input that is fed this value."""
        name = self.fresh("x")
        self.feed[name] = value
        return self.input(name, Descriptor(value.shape, value.dtype))

    def x(self, *shape):
        return self.given(self.floats(*shape))

    def quantize(self, x, scale=0.03, zero_point=120, dtype="uint8"):
        return self.add(ops.Quantize(), x, np.float32(scale), np.array(zero_point).astype(dtype))

    def dequantize(self, codes, scale=0.03, zero_point=120):
        zero_point = np.array(zero_point).astype(self.descriptors[codes].dtype)
        return self.add(ops.Dequantize(), codes, np.float32(scale), zero_point)

    def pair(self, x, scale=0.03, zero_point=120, dtype="uint8"):
        """Quantize, then Dequantize."""
        codes = self.quantize(x, scale, zero_point, dtype)
        return self.add(ops.Dequantize(), codes, *self.producer(codes).inputs[1:])

    def dynamic(self, x):
        return self.add(ops.Dequantize(), *self.add_node(ops.DynamicQuantize(), x).outputs)

    def weight(self, *shape, axis=0, dtype="int8", block_size=0, bits=None, scale=0.004, zero_point=0):
        """A dequantized constant, with one scale if `axis` is None. int8 uses 7 bits, which no CPU saturates on."""
        sizes = [-(-size // block_size) if block_size and index == axis else size for index, size in enumerate(shape)]
        sizes = () if axis is None else sizes if block_size else [shape[axis]]
        scales = np.asarray(scale * self.rng.uniform(0.5, 1.5, sizes), np.float32)
        codes = self.codes(shape, dtype, (7 if dtype == "int8" else 0) if bits is None else bits)
        zero_points = np.broadcast_to(zero_point, sizes).astype(dtype)
        return self.add(ops.Dequantize(axis or 0, block_size), codes, scales, zero_points)

    def bias(self, x, weight, size, limit=2000):
        """An int32 bias at the product of two dequantized tensors' scales."""
        x_scale, weight_scale = (self.constants[self.producer(name).inputs[1]] for name in (x, weight))
        scale, codes = np.asarray(x_scale * weight_scale), self.rng.integers(-limit, limit, size).astype(np.int32)
        return self.add(ops.Dequantize(0), codes, scale, np.zeros(scale.shape, np.int32))

    def conv(self, x, outputs=8, kernel=(3, 3), group=1, weights=None, **attributes):
        inputs = self.descriptors[x].shape[1] // group
        weight = self.weight(outputs, inputs, *kernel, **weights or {})
        return self.add(ops.Conv(group=group, **attributes), x, weight, self.bias(x, weight, outputs))
