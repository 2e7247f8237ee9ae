"""Each integer kernel against ONNX Runtime's, on seeded random cases. A graph holds many, to compile only once."""

import jax
import numpy as np
import pytest

from jgraph import backends, ops
from jgraph.backends.integer.rounding import divide
from tests.qdq import QdqBuilder, needs_x86
from tests.support import ort_op_types, run_ort

pytestmark = needs_x86

# Keeps a CPU without VNNI from saturating on full 8-bit weights.
PRECISE = {"session.x64quantprecision": "1"}
SEEDS = pytest.mark.parametrize("seed", [0])


class Cases(QdqBuilder):
    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def sizes(self, count, low, high):
        return tuple(self.rng.integers(low, high + 1, count).tolist())

    def scale(self, near):
        """Powers of two make ties common, and short decimals make near-ties."""
        scale = near * self.rng.uniform(0.5, 2)
        return self.pick(scale, 2.0 ** round(np.log2(scale)), float(f"{scale:.1g}"))

    def real(self, *shape, codes=None):
        codes = self.codes(shape, "uint8") if codes is None else codes
        return self.dequantize(self.given(codes), self.scale(0.05), self.pick(0, 128, 255, self.rng.integers(256)))

    def coded(self, y, near):
        return self.quantize(y, self.scale(near), self.pick(0, 128, self.rng.integers(256)))

    def any_weight(self, *shape, axis):
        dtype = self.pick("int8", "int8", "uint8", "int4")
        zero_point = {"int8": self.pick(0, 0, -77), "uint8": self.pick(128, 3), "int4": 0}[dtype]
        scale = 0.064 if dtype == "int4" else 0.004
        return self.weight(*shape, axis=self.pick(axis, None), dtype=dtype, bits=0, scale=scale, zero_point=zero_point)

    def check(self, outputs, kernels, device=None):
        graph = self.build(outputs)
        found = ort_op_types(graph, config=PRECISE)
        assert {name: found[name] for name in kernels} == kernels
        expected = run_ort(graph, self.feed, config=PRECISE)
        actual = backends.compile(graph, integer=True, device=device)(self.feed)
        for name in outputs:
            np.testing.assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)
        return expected


def random_convolution(b):
    rank, group = b.pick(1, 2, 2, 2, 3), b.pick(1, 1, 2, 5, 16)
    inputs, outputs = b.pick((1, 1), (1, 2), (3, 4), (16, 8))
    kernel, pads = b.sizes(rank, 1, 3 if rank < 3 else 2), b.sizes(2 * rank, 0, 2)
    x = b.real(b.pick(1, 2), group * inputs, *b.sizes(rank, 5, 8))
    weight = b.any_weight(group * outputs, inputs, *kernel, axis=0)
    op = ops.Conv(group=group, strides=b.sizes(rank, 1, 2), dilations=b.sizes(rank, 1, 2), pads=pads)
    y = b.add(op, x, weight, b.pick(b.bias(x, weight, group * outputs), None))
    return b.coded(y, 0.04 * np.sqrt(inputs * np.prod(kernel)))


def random_dense(b):
    inner, columns, transposed = b.pick(1, 7, 64, 300), b.pick(1, 9, 40), b.pick(False, True)
    x = b.real(b.pick(1, 33), inner)
    weight = b.any_weight(columns, inner, axis=0) if transposed else b.any_weight(inner, columns, axis=1)
    y = b.add(ops.Gemm(transposed), x, weight, b.pick(b.bias(x, weight, columns), None))
    return b.pick(y, b.coded(y, 0.04 * np.sqrt(inner)))


@SEEDS
def test_convolutions(seed):
    b = Cases(seed)
    b.check([random_convolution(b) for _ in range(16)], {"QLinearConv": 16})


@SEEDS
def test_dense_layers(seed):
    b = Cases(seed)
    b.check([random_dense(b) for _ in range(12)], {"QGemm": 12})


