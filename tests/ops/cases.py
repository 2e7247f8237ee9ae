"""At least one case for every op. One list feeds all the contract tests."""

from dataclasses import dataclass

import numpy as np

from jgraph import ops
from jgraph.ir import Descriptor, GraphBuilder, Op

LAST = {"layout": "channels_last"}
_rng = np.random.default_rng(0)


def reseed():
    """Makes the arrays that follow the same whichever tests ran before."""
    _rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def real(*shape, low=-3.0, high=3.0):
    return _rng.uniform(low, high, shape).astype(np.float32)


def positive(*shape):
    return real(*shape, low=1.1)


def whole(*shape, low=0, high=3, dtype=np.int64):
    return _rng.integers(low, high, shape).astype(dtype)


def codes(*shape):
    return whole(*shape, high=256, dtype=np.uint8)


def truth(*shape):
    return real(*shape) > 0


def ints(*values):
    return np.array(values, np.int64)


@dataclass
class Case:
    """An op and its inputs. The static ones, and those from `constants_from` on, are constants."""

    op: Op
    inputs: tuple
    constants_from: int

    @property
    def feeds(self):
        free = (i for i in range(self.constants_from) if i not in self.op.static_inputs)
        return {f"x{i}": self.inputs[i] for i in free if self.inputs[i] is not None}

    def graph(self):
        builder = GraphBuilder()
        names = {name: builder.input(name, Descriptor(x.shape, x.dtype)) for name, x in self.feeds.items()}
        operands = [names.get(f"x{index}", value) for index, value in enumerate(self.inputs)]
        return builder.build(builder.add_node(self.op, *operands, name="layer").outputs)


def case(op, *inputs, constants_from=None):
    return Case(op, inputs, len(inputs) if constants_from is None else constants_from)


def body(make, **inputs):
    builder = GraphBuilder("body")
    names = [builder.input(name, Descriptor(value.shape, value.dtype)) for name, value in inputs.items()]
    return builder.build(make(builder, *names))


def each(names, *inputs):
    return [case(getattr(ops, name)(), *inputs) for name in names.split()]


def recurrent(op, gates, states, *extra):
    directions = 1 + (op.direction == "bidirectional")
    weights = [real(directions, gates * 3, size, low=-0.5, high=0.5) for size in (4, 3)]
    start = [real(directions, 2, 3) for _ in range(states)]
    return case(op, real(5, 2, 4), *weights, real(directions, gates * 6), np.int32([5, 3]), *start, *extra)


def resize(scales, **attributes):
    return case(ops.Resize(**attributes), real(2, 2, 5, 6), None, np.float32([1, 1, *scales]))


X, IMAGE, W = real(2, 3, 4), real(2, 4, 5, 6), real(4, 4)
HALF, ZERO = np.float32(0.05), np.uint8(120)
DENSE = body(lambda b, x, w: [b.add(ops.MatMul(), x, w)], x=X, w=W)
NEGATE = body(lambda b, x, w: [b.add(ops.Neg(), x)], x=X, w=W)
STEP = body(lambda b, h, x, w: [y := b.add(ops.Add(), b.add(ops.MatMul(), h, w), x), y], h=X[0], x=X[0], w=W)
LAYER = body(lambda b, h, w: [b.add(ops.MatMul(), h, w)], h=X[0], w=W)
REPEAT = body(lambda b, i, go, h, w: [go, b.add(ops.MatMul(), h, w)], i=ints(0)[0], go=np.True_, h=X, w=W)

