"""Each integer kernel against the real engines, code for code, on seeded random scales.

Every other case has scales that are small multiples of powers of two, so that many results lie exactly on a tie.
"""

import zlib

import numpy as np
import pytest

from jgraph.backends.litert.arithmetic.rescale import FixedRescale
from tests.tflite import ENGINES, Operator, Tensor, constant, load, model, pack, run_graph, table

CASES = 2
ACTIVATIONS = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")


class Draw:
    """Random tensors of one type of codes. Shapes never vary between cases, so each kernel compiles once."""

    def __init__(self, seed, dtype):
        self.rng, self.dtype, self.ties = np.random.default_rng(seed), dtype, seed % 2 == 1
        self.activation = f"ActivationFunctionType.{ACTIVATIONS[seed // 2 % 4]}"
        self.steps = 2 ** np.iinfo(dtype).bits

    def scale(self, around, count=()):
        scale = around * 2 ** self.rng.uniform(-1, 1, count)
        return np.float32(2 ** np.rint(np.log2(scale)) * self.rng.choice([1, 1, 1.5], count) if self.ties else scale)

    def codes(self, *shape, span=8):
        """An activation whose codes cover about this much of the real line."""
        limits = np.iinfo(self.dtype)
        zero_point = 0 if self.dtype == "int16" else self.rng.integers(limits.min + 30, limits.max - 30)
        return Tensor(shape, self.dtype, self.scale(span / self.steps), zero_point)

    def fixed(self, *shape, span, low):
        """An activation with the range that an operator prescribes."""
        if self.dtype == "int16":
            return Tensor(shape, self.dtype, 2.0**-15)
        return Tensor(shape, self.dtype, span / 256, np.iinfo(self.dtype).min + min(round(-low / span * 256), 255))

    def constant(self, *shape, span=8):
        tensor = self.codes(*shape, span=span)
        tensor.values = tensor.sample(self.rng)
        return tensor

    def layer(self, x, shape, axis, per_channel=True, bias_type=None):
        """Weights and a bias. For ties the weights are small, so that few bits are rounded off."""
        largest = 3 if self.ties else 127
        steps = self.rng.integers(-largest, largest + 1, shape)
        scale = self.scale(2 / largest / np.sqrt(steps.size / shape[axis]), shape[axis] if per_channel else ())
        if self.dtype == "uint8":
            weight = constant(steps + 128, np.uint8, scale=np.ravel(scale)[0], zero_point=128 - self.rng.integers(4))
        else:
            weight = constant(steps, np.int8, scale=scale, axis=axis)
        bias_type = bias_type or (np.int64 if self.dtype == "int16" else np.int32)
        bias = self.rng.integers(-self.steps * largest, self.steps * largest, shape[axis])
        return weight, constant(bias, bias_type, scale=np.float32(x.scale) * weight.scale)


