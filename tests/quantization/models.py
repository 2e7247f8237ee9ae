"""Small graphs and data that the quantizer's tests share."""

import numpy as np

import jgraph as jg
from jgraph import ops
from jgraph.layers import Add, BatchNorm, Conv, Dense, GlobalAveragePool, MaxPool, Relu


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def start(*dims, name="x", dtype="float32"):
    """A builder with one input, in which a size of None may vary."""
    builder = jg.GraphBuilder()
    add_input(builder, name, *dims, dtype=dtype)
    return builder


def add_input(builder, name, *dims, dtype="float32"):
    dynamic = tuple(f"size{axis}" if size is None else None for axis, size in enumerate(dims))
    return builder.input(name, jg.Descriptor(tuple(size or 2 for size in dims), dtype, dynamic))


def chain(dims, *steps):
    """A graph from "x" to "y". Each step is an op and its further inputs; node i and its output are named "n{i}"."""
    builder, tensor = start(*dims), "x"
    for index, (op, *inputs) in enumerate(steps):
        tensor = builder.add(op, tensor, *inputs, name=f"n{index}", output="y" if index == len(steps) - 1 else None)
    return builder.build([tensor])


def residual_network():
    stream = jg.Stream((None, 8, 8, 3), seed=0) << Conv(16, 3, name="stem") << BatchNorm() << Relu(name="stem/relu")
    skip = jg.SubStream(stream)
    stream << Conv(16, 3, name="block/a") << Relu() << Conv(16, 3, name="block/b") << Add(skip, name="add") << Relu()
    stream << MaxPool(2, name="pool") << Conv(32, 1, name="top") << Relu() << GlobalAveragePool()
    return (stream << Dense(10, name="fc")).build()


def images(count, seed=0):
    """Samples for `residual_network`, whose channels and pixels are correlated, as those of photos are."""
    return normal(count, 8, 8, 3, seed=seed) * 0.5 + normal(count, 1, 1, 3, seed=seed + 1)


def uneven_network(activation):
    """Conv, activation, depthwise Conv, Conv, with channel ranges between the first two that differ a hundredfold."""
    gains = np.geomspace(0.04, 4, 16).astype(np.float32)
    return chain(
        (None, 3, 6, 6),
        (ops.Conv(), normal(16, 3, 1, 1) * gains[:, None, None, None], gains / 2),
        (activation,),
        (ops.Conv(group=16), normal(16, 1, 3, 3, seed=1) / gains[:, None, None, None]),
        (ops.Conv(), normal(8, 16, 1, 1, seed=2)),
    )


def run(graph, x, **options):
    result = jg.compile(graph, **options)(x)
    return {name: np.asarray(y) for name, y in result.items()} if isinstance(result, dict) else np.asarray(result)


def parameters(graph, tensor):
    """The scale and zero point of a quantized tensor."""
    found = graph.descriptors[f"{tensor}/codes"].quantization
    return found.scale, int(found.zero_point)


def quantized_tensors(graph):
    return {record.name for record in graph.report.tensors}


def largest_pair(codes, axis):
    """The most that two neighbouring weights can add to a 16-bit sum, in units of an activation."""
    pairs = np.moveaxis(codes, axis, 0).astype(int).reshape(codes.shape[axis] // 2, 2, -1)
    return max(pairs.clip(min=0).sum(1).max(), -pairs.clip(max=0).sum(1).min())
