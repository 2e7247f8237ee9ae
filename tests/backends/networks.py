"""Small graphs and helpers for the backends' tests."""

import contextlib

import jax
import numpy as np

from jgraph import ops
from jgraph.ir import Descriptor, GraphBuilder


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def start(*shape, dtype="float32", name="x"):
    """A builder and its input, whose batch is dynamic."""
    builder = GraphBuilder()
    return builder, builder.input(name, Descriptor((1, *shape), dtype, ("batch", *(None,) * len(shape))))


def one_node(op, shape, *constants):
    builder, x = start(*shape)
    return builder.build([builder.add(op, x, *constants, name="layer")])


def round_trip(builder, tensor, scale, zero_point, output=None):
    parameters = np.float32(scale), zero_point
    return builder.add(ops.Dequantize(), builder.add(ops.Quantize(), tensor, *parameters), *parameters, output=output)


def quantized_weight(builder, weight, axis, dtype="int8", greatest=127):
    others = tuple(other for other in range(weight.ndim) if other != axis)
    scale = np.abs(weight).max(others, keepdims=True) / greatest
    codes = np.rint(weight / scale).astype(dtype)
    return builder.add(ops.Dequantize(axis=axis), codes, scale.reshape(-1), np.zeros(scale.size, dtype))


def small_cnn(seed=0, width=8, pool=ops.MaxPool):
    """Convolutions of each kind, a residual sum, a pool and a classifier."""
    builder, x = start(3, 12, 12)

    def conv(x, name, *shape, **attributes):
        weight = normal(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)
        return builder.add(ops.Conv(**attributes), x, weight, normal(shape[0], seed=seed) / 4, name=name)

    stem = builder.add(ops.Relu(), conv(x, "stem", width, 3, 3, 3, pads=(1,) * 4), name="relu")
    y = conv(conv(stem, "depthwise", width, 1, 3, 3, pads=(1,) * 4, group=width), "pointwise", width, width, 1, 1)
    y = builder.add(pool(kernel_shape=(2, 2), strides=(2, 2)), builder.add(ops.Add(), y, stem, name="sum"))
    y = builder.add(ops.Flatten(), builder.add(ops.GlobalAveragePool(), y))
    return builder.build([builder.add(ops.Gemm(transB=True), y, normal(5, width, seed=seed), name="logits")])


def kernel_names(program):
    return [node.op.name for node in program.key.graph.nodes]


@contextlib.contextmanager
def compilations():
    """A list that gets an entry whenever XLA compiles, on any thread."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