def conv(d, channels=6, groups=1, bias_type=None):
    x, window = d.codes(1, 13, 12, channels), {"strideH": 2, "strideW": 1, "dilationWFactor": 2}
    options = table("Conv2DOptions", fusedActivationFunction=d.activation, **window)
    weights = d.layer(x, (10, 3, 2, channels // groups), 0, bias_type=bias_type)
    return Operator("CONV_2D", [x, *weights], d.codes(1, 7, 12, 10), options)


def depthwise(d):
    x, window = d.codes(1, 12, 12, 10), {"strideH": 1, "strideW": 2, "padding": "Padding.VALID"}
    options = table("DepthwiseConv2DOptions", depthMultiplier=2, fusedActivationFunction=d.activation, **window)
    return Operator("DEPTHWISE_CONV_2D", [x, *d.layer(x, (1, 3, 3, 20), 3)], d.codes(1, 10, 5, 20), options)


def transpose_conv(d):
    x, options = d.codes(1, 6, 7, 4), table("TransposeConvOptions", strideH=2, strideW=2)
    weight, bias = d.layer(x, (5, 3, 4, 4), 0)
    return Operator("TRANSPOSE_CONV", [[1, 12, 14, 5], weight, x, bias], d.codes(1, 12, 14, 5), options)


def dense(d, per_channel=True, bias_type=None, has_bias=True):
    x = d.codes(4, 9, 24)
    weight, bias = d.layer(x, (40, 24), 0, per_channel, bias_type)
    options = table("FullyConnectedOptions", keepNumDims=per_channel, fusedActivationFunction=d.activation)
    y = d.codes(4, 9, 40) if per_channel else d.codes(36, 40)
    return Operator("FULLY_CONNECTED", [x, weight, bias if has_bias else None], y, options)


def batch_matmul(d):
    inputs = [d.codes(3, 20, 4, span=4), d.codes(3, 20, 4, span=4)]
    return Operator("BATCH_MATMUL", inputs, d.codes(3, 20, 20, span=16), table("BatchMatMulOptions", adjY=True))


def constant_matmul(*leading):
    def make(d):
        weight, _ = d.layer(x := d.codes(3, 20, 8), (*leading, 8, 20), len(leading) + 1, per_channel=False)
        return Operator("BATCH_MATMUL", [x, weight], d.codes(3, 20, 20), table("BatchMatMulOptions"))

    return make


def near_q3(code, output):
    """The 16-bit kernels have another way for an input scale near 2^-12 or 2^-11."""

    def make(d):
        scale = 2.0 ** d.rng.integers(-12, -10) * (1 if d.ties else 32768 / 32767)
        return Operator(code, [Tensor((64, 64), d.dtype, scale)], d.fixed(64, 64, **output))

    return make


def binary(code, other=(1, 20, 20, 8), span=8):
    def make(d):
        options = table(f"{code.title()}Options", fusedActivationFunction=d.activation)
        options.potScaleInt16 = False
        return Operator(code, [d.codes(1, 20, 20, 8), d.codes(*other, span=span)], d.codes(1, 20, 20, 8), options)

    return make


def unary(code, output=None, options=None, span=8):
    def make(d):
        y = d.fixed(64, 64, **output) if output else d.codes(64, 64, span=span)
        return Operator(code, [d.codes(64, 64, span=12)], y, options)

    return make


def reduce(code, span, keep):
    def make(d):
        y = d.codes(*((2, 1, 1, 400) if keep else (2, 400)), span=span)
        x = d.codes(2, 3, 4, 400) if keep else d.codes(2, 2, 4, 400)
        return Operator(code, [x, [1, 2]], y, table("ReducerOptions", keepDims=keep))

    return make


def pool(code):
    def make(d):
        x, window = d.codes(1, 9, 9, 16), {"strideH": 2, "strideW": 2, "filterHeight": 3, "filterWidth": 2}
        return Operator(
            code, [x], x.like(1, 5, 5, 16), table("Pool2DOptions", fusedActivationFunction=d.activation, **window)
        )

    return make


def resize(code="RESIZE_BILINEAR", **options):
    def make(d):
        x, kind = d.codes(1, 6, 14, 8), f"{code.title().replace('_', '')}Options"
        return Operator(code, [x, [12, 9]], x.like(1, 12, 9, 8), table(kind, **options))

    return make


def rsqrt(d):
    x = Tensor((64, 64), d.dtype, d.scale(4 / d.steps), 0 if d.dtype == "int16" else -128)
    x.sample = lambda rng: rng.integers(x.zero_point, np.iinfo(d.dtype).max, x.shape).astype(d.dtype)
    return Operator("RSQRT", [x], Tensor((64, 64), d.dtype, d.scale(8 / d.steps), x.zero_point))


def quantize(d):
    # LiteRT's 16-bit kernel rounds the values after the last whole group of 8 in another way, which jgraph does not.
    shape = (64, 64) if d.dtype == "int16" else (63, 65)
    x, y = Tensor(shape), d.codes(*shape)
    x.sample = lambda rng: (rng.integers(-d.steps, d.steps, x.shape) / 2 * y.scale).astype(np.float32)
    return Operator("QUANTIZE", [x], y)


def requantize(dtype):
    return lambda d: Operator("QUANTIZE", [d.codes(64, 64)], Draw(int(d.ties) + 100, dtype).codes(64, 64))


def concatenation(d):
    inputs = [d.codes(8, 64), d.codes(24, 64)]
    return Operator("CONCATENATION", inputs, d.codes(32, 64), table("ConcatenationOptions"))


def pad(d):
    x = d.codes(1, 3, 3, 2)
    return Operator("PAD", [x, [[0, 0], [1, 2], [0, 1], [0, 0]]], x.like(1, 6, 4, 2))


def maximum(d):
    x = d.codes(8, 8)
    return Operator("MAXIMUM", [x, x.like()], x.like())


PROBABILITY, SOFTMAX = {"span": 1, "low": 0}, table("SoftmaxOptions", beta=1.0)

# Each kernel with the types that the default interpreter has it in, and those that tflite-micro has.
KERNELS = {
    "conv": (conv, "int8 uint8 int16", "int8 int16"),
    "conv of one channel": (lambda d: conv(d, channels=1), "uint8", "int8"),
    "grouped conv": (lambda d: conv(d, groups=2), "int8", "int8"),
    "conv with a 32-bit bias": (lambda d: conv(d, bias_type=np.int32), "int16", "int16"),
    "depthwise": (depthwise, "int8 uint8 int16", "int8 int16"),
    "transpose conv": (transpose_conv, "int8 uint8 int16", "int8 int16"),
    "dense per channel": (dense, "int8 int16", "int8 int16"),
    "dense per tensor": (lambda d: dense(d, per_channel=False), "int8 uint8 int16", "int8 int16"),
    "dense without a bias": (lambda d: dense(d, has_bias=False), "int8 int16", "int8 int16"),
    "dense with a 32-bit bias": (lambda d: dense(d, bias_type=np.int32), "int16", "int16"),
    "batch matmul": (batch_matmul, "int8 int16", "int8 int16"),
    "matmul by a constant": (constant_matmul(), "int8", "int8"),
    "matmul by constants": (constant_matmul(3), "int8", "int8"),
    "add": (binary("ADD"), "int8 uint8 int16", "int8 int16"),
    "add of far scales": (binary("ADD", (8,), span=0.001), "int8 uint8", "int8"),
    "sub": (binary("SUB", (1, 1, 1, 8)), "int8 uint8 int16", "int8 int16"),
    "mul": (binary("MUL", span=2), "int8 uint8 int16", "int8 int16"),
    "mul by channel": (binary("MUL", (1, 1, 1, 8), span=2), "int8 int16", "int8 int16"),
    "prelu": (
        lambda d: Operator("PRELU", [d.codes(1, 20, 20, 8), d.constant(1, 1, 8, span=1)], d.codes(1, 20, 20, 8)),
        "int8 uint8",
        "int8",
    ),
    "maximum": (maximum, "int8", "int8"),
    "mean": (reduce("MEAN", 4, keep=True), "int8 uint8 int16", "int8 int16"),
    "mean without its axes": (reduce("MEAN", 4, keep=False), "int8", "int8"),
    "sum": (reduce("SUM", 64, keep=False), "int8 int16", "int8 int16"),
    "average pool": (pool("AVERAGE_POOL_2D"), "int8 uint8 int16", "int8 int16"),
    "max pool": (pool("MAX_POOL_2D"), "int8 int16", "int8"),
    "softmax": (unary("SOFTMAX", PROBABILITY, SOFTMAX), "int8 uint8 int16", "int8 int16"),
    "log softmax": (unary("LOG_SOFTMAX", {"span": 16, "low": -16}), "int8 uint8", "int8"),
    "logistic": (unary("LOGISTIC", PROBABILITY), "int8 uint8 int16", "int8 int16"),
    "tanh": (unary("TANH", {"span": 2, "low": -1}), "int8 uint8 int16", "int8 int16"),
    "logistic near a power of two": (near_q3("LOGISTIC", PROBABILITY), "int16", "int16"),
    "tanh near a power of two": (near_q3("TANH", {"span": 2, "low": -1}), "int16", "int16"),
    "hard swish": (unary("HARD_SWISH"), "int8 uint8", "int8"),
    "relu": (unary("RELU"), "int8 uint8 int16", "int8 int16"),
    "relu6": (unary("RELU6"), "int8 uint8 int16", "int8 int16"),
    "leaky relu": (
        unary("LEAKY_RELU", options=table("LeakyReluOptions", alpha=0.25)),
        "int8 uint8 int16",
        "int8 int16",
    ),
    "elu": (unary("ELU"), "int8", "int8"),
    "gelu": (unary("GELU", options=table("GeluOptions")), "int8 int16", ""),
    "gelu by tanh": (unary("GELU", options=table("GeluOptions", approximate=True)), "int8", ""),
    "exp": (unary("EXP", span=64), "int8 int16", ""),
    "abs": (unary("ABS"), "int8 int16", "int8 int16"),
    "rsqrt": (rsqrt, "int8 int16", "int8 int16"),
    "quantize": (quantize, "int8 uint8 int16", "int8 int16"),
    "dequantize": (lambda d: Operator("DEQUANTIZE", [d.codes(64, 64)], Tensor((64, 64))), "int8 int16", "int8"),
    "to int8": (requantize("int8"), "int8 uint8 int16", "int8 uint8 int16"),
    "to uint8": (requantize("uint8"), "int8 uint8", "int8"),
    "to int16": (requantize("int16"), "int8 int16", "int8 int16"),
    "bilinear": (resize(), "int8 uint8 int16", "int8"),
    "bilinear at half pixels": (resize(halfPixelCenters=True), "int8 int16", "int8"),
    "bilinear at corners": (resize(alignCorners=True), "int8", "int8"),
    "nearest": (resize("RESIZE_NEAREST_NEIGHBOR", halfPixelCenters=True), "int8", "int8"),
    "concatenation": (concatenation, "uint8", ""),
    "pad": (pad, "int8", "int8"),
}


@pytest.mark.parametrize(
    ("name", "target", "dtype"),
    [
        (name, target, dtype)
        for name, (_, *dtypes) in KERNELS.items()
        for target, listed in zip(ENGINES, dtypes)
        for dtype in listed.split()
    ],
)
def test_a_kernel_gives_the_engines_codes(tmp_path, name, target, dtype):
    first = zlib.crc32(f"{name} {target} {dtype}".encode())
    for seed in range(first, first + CASES):
        draw = Draw(seed, dtype)
        assert_exact(tmp_path, KERNELS[name][0](draw), target, draw.rng, f"seed {seed}")


@pytest.mark.parametrize("ratio", [0.0041, 0.31, 0.77, 1.3, 2.9, 5.1])
def test_requantizing_has_the_engines_digits_at_each_ratio_of_scales(tmp_path, ratio):
    rng = np.random.default_rng(0)
    for scale in ratio * rng.uniform(1, 1.2, 12):
        operator = Operator("QUANTIZE", [Tensor((64, 64), "int8", scale, 3)], Tensor((64, 64), "int8", 1.0, -5))
        assert_exact(tmp_path, operator, "litert", rng)


@pytest.mark.parametrize("code", ["ADD", "SUB"])
@pytest.mark.parametrize("other", [(1, 20, 20, 8), (1, 1, 1, 8)])
def test_a_16_bit_sum_rounds_the_finer_input_as_the_engine_does(tmp_path, code, other):
    # The first input goes to the common scale in thirds, and half of the sums are ties.
    fine, coarse = Tensor((1, 20, 20, 8), "int16", 0.5), Tensor(other, "int16", 0.75)
    options = table(f"{code.title()}Options", potScaleInt16=False)
    assert_exact(
        tmp_path, Operator(code, [fine, coarse], fine.like(*fine.shape), options), "litert", np.random.default_rng(0)
    )


def assert_exact(folder, operator, target, rng, message=""):
    data = pack(model(operator))
    inputs = [each.sample(rng) for each in operator.inputs if each and each.values is None]
    (expected,) = ENGINES[target](data, inputs)
    (actual,) = run_graph(load(folder, data), inputs, integer=True, target=target)
    np.testing.assert_array_equal(actual, expected, message, strict=True)


@pytest.mark.parametrize("rounding", ["twice", "twice_up"])
@pytest.mark.parametrize("shrinks", [False, True])
def test_rescaling_is_exact_at_ties_and_at_the_ends_of_32_bits(rounding, shrinks):
    sums = np.array([-(2**31), 2**31 - 1, *range(-24, 25)], np.int32)
    for fraction in (2**30, 2**31 - 1):
        for bits in (1, 2, 30, 31):
            expected = []
            for value in sums.tolist():
                high = (value * fraction + 2**30) >> 31
                sign = -1 if rounding == "twice" and high < 0 else 1
                expected.append(sign * ((sign * high + 2 ** (bits - 1)) >> bits))
            assert FixedRescale(rounding, shrinks)(sums, np.int32(fraction), np.int32(-bits)).tolist() == expected
