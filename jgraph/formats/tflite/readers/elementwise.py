"""Readers of the operators that work position by position, and of changes of type."""

import functools

import numpy as np

from jgraph import ops
from jgraph.formats.tflite.readers.table import reads
from jgraph.formats.tflite.schema import FUSED_ACTIVATIONS, ONE_TO_ONE
from jgraph.formats.tflite.scope import Source, Value
from jgraph.ir import Op

_OPS: dict[str, Op] = {
    **{code: kind() for code, kind in ONE_TO_ONE.items()},
    **FUSED_ACTIVATIONS,
    "ELU": ops.Elu(),
    "RELU_0_TO_1": ops.Clip(0.0, 1.0),
    "STABLEHLO_ADD": ops.Add(),
    "STABLEHLO_MULTIPLY": ops.Mul(),
    "STABLEHLO_MAXIMUM": ops.Max(),
    "STABLEHLO_MINIMUM": ops.Min(),
}


@reads(*_OPS)
def _one_op(n: Source) -> None:
    op = _OPS[n.call.code]
    read = n.moved if isinstance(op, ops.Max | ops.Min | ops.Where) else n.real
    n.finish_with_activation(op, *map(read, range(len(n.call.inputs))))


@reads("QUANTIZE")
def _quantize(n: Source) -> None:
    if (wanted := n.result_quantization) is None:
        raise n.unsupported(f"gives {n.result.type} codes")
    n.give(Value(n.scope.convert(ops.Quantize, n.real(0), wanted, n.name), quantization=wanted))


@reads("DEQUANTIZE")
def _dequantize(n: Source) -> None:
    value = n.value(0)
    if value.data is not None and value.quantization:
        n.give(value)  # Its readers dequantize it, after they have put its axes in their order.
    elif value.data is not None:
        n.scope.model.spend_on_constant(n.name, value.data)
        n.give(Value(value.name, value.data.astype(np.float32)))
    elif value.quantization is None:
        n.finish(ops.Cast("float32"), n.real(0))
    elif n.call.outputs[0] in n.scope.read_positions:
        n.finish(ops.Identity(), n.real(0))  # This keeps what follows from becoming an integer operator.
    else:
        n.give(Value(n.scope.convert(ops.Dequantize, value.name, value.quantization, n.name)))


@reads("DENSIFY")
def _densify(n: Source) -> None:
    n.give(n.value(0))


@reads("CAST")
def _cast(n: Source) -> None:
    """It converts codes as the integers that they are."""
    n.scope.add(ops.Cast(n.result.dtype.name), [n.stored(0)], n.name, n.outputs)
    n.give(Value(n.name, quantization=n.result_quantization))


@reads("FAKE_QUANT")
def _fake_quant(n: Source) -> None:
    if n.options.numBits != 8 or n.options.narrowRange:
        raise n.unsupported("has other codes than those of uint8")
    scale = (np.float32(n.options.max) - np.float32(n.options.min)) / np.float32(255)
    zero_point = np.clip(np.floor(-n.options.min / scale + 0.5), 0, 255).astype(np.uint8)
    n.finish(ops.FakeQuant(), n.real(0), scale, zero_point)


@reads("LEAKY_RELU")
def _leaky_relu(n: Source) -> None:
    n.finish(ops.LeakyRelu(n.option("alpha", 0.0)), n.real(0))


@reads("GELU")
def _gelu(n: Source) -> None:
    n.finish(ops.Gelu("tanh" if n.option("approximate", False) else "none"), n.real(0))


@reads("RSQRT")
def _rsqrt(n: Source) -> None:
    n.finish(ops.Pow(), n.real(0), n.scalar(-0.5))


@reads("SQUARE")
def _square(n: Source) -> None:
    n.finish(ops.Mul(), n.real(0), n.real(0))


@reads("SQUARED_DIFFERENCE")
def _squared_difference(n: Source) -> None:
    difference = n.add(ops.Sub(), n.real(0), n.real(1))
    n.finish(ops.Mul(), difference, difference)


@reads("NOT_EQUAL")
def _not_equal(n: Source) -> None:
    n.finish(ops.Not(), n.add(ops.Equal(), n.real(0), n.real(1)))


@reads("ADD_N")
def _add_n(n: Source) -> None:
    *terms, last = map(n.real, range(len(n.call.inputs)))
    n.finish(ops.Add(), functools.reduce(lambda total, term: n.add(ops.Add(), total, term), terms), last)


@reads("FLOOR_DIV")
def _floor_div(n: Source) -> None:
    a, b = n.real(0), n.real(1)
    if n.tensor(0).is_float:
        n.finish(ops.Floor(), n.add(ops.Div(), a, b))
    else:
        n.finish(ops.Div(), n.add(ops.Sub(), a, n.add(ops.Mod(), a, b)), b)


@reads("FLOOR_MOD")
def _floor_mod(n: Source) -> None:
    a, b = n.real(0), n.real(1)
    if not n.tensor(0).is_float:
        n.finish(ops.Mod(), a, b)
        return
    # ONNX's remainder of floats has the dividend's sign, and this one has the divisor's.
    remainder = n.add(ops.Mod(fmod=True), a, b)
    differs = n.add(ops.Less(), n.add(ops.Mul(), remainder, n.add(ops.Sign(), b)), n.scalar(0))
    n.finish(ops.Where(), differs, n.add(ops.Add(), remainder, b), remainder)


@reads("ATAN2")
def _atan2(n: Source) -> None:
    y, x, zero = n.real(0), n.real(1), n.scalar(0)
    slope = n.add(ops.Where(), n.add(ops.Equal(), y, zero), zero, n.add(ops.Div(), y, x))
    half_turn = n.add(ops.Where(), n.add(ops.Less(), y, zero), n.scalar(-np.pi), n.scalar(np.pi))
    n.finish(ops.Add(), n.add(ops.Atan(), slope), n.add(ops.Where(), n.add(ops.Less(), x, zero), half_turn, zero))


@reads("SELECT")
def _select(n: Source) -> None:
    """A vector of conditions chooses along the first axis."""
    condition, rank = n.real(0), len(n.tensor(1).shape)
    if len(n.tensor(0).shape) == 1 < rank:
        condition = n.add(ops.Unsqueeze(tuple(range(1, rank))), condition)
    n.finish(ops.Where(), condition, n.moved(1), n.moved(2))


@reads("RFFT2D")
def _rfft2d(n: Source) -> None:
    """A complex tensor is read with a last axis for its real and imaginary parts."""
    height, width = n.constant(1)
    rows = n.add(ops.DFT(axis=-2, onesided=True), n.add(ops.Unsqueeze((-1,)), n.real(0)), np.array(width))
    n.finish(ops.DFT(axis=-3), rows, np.array(height))


@reads("COMPLEX_ABS")
def _complex_abs(n: Source) -> None:
    n.finish(ops.ReduceL2((-1,), keepdims=False), n.real(0))


@reads("REAL", "IMAG")
def _complex_part(n: Source) -> None:
    n.finish(ops.Gather(-1), n.real(0), np.array(0 if n.call.code == "REAL" else 1))
