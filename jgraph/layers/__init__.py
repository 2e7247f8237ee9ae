"""The layers of a `Stream`."""

# ruff: noqa: F401

from jgraph.frontends.layer import Apply, Input, Layer
from jgraph.layers.activations import (
    Abs,
    Cast,
    Clip,
    Elu,
    Exp,
    Gelu,
    HardSigmoid,
    HardSwish,
    Identity,
    LeakyRelu,
    Log,
    LogSoftmax,
    PRelu,
    Relu,
    Relu6,
    Sigmoid,
    Silu,
    Softmax,
    Softplus,
    Sqrt,
    Square,
    Tanh,
)
from jgraph.layers.detection import NonMaxSuppression, PriorBox, Yolo
from jgraph.layers.ends import Constant, Output, Print
from jgraph.layers.joins import Add, Concat, Div, MatMul, Maximum, Minimum, Mul, Split, Stack, Sub
from jgraph.layers.linear import Conv, ConvTranspose, Dense, DepthwiseConv
from jgraph.layers.movement import Flatten, Pad, Permute, Reshape, Resize, Slice, ToLayout, Upsample
from jgraph.layers.normalization import (
    BatchNorm,
    GroupNorm,
    InstanceNorm,
    L2Normalize,
    LayerNorm,
    LocalResponseNorm,
    Normalize,
    RMSNorm,
    Scale,
)
from jgraph.layers.quantization import Dequantize, FakeQuant, Quantize
from jgraph.layers.rearrangement import BatchToSpace, ChannelShuffle, DepthToSpace, Reorg, SpaceToBatch, SpaceToDepth
from jgraph.layers.reductions import (
    ArgMax,
    ArgMin,
    MinMax,
    ReduceMax,
    ReduceMean,
    ReduceMin,
    ReduceProd,
    ReduceSum,
    ReduceSumSquare,
)
from jgraph.layers.windows import AveragePool, GlobalAveragePool, GlobalMaxPool, L2Pool, MaxPool

__all__ = [name for name, value in dict(globals()).items() if isinstance(value, type)]