CASES = [
    *each("Abs Neg Exp Floor Ceil Round Sign Erf Identity Sin Cos Tan Atan Sinh Cosh Asinh IsNaN IsInf", X),
    *each("Relu LeakyRelu Elu Selu Celu Mish Sigmoid HardSigmoid HardSwish Silu Gelu Tanh Softplus Softsign", X),
    *each("Softmax LogSoftmax Hardmax LpNormalization Shape Size Flatten ArgMax ArgMin CumSum CumProd Print", X),
    *each("Log Sqrt Reciprocal Acosh", positive(2, 3)),
    *each("Asin Acos Atanh", X / 4),
    *each("Add Sub Mul Div Max Min Mod PRelu Equal Less LessOrEqual Greater GreaterOrEqual", X, real(3, 1)),
    *each("Div Mod", whole(2, 5, low=-9, high=9), ints(2, -2, 3, -3, 4)),
    *each("And Or Xor", truth(2, 3), truth(3)),
    *each("BitwiseAnd BitwiseOr BitwiseXor", codes(2, 3), codes(3)),
    *each("GlobalAveragePool GlobalMaxPool DynamicQuantize MinMax Trilu", IMAGE),
    *(case(getattr(ops, name)((1,), False), positive(2, 3, 4)) for name in ops.__all__ if name.startswith("Reduce")),
    case(ops.ReduceSum(()), X),
    case(ops.Not(), truth(2, 3)),
    case(ops.BitwiseNot(), codes(2, 3)),
    case(ops.BitShift("RIGHT"), codes(2, 3), np.uint8([1, 2, 3])),
    case(ops.Pow(), positive(2, 3), real(3)),
    case(ops.Where(), truth(2, 3, 4), X, real(4)),
    case(ops.Cast("int32"), X),
    case(ops.Clip(-1, 2), X),
    case(ops.Clip(max=0.5), X),
    case(ops.Gelu("tanh"), X),
    case(ops.CumSum(1, exclusive=True, reverse=True), X),
    case(ops.TopK(1, largest=False), X, ints(2)),
    case(ops.MinMax(2), np.where(np.arange(24).reshape(X.shape) == 13, np.float32("nan"), X)),
    case(ops.Range(), *ints(2, 11, 3)),
    case(ops.Reshape(), X, ints(0, -1)),
    case(ops.Squeeze((1,)), real(2, 1, 3)),
    case(ops.Unsqueeze((1, -1)), X),
    case(ops.Transpose((2, 0, 1)), X),
    case(ops.Expand(), real(2, 1), ints(3, 1, 4)),
    case(ops.Concat(1), X, real(2, 1, 4)),
    case(ops.Split(2), X, ints(1, -1, 1)),
    case(ops.Split(1, num_outputs=2), X),
    case(ops.Slice(), X, ints(-1), ints(-99), ints(2), ints(-2)),
    case(ops.Tile(), X, ints(1, 2, 3)),
    case(ops.Pad(), X, ints(0, 1, -1, 0, 2, 1), np.float32(7)),
    *(case(ops.Pad(mode), X, ints(1, 2), None, ints(-1)) for mode in ("reflect", "edge", "wrap")),
    *(case(ops.DepthToSpace(2, mode), real(2, 8, 2, 3)) for mode in ("DCR", "CRD")),
    *(case(ops.SpaceToDepth(2, mode), real(2, 3, 4, 6)) for mode in ("DCR", "CRD")),
    case(ops.Gather(), real(5, 3), ints(0, -1, 2, 2).reshape(2, 2)),
    case(ops.GatherElements(1), X, whole(2, 2, 4, low=-3)),
    case(ops.GatherND(1), X, whole(2, 5, 1, dtype=np.int32)),
    case(ops.ScatterND(), X, ints(0, 2, 1, -1).reshape(2, 2), real(2, 4)),
    case(ops.ScatterElements("add", 1), X, whole(2, 2, 4), real(2, 2, 4)),
    case(ops.OneHot(), whole(2, 3, low=-3), np.int64(4), np.float32([2, 5])),
    case(ops.ReverseSequence(), X, ints(2, 1, 2)),
    resize((2, 3), coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
    resize((0.6, 1.7)),
    resize((1.5, 0.5), mode="linear"),
    resize((2, 2), mode="linear", coordinate_transformation_mode="align_corners"),
    resize((0.6, 0.5), mode="linear", antialias=True, exclude_outside=True),
    resize((1.5, 2), mode="cubic"),
    *(
        case(ops.GridSample(mode, padding), IMAGE, real(2, 3, 3, 2, low=-1.3, high=1.3))
        for mode, padding in (("linear", "zeros"), ("nearest", "border"), ("cubic", "reflection"))
    ),
    case(ops.DFT(1), real(2, 8, 2)),
    case(ops.DFT(1, inverse=True), real(2, 10, 2)),
    case(ops.STFT(), real(2, 16, 1), np.int64(4), positive(8)),
    case(ops.Conv(group=2, strides=(2, 1), pads=(1, 0, 1, 2)), IMAGE, real(6, 2, 3, 3), real(6)),
    case(ops.Conv(dilations=(2,), auto_pad="SAME_LOWER"), real(2, 3, 9), real(4, 3, 2)),
    case(ops.Conv(**LAST), real(2, 3, 4, 3, 2), real(2, 2, 2, 2, 3)),
    case(ops.ConvTranspose(strides=(2, 3), pads=(1, 0, 0, 1), output_padding=(1, 2)), IMAGE, real(4, 3, 3, 2), real(3)),
    case(ops.ConvTranspose(group=2, dilations=(2, 1), strides=(1, 2)), IMAGE, real(4, 3, 2, 3), real(6)),
    case(ops.ConvTranspose(strides=(2, 2), auto_pad="SAME_UPPER", **LAST), IMAGE, real(3, 3, 2, 6)),
    case(ops.ConvTranspose(strides=(2, 2), auto_pad="SAME_LOWER"), IMAGE, real(4, 2, 3, 3)),
    case(ops.ConvInteger(pads=(1, 1, 1, 1)), codes(2, 3, 4, 4), codes(2, 3, 3, 3), ZERO, ZERO),
    case(ops.MatMulInteger(), codes(2, 3, 4), codes(4, 5), ZERO, codes(5)),
    case(ops.Gemm(), X[0], W, real(4)),
    case(ops.Gemm(transB=True), X[0], real(5, 4)),
    case(ops.MatMul(), X, real(4, 5)),
    case(ops.Einsum("...d,hdk->...hk"), X, real(2, 4, 5)),
    case(ops.Einsum("bij,bkj"), X, real(2, 5, 4)),
    case(ops.MaxPool((3, 2), ceil_mode=True, strides=(2, 2), pads=(1, 0, 0, 0)), IMAGE),
    case(ops.MaxPool((2, 2), **LAST), IMAGE),
    case(ops.AveragePool((2, 2), True, True, strides=(2, 3), dilations=(1, 3), pads=(0, 1, 0, 0)), IMAGE),
    case(ops.AveragePool((3, 3), auto_pad="SAME_UPPER", strides=(2, 2)), IMAGE),
    case(ops.ArgMaxPool((3, 2), strides=(2, 2), pads=(1, 0, 1, 1)), IMAGE.round()),
    case(ops.ArgMaxPool((2, 2), **LAST), IMAGE),
    case(ops.MaxUnpool((2,), (2,)), real(1, 2, 2), ints(1, 2, 5, 9).reshape(1, 2, 2), ints(1, 2, 5)),
    case(ops.Col2Im(strides=(2, 1), pads=(1, 0, 0, 1)), real(2, 8, 8), ints(4, 4), ints(2, 2)),
    case(ops.LpPool((2, 2), p=3), IMAGE),
    case(ops.BatchNormalization(), IMAGE, real(4), real(4), real(4), positive(4)),
    case(ops.InstanceNormalization(**LAST), IMAGE, real(6), real(6)),
    case(ops.GroupNormalization(2), IMAGE, real(4), real(4)),
    case(ops.GroupNormalization(3, **LAST), IMAGE, real(6), real(6)),
    case(ops.LayerNormalization(1), X, real(3, 4), real(3, 4)),
    case(ops.RMSNormalization(), X, real(4)),
    case(ops.LRN(3, alpha=0.5), IMAGE),
    case(ops.LRN(3, alpha=0.5, **LAST), IMAGE),
    case(ops.Quantize(), X, HALF, ZERO, constants_from=1),
    case(ops.FakeQuant(2), X, positive(4) / 50, codes(4), constants_from=1),
    case(ops.Dequantize(0, 2), codes(4, 3), positive(2, 3), codes(2, 3), constants_from=1),
    recurrent(ops.RNN(3, "reverse", ("LeakyRelu",), (0.2,)), 1, 1),
    recurrent(ops.GRU(3, "bidirectional", linear_before_reset=True), 3, 1),
    recurrent(ops.GRU(3, clip=0.5), 3, 1),
    recurrent(ops.LSTM(3, "bidirectional"), 4, 2, real(2, 9)),
    recurrent(ops.LSTM(3, clip=1.0, input_forget=True), 4, 2),
    case(ops.If(DENSE, NEGATE), np.True_, X, W),
    case(ops.Scan(STEP, 1, 1, scan_input_directions=(1,), scan_output_axes=(1,)), X[0], X, W),
    case(ops.Scan(LAYER, 1), X[0], real(2, 4, 4)),
    case(ops.Loop(REPEAT, 1), np.int64(3), None, X, W),
    case(ops.RoiAlign(2, 3), IMAGE, np.float32([[0, 0, 4, 3], [1.5, -1, 7, 4.2]]), ints(1, 0), constants_from=1),
]
