"""Readers of convolutions, matrix products, pools and resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jgraph import ops
from jgraph.formats.tflite.readers.table import reads
from jgraph.formats.tflite.schema import enum_name
from jgraph.formats.tflite.scope import Source, Value
from jgraph.numerics import Quantization
from jgraph.ops.base import check_length


@reads("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D")
def _conv(n: Source) -> None:
    # The file's weights are [out, height, width, in], [1, height, width, out] or [depth, height, width, in, out].
    order = {"CONV_2D": (1, 2, 3, 0), "DEPTHWISE_CONV_2D": (1, 2, 0, 3), "CONV_3D": (0, 1, 2, 3, 4)}[n.call.code]
    axes = "DHW"[5 - len(order) :]
    op = ops.Conv(
        layout="channels_last",
        group=n.tensor(0).shape[-1] // n.tensor(1).shape[order[-2]],
        dilations=tuple(getattr(n.options, f"dilation{axis}Factor") for axis in axes),
        **_window(n, axes),
    )
    n.finish_with_activation(op, _data(n, 0), _weight(n, 1, order), _bias(n, 0, 1, 2))


@reads("TRANSPOSE_CONV")
def _transpose_conv(n: Source) -> None:
    x = _data(n, 2)
    # The output's shape is an input, and it may follow from the example's shape.
    example = n.builder.examples.get(n.stored(0))
    sizes = example.tolist() if isinstance(example, np.ndarray) else n.constant(0)
    is_same = enum_name("Padding", n.options.padding) == "SAME"
    transposed_conv(n, x, sizes[1:3], (n.options.strideH, n.options.strideW), is_same, _bias(n, 2, 1, 3))


def transposed_conv(
    n: Source, x: str, sizes: Sequence[int], strides: tuple[int, int], is_same: bool, bias: str | None
) -> None:
    """Finishes an operator as a ConvTranspose that gives this height and width. Its second input is the weights."""
    starts, ends = [], []
    for length, size, stride, kernel in zip(n.builder.descriptors[x].shape[1:], sizes, strides, n.tensor(1).shape[1:]):
        # The padding is that of the convolution which goes the other way.
        total = max((-(-size // stride) - 1) * stride + kernel - size, 0) if is_same else 0
        starts.append(total // 2)
        ends.append((length - 1) * stride + kernel - total // 2 - size)
    op = ops.ConvTranspose(
        layout="channels_last",
        strides=strides,
        pads=(*starts, *(max(end, 0) for end in ends)),
        output_padding=tuple(max(-end, 0) for end in ends) if min(ends) < 0 else (),
    )
    n.finish_with_activation(op, x, _weight(n, 1, (1, 2, 0, 3)), bias)


@reads("FULLY_CONNECTED")
def _fully_connected(n: Source) -> None:
    if n.option("weightsFormat", 0):
        raise n.unsupported("has shuffled weights")
    shape, (_, features) = n.tensor(0).shape, n.tensor(1).shape
    bias = _bias(n, 0, 1, 2)
    if n.option("keepNumDims", False) and len(shape) != 2:
        x, weight = _data(n, 0), _weight(n, 1, (1, 0))
        if bias is None:
            n.finish_with_activation(ops.MatMul(), x, weight)
        else:
            n.finish_with_activation(ops.Add(), n.add(ops.MatMul(), x, weight, main=True), bias)
        return
    rows = None
    if shape[1:] != (features,):
        rows = n.requantized(n.add(ops.Reshape(), n.real(0), np.array([-1, features])), _quantization(n, 0))
    n.finish_with_activation(ops.Gemm(transB=True), _data(n, 0, rows), n.real(1), bias)


@reads("BATCH_MATMUL")
def _batch_matmul(n: Source) -> None:
    def order(index: int, option: str) -> tuple[int, ...]:
        *leading, rows, columns = range(len(n.tensor(index).shape))
        return (*leading, columns, rows) if n.option(option, False) else (*leading, rows, columns)

    n.finish(ops.MatMul(), _data(n, 0, _weight(n, 0, order(0, "adjX"))), _weight(n, 1, order(1, "adjY")))


@reads("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def _pool(n: Source) -> None:
    window = {"kernel_shape": (n.options.filterHeight, n.options.filterWidth), **_window(n, "HW")}
    kind = ops.MaxPool if n.call.code == "MAX_POOL_2D" else ops.AveragePool
    op, x = kind(layout="channels_last", **window), n.moved(0)
    if n.call.code == "L2_POOL_2D":
        n.finish_with_activation(ops.Sqrt(), n.add(op, n.add(ops.Mul(), x, x), main=True))
    else:
        n.finish_with_activation(op, x)


@reads("RESIZE_BILINEAR")
def _resize_bilinear(n: Source) -> None:
    if n.option("alignCorners", False):
        op = ops.Resize("linear", "align_corners", axes=(1, 2))
    else:
        op = ops.Resize("linear", "half_pixel" if n.option("halfPixelCenters", False) else "asymmetric", axes=(1, 2))
    n.finish(op, n.moved(0), None, None, n.indices(1))


@reads("RESIZE_NEAREST_NEIGHBOR")
def _resize_nearest(n: Source) -> None:
    aligns, centres = n.option("alignCorners", False), n.option("halfPixelCenters", False)
    if aligns or centres:
        op = ops.Resize("nearest", "align_corners" if aligns else "half_pixel", "round_prefer_ceil", axes=(1, 2))
    else:
        op = ops.Resize("nearest", "asymmetric", "floor", axes=(1, 2))
    x, sizes = n.moved(0), n.known(1)
    if sizes is not None and not any(n.tensor(0).free[1:3]):
        # Resize divides by the scale and LiteRT multiplies by its inverse, so at a few sizes they take other pixels.
        lengths = n.tensor(0).shape[1:3]
        sources = [_nearest_sources(length, size, aligns, centres) for length, size in zip(lengths, sizes.tolist())]
        if not all(_takes(op, length, wanted) for length, wanted in zip(lengths, sources)):
            n.finish(ops.Gather(2), n.move(ops.Gather(1), x, sources[0]), sources[1])
            return
    n.finish(op, x, None, None, n.indices(1))


def _nearest_sources(length: int, size: int, aligns: bool, centres: bool) -> np.ndarray:
    """The position in the input that LiteRT copies to each position of the output."""
    check_length(max(length, size))
    scale = np.float32(length - 1) / (size - 1) if aligns and size > 1 else np.float32(length) / size
    positions = (np.arange(size, dtype=np.float32) + np.float32(0.5 if centres else 0)) * scale
    rounded = np.floor(positions.astype(np.float64) + (0.5 if aligns else 0))
    return rounded.clip(0, length - 1).astype(np.int64)


def _takes(op: ops.Resize, length: int, sources: np.ndarray) -> bool:
    """Whether a Resize copies exactly these positions of an axis."""
    taken = op(np.arange(length).reshape(1, -1, 1), None, None, np.array([len(sources), 1]))
    return np.array_equal(taken.ravel(), sources)


def _window(n: Source, axes: str) -> dict[str, Any]:
    return {
        "strides": tuple(getattr(n.options, f"stride{axis}") for axis in axes),
        "auto_pad": "SAME_UPPER" if enum_name("Padding", n.options.padding) == "SAME" else "NOTSET",
    }


def _quantization(n: Source, index: int) -> Quantization | None:
    """The quantization of an input that reaches the operator as codes."""
    return None if n.tensor(index).is_float else n.value(index).quantization


def _data(n: Source, index: int, x: str | None = None) -> str:
    """A layer's input, or `x` in its place. A float layer with quantized weights quantizes it as it runs."""
    x = x or n.real(index)
    if not n.tensor(index).is_float or _quantization(n, 1) is None:
        return x
    return n.add(ops.Dequantize(), *n.add_all(ops.DynamicQuantize(), x, count=3))


def _weight(n: Source, index: int, order: tuple[int, ...]) -> str:
    """An input's real values, with their axes in this order."""
    value = n.value(index)
    if order == tuple(sorted(order)):
        return n.real(index)
    if value.data is not None:
        n.scope.model.spend_on_constant(value.name, value.data)
        return n.scope.real(value.transposed(order))
    return n.requantized(n.add(ops.Transpose(order), n.real(index)), _quantization(n, index))


def _bias(n: Source, data: int, weight: int, index: int) -> str | None:
    """A layer's bias. The kernels add integer biases to their sums, whatever scale the file states for them."""
    if not n.has(index):
        return None
    x, w = _quantization(n, data), _quantization(n, weight)
    if n.tensor(index).is_float or x is None or w is None:
        return n.real(index)
    value, scale = n.value(index), x.scale * w.scale
    found = Quantization(scale, np.zeros(scale.shape, n.tensor(index).dtype), axis=0)
    return n.scope.real(Value(value.name, value.data, found))