@pytest.mark.parametrize("seed", [0, 1])
def test_matrix_products(seed):
    b = Cases(seed)
    products = [
        b.add(ops.MatMul(), b.real(*rows, 70), b.any_weight(70, 24, axis=1)) for rows in [(), (5,), (2, 3, 9)] * 2
    ]
    shapes = [((2, 1, 5, 40), (3, 40, 6)), ((5, 40), (40, 6)), ((2, 3, 1100), (2, 1100, 4)), ((40,), (2, 40, 3))]
    products += [b.add(ops.MatMul(), b.real(*left), b.real(*right)) for left, right in shapes]
    outputs = [b.coded(y, 2) if (index + seed) % 2 else y for index, y in enumerate(products)]
    b.check(outputs, {"QLinearMatMul": 5, "MatMulIntegerToFloat": 5})


def test_sums_beyond_what_float32_counts():
    b = Cases()

    def large(*shape):
        return b.dequantize(b.given(b.rng.integers(200, 256, shape).astype(np.uint8)), 1, 0)

    def weight(*shape):
        return b.dequantize(b.constant(b.rng.integers(100, 128, shape).astype(np.int8)), 1, 0)

    # Each bias takes away nearly all of its sum, so that the codes show the sum's last bits.
    def convolution(channels, group, side):
        x, filters = large(1, channels, side, side), weight(4, channels // group, side, side)
        pixels, taps = b.feed[b.producer(x).inputs[0]], b.constants[b.producer(filters).inputs[0]]
        sums = (taps.reshape(group, 4 // group, -1) * pixels.reshape(group, 1, -1).astype(np.int64)).sum(-1).reshape(-1)
        assert sums.min() > 2**24
        bias = b.dequantize(b.constant((np.arange(4) - sums).astype(np.int32)), 1, 0)
        return b.quantize(b.add(ops.Conv(group=group), x, filters, bias), 1, 0)

    outputs = [convolution(512, 1, 3), convolution(512, 2, 3), b.add(ops.MatMul(), large(20, 9000), weight(9000, 8))]
    results = b.check(outputs, {"QLinearConv": 2, "MatMulIntegerToFloat": 1})
    assert results[outputs[0]].ravel().tolist() == [0, 1, 2, 3] and results[outputs[2]].min() > 2**27


def test_ties_go_to_even_before_the_zero_point_is_added():
    b = Cases()
    x = b.dequantize(b.given(np.arange(8, dtype=np.uint8).reshape(1, 1, 8)), 1, 4)
    one = b.dequantize(b.constant(np.ones((1, 1, 1), np.int8)), 1, 0)
    outputs = [b.quantize(b.add(ops.Conv(), x, one), 2, 11), b.quantize(b.add(ops.Add(), x, x), 4, 11)]
    convolved, added = b.check(outputs, {"QLinearConv": 1, "QLinearAdd": 1}).values()
    assert convolved.ravel().tolist() == [9, 9, 10, 11, 11, 11, 12, 13]
    assert added.ravel().tolist() == [9, 10, 10, 10, 11, 12, 12, 12]


@SEEDS
@pytest.mark.parametrize(("op", "near"), [(ops.Add(), 0.1), (ops.Mul(), 0.2)])
def test_every_pair_of_codes(seed, op, near):
    b, codes = Cases(seed), np.arange(256, dtype=np.uint8)
    column, row = codes[:, None], codes[None]
    down, across = np.broadcast_arrays(column, row)
    operands = [(down.copy(), across.copy()), (column, row), (row, column), (down.copy(), codes)] * 8
    outputs = [b.coded(b.add(op, b.real(codes=one), b.real(codes=other)), near) for one, other in operands]
    b.check(outputs, {f"QLinear{op.name}": len(outputs)})


@SEEDS
def test_activations_of_every_code(seed):
    b, codes = Cases(seed), np.arange(256, dtype=np.uint8)
    functions = [ops.Sigmoid(), ops.LeakyRelu(0.1), ops.HardSwish(), ops.HardSigmoid(), ops.Silu(), ops.Clip(-1.0, 2.5)]
    outputs = [b.coded(b.add(op, b.real(codes=codes)), 0.01) for op in functions * 6]
    for _ in range(6):
        x = b.real(codes=codes)
        outputs.append(b.coded(b.add(ops.Mul(), x, b.pair(b.add(ops.Sigmoid(), x), 1 / 255, 0)), 0.02))
    b.check(outputs, {"QLinearSigmoid": 18, "QLinearLeakyRelu": 6, "QLinearMul": 12})


@SEEDS
def test_concatenation(seed):
    b = Cases(seed)
    outputs = [b.coded(b.add(ops.Concat(axis), *(b.real(8, 8, 8) for _ in range(3))), 0.05) for axis in (0, 1, -1)]
    b.check(outputs, {"QLinearConcat": 3})


@SEEDS
def test_pools(seed):
    b, outputs = Cases(seed), []
    for _ in range(10):
        rank = b.pick(1, 2, 2)
        mode = b.pick({}, {"ceil_mode": True}, {"count_include_pad": True})
        op = ops.AveragePool(b.sizes(rank, 2, 3), strides=b.sizes(rank, 1, 2), pads=b.sizes(2 * rank, 0, 1), **mode)
        outputs.append(b.coded(b.add(op, b.real(2, 8, *b.sizes(rank, 4, 9))), 0.05))
    outputs.append(b.coded(b.add(ops.AveragePool((4, 4)), b.real(2, 200, 4, 4)), 0.02))
    outputs += [b.coded(b.add(ops.GlobalAveragePool(), b.real(2, 200, *b.sizes(2, 1, 7))), 0.02) for _ in range(4)]
    outputs.append(b.quantize(b.add(ops.MaxPool((3, 3), pads=(1,) * 4), b.pair(b.x(2, 4, 7, 7)))))
    b.check(outputs, {"QLinearAveragePool": 11, "QLinearGlobalAveragePool": 4})


@SEEDS
def test_softmax(seed):
    b = Cases(seed)
    cases = [((300, 2), -1), ((300, 10), -1), ((20, 7, 30), 1), ((4, 1000), -1)]
    outputs = [b.add(ops.Softmax(axis), b.real(*shape)) for shape, axis in cases]
    b.check([b.quantize(y, b.pick(1 / 255, 1 / 256, 0.003), 0) for y in outputs], {"QLinearSoftmax": 4})


@SEEDS
def test_dynamic_layers(seed):
    b = Cases(seed)
    shifted = [b.given(b.floats(20, 48, spread=spread) + shift) for spread, shift in ((1, 0), (1, 9), (1, -9), (0, 0))]
    outputs = [b.add(ops.MatMul(), b.dynamic(x), b.weight(48, 16, axis=1)) for x in shifted]
    outputs.append(b.add(ops.Gemm(True), b.dynamic(b.x(9, 48)), b.weight(16, 48), b.floats(16)))
    for group, dtype in ((1, "int8"), (8, "int8"), (2, "int4")):
        weight = b.weight(8, 8 // group, 3, 3, dtype=dtype)
        outputs.append(b.add(ops.Conv(group=group, pads=(1,) * 4), b.dynamic(b.x(2, 8, 6, 6)), weight, b.floats(8)))
    b.check(outputs, {"DynamicQuantizeMatMul": 4, "QGemm": 1, "ConvInteger": 3})


def test_quantizing_floats_at_and_beside_every_tie():
    b, outputs = Cases(), []
    for dtype in ("uint8", "int16") * 4:
        scale = np.float32(b.scale(0.05))
        ties = (np.arange(-300, 300, dtype=np.float32) + 0.5) * scale
        x = np.stack([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), ties * 1e30])
        outputs.append(b.quantize(b.given(x), scale, 101, dtype))
    b.check(outputs, {"QuantizeLinear": 8})


def test_division_is_correctly_rounded_under_every_transformation():
    x, divisor = np.random.default_rng(0).normal(size=(2, 8, 4096)).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(jax.vmap(jax.jit(divide)))(x, divisor), x / divisor, strict=True)
    by_constant = jax.jit(lambda x: jax.lax.map(lambda row: divide(row, np.float32(0.3)), x))
    np.testing.assert_array_equal(by_constant(x), x / np.float32(0.3), strict=True)


@pytest.mark.gpu
def test_a_gpu_gives_the_same_codes():
    b = Cases()
    outputs = [case(b) for case in (random_convolution, random_dense) * 12]
    b.check([*outputs, b.quantize(b.x(512, 512))], {"QLinearConv": 12, "QGemm": 12}, device="gpu")
