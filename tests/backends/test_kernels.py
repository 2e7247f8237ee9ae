"""Each kernel against the op's plain lowering."""

import re

import jax
import numpy as np
import pytest
import scipy.special

from jgraph import backends, ops
from jgraph.backends.xla import freezing
from jgraph.backends.xla.kernels import direct_kernel
from jgraph.backends.xla.patches import patches
from jgraph.backends.xla.program import translate
from jgraph.backends.xla.winograd import WinogradSums, exact_weights
from jgraph.ir import Descriptor, evaluate
from jgraph.machine import COMPILER_OPTIONS
from tests.backends.networks import kernel_names, normal, one_node, quantized_weight, round_trip, small_cnn, start
from tests.ops.cases import CASES as OP_CASES
from tests.support import run_ort, sqnr

SAME = {"pads": (1, 1, 1, 1)}

# The kernel, the op, a sample's shape and the weights' shape.
CASES = [
    ("DepthwiseConv", ops.Conv(group=6, **SAME), (6, 7, 8), (6, 1, 3, 3)),
    ("DepthwiseConv", ops.Conv(group=4, strides=(2, 3), pads=(0, 2, 1, 0)), (4, 9, 11), (4, 1, 3, 2)),
    ("DepthwiseConv", ops.Conv(group=3, dilations=(2,), auto_pad="SAME_LOWER"), (3, 9), (6, 1, 4)),
    ("DepthwiseConv", ops.Conv(group=1152, strides=(2, 2), **SAME), (1152, 4, 5), (1152, 1, 3, 3)),
    ("ThinConv", ops.Conv(strides=(2, 2), **SAME), (3, 10, 9), (8, 3, 3, 3)),
    ("ThinConv", ops.Conv(strides=(3, 1, 2)), (1, 7, 3, 4), (2, 1, 2, 2, 1)),
    ("PatchConv", ops.Conv(), (6, 4, 5), (7, 6, 1, 1)),
    ("PatchConv", ops.Conv(strides=(2, 2), pads=(1, 0, 2, 0)), (6, 6, 6), (7, 6, 1, 1)),
    ("PatchConv", ops.Conv(group=3, strides=(1, 2), **SAME), (6, 5, 5), (9, 2, 3, 2)),
    ("PatchConv", ops.Conv(), (12, 9, 1), (7, 12, 5, 1)),
    ("DenseConv", ops.Conv(strides=(2, 2), pads=(3, 3, 3, 3)), (3, 12, 11), (20, 3, 7, 7)),
    ("DenseConv", ops.Conv(**SAME), (8, 5, 6), (4, 8, 3, 3)),
    ("DenseConv", ops.Conv(strides=(3, 2), pads=(0, 4, 1, 0)), (8, 10, 7), (4, 8, 3, 2)),
    ("DenseConv", ops.Conv(dilations=(3,), pads=(6, 0)), (16, 12), (4, 16, 3)),
    ("DenseConv", ops.Conv(dilations=(2, 1), strides=(1, 2), **SAME), (8, 9, 9), (4, 8, 3, 3)),
    ("DenseConv", ops.Conv(dilations=(1, 2, 1), auto_pad="SAME_UPPER"), (6, 3, 5, 4), (3, 6, 2, 2, 2)),
    ("DenseConv", ops.Conv(group=2), (2, 100), (2, 1, 90)),
    ("PhasedConvTranspose", ops.ConvTranspose(strides=(2, 2)), (4, 3, 5), (4, 3, 2, 2)),
    (
        "PhasedConvTranspose",
        ops.ConvTranspose(strides=(2, 3), pads=(1, 0, 1, 2), output_padding=(1, 2)),
        (4, 3, 5),
        (4, 5, 3, 2),
    ),
    ("SlicedMaxPool", ops.MaxPool(kernel_shape=(3, 3), strides=(2, 2), ceil_mode=True, **SAME), (3, 8, 7), None),
    ("StagedSoftmax", ops.Softmax(axis=1), (5, 4), None),
]


def derivatives(function, x):
    """The value, a backward and a forward derivative."""
    y, pull_back = jax.vjp(function, x)
    tangent = jax.tree.map(lambda value: normal(*value.shape, seed=2), x)
    return y, pull_back(normal(*y.shape, seed=1)), jax.jvp(function, (x,), (tangent,))[1]


@pytest.mark.parametrize(("kernel", "op", "shape", "weight"), CASES, ids=[case[0] for case in CASES])
def test_a_kernel_has_the_plain_values_and_derivatives(kernel, op, shape, weight):
    builder, x = start(*shape)
    inputs = {"x": normal(2, *shape)}
    if weight:
        inputs["w"], channels = normal(*weight), weight[isinstance(op, ops.ConvTranspose)]
        builder.add(op, x, builder.input("w", Descriptor(weight, "float32")), normal(channels), name="y")
    else:
        builder.add(op, x, name="y")
    graph = builder.build(["y"])
    program = backends.lower(graph, device="cpu")
    assert kernel in kernel_names(program)
    found = backends.jit(lambda x: derivatives(lambda x: program.apply(program.params, x)["y"], x), "cpu")(inputs)
    wanted = jax.jit(lambda x: derivatives(lambda x: evaluate(graph, x)["y"], x))(inputs)
    for ours, plain in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-5, atol=1e-5 * np.abs(plain).max())


@pytest.mark.parametrize(
    "op", [ops.Conv(**SAME), ops.Conv(strides=(2, 2)), ops.Conv(dilations=(2, 2)), ops.ConvTranspose(strides=(2, 2))]
)
def test_gradients_in_a_loop_are_convolutions_with_their_axes_in_order(op):
    """XLA reorders axes for its fast convolution only outside of loops."""
    run = backends.compile(one_node(op, (8, 9, 9), normal(8, 8, 3, 3)), device="cpu")
    gradients = jax.grad(lambda params, x: run.apply(params, x).var(), (0, 1))
    looped = jax.jit(lambda params, batches: jax.lax.map(lambda x: gradients(params, x), batches))
    text = looped.lower(run.params, normal(3, 2, 8, 9, 9)).compile().as_text()
    assert re.findall(r"dim_labels=([^,\s]+)", text) == ["b01f_01io->b01f"] * 3


def test_a_dilated_pool_has_a_gradient_which_the_plain_one_lacks():
    graph, x = one_node(ops.MaxPool(kernel_shape=(6, 6), dilations=(2, 1)), (1, 12, 6)), normal(1, 1, 12, 6)
    y, pull_back = jax.vjp(backends.compile(graph, device="cpu"), x)
    np.testing.assert_array_equal(y, run_ort(graph, x))
    np.testing.assert_array_equal(pull_back(np.ones_like(y))[0], np.isin(x, y))


@pytest.mark.parametrize("case", [case for case in OP_CASES if case.op.name == "ConvInteger"])
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_conv_integer_needs_no_integer_convolution_from_xla(case, platform):
    graph = case.graph()
    code, params = translate(graph, graph.outputs, (), platform, integer=False)
    run = jax.jit(code.apply)
    assert "stablehlo.convolution" not in run.lower(params, case.feeds).as_text()
    np.testing.assert_array_equal(run(params, case.feeds)["layer"], run_ort(graph, case.feeds))


def test_a_tie_in_a_pool_passes_the_gradient_once():
    run = backends.compile(one_node(ops.MaxPool(kernel_shape=(2, 2)), (1, 2, 2)))
    assert jax.grad(lambda x: run(x).sum())(np.ones((1, 1, 2, 2), np.float32)).ravel().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("group", "weight"), [(1, (3, 3, 8, 5)), (1, (2, 2, 8, 5)), (8, (3, 3, 1, 8)), (2, (3, 1, 4, 6))]
)
def test_int8_kernels_sum_exactly_with_any_padding_value(group, weight):
    random = np.random.default_rng(0)
    x, weight = (random.integers(-128, 128, shape).astype(np.int8) for shape in ((2, 5, 6, 8), weight))
    kernel = direct_kernel(ops.Conv(layout="channels_last", group=group, **SAME), weight.shape)
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=-7).astype(np.float32)
    wanted = ops.Conv(layout="channels_last", group=group)(padded, weight.astype(np.float32))
    found = jax.jit(kernel.accumulate)(x, weight, np.int8(-7))
    assert found.dtype == np.int32
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("sizes", "pads", "batch"), [((14, 15), (1, 1, 1, 1), 2), ((10, 12), (0, 2, 0, 0), 3), ((7, 8), (1, 1, 1, 1), 1)]
)
def test_winograd_equals_the_plain_convolution(sizes, pads, batch):
    graph = one_node(ops.Conv(pads=pads), (32, *sizes), normal(40, 32, 3, 3), normal(40))
    run, x = backends.compile(graph, device="cpu"), normal(batch, 32, *sizes)
    assert "WinogradConv" in kernel_names(run.program.frozen)
    assert sqnr(run_ort(graph, x), run(x)) > 100


@pytest.mark.parametrize("extreme", [False, True])
@pytest.mark.parametrize(("channels", "sizes", "pads"), [(64, (9, 10), (1, 1, 1, 1)), (200, (8, 12), (0, 2, 1, 0))])
def test_winograd_sums_codes_exactly(channels, sizes, pads, extreme):
    random = np.random.default_rng(0)
    x = random.integers(0, 3 if extreme else 256, (2, *sizes, channels)).astype(np.uint8)
    weight = random.integers(-128, -125 if extreme else 128, (3, 3, channels, 5)).astype(np.int8)
    found = jax.jit(WinogradSums(layout="channels_last", pads=pads))(x, weight, np.uint8(7), *exact_weights(weight))
    padded = np.pad(x, ((0, 0), pads[::2], pads[1::2], (0, 0)), constant_values=7).astype(np.int64) - 128
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    np.testing.assert_array_equal(found, np.einsum("nhwcij,ijco->nhwo", patches, weight.astype(np.int64)))


def test_silu_keeps_its_values_at_any_magnitude():
    builder, x = start()
    run = backends.compile(builder.build([builder.add(ops.Mul(), builder.add(ops.Sigmoid(), x), x)]), device="cpu")
    x = np.float32([-1e30, -1e4, *np.linspace(-30, 30, 601), 1e-20, 1e30])
    assert kernel_names(run.program) == ["TanhSilu"]
    np.testing.assert_allclose(run(x), x * scipy.special.expit(x.astype(float)), rtol=1e-6, atol=3e-6)


def test_a_tap_on_a_sigmoid_reaches_the_product_after_it():
    builder, x = start()
    graph = builder.build([builder.add(ops.Mul(), builder.add(ops.Sigmoid(), x, name="gate"), x, name="y")])
    program = backends.lower(graph, keep=["gate"], device="cpu")
    assert program.apply(program.params, {"x": np.float32([3])}, lambda *_: np.float32([2]))["y"] == 6


def test_a_chain_of_residual_sums_compiles_to_a_program_of_linear_size():
    def instructions(depth):
        builder, x = start(8)
        for _ in range(depth):
            branch = builder.add(ops.MatMul(), builder.add(ops.Relu(), x), normal(8, 8))
            x = round_trip(builder, builder.add(ops.Add(), x, branch), 0.1, np.uint8(128))
        program = backends.lower(builder.build([x]), device="cpu")
        lowered = jax.jit(program.apply).lower(program.params, {"x": normal(4, 8)})
        return lowered.compile(COMPILER_OPTIONS["cpu"]).as_text().count("\n")

    assert instructions(24) < 2.3 * instructions(12)


def quantized_layer(op, shape, weight, axis, zero_point, greatest=127, storage="int8"):
    builder, x = start(*shape)
    x = round_trip(builder, x, 4 / np.iinfo(zero_point.dtype).max, zero_point)
    bias = () if isinstance(op, ops.MatMul) else (normal(weight[axis]),)
    return builder.build(
        [builder.add(op, x, quantized_weight(builder, normal(*weight), axis, storage, greatest), *bias)]
    )


@pytest.mark.parametrize("code_type", ["int8", "bfloat16"])
@pytest.mark.parametrize(
    ("op", "shape", "weight", "axis"),
    [
        (ops.Conv(strides=(2, 2), **SAME), (64, 7, 7), (64, 64, 3, 3), 0),
        (ops.MatMul(), (5, 80), (80, 64), 1),
        (ops.Gemm(transB=True), (80,), (64, 80), 0),
    ],
    ids=["Conv", "MatMul", "Gemm"],
)
def test_products_of_codes_equal_float_products_at_every_width(monkeypatch, code_type, op, shape, weight, axis):
    monkeypatch.setattr(freezing, "fastest_code_type", lambda: code_type)
    x, keys = normal(16, *shape), set()
    widths = [
        (np.uint8(100), 127, "int8"),
        (np.int8(-3), 7, "int4"),
        (np.int16(0), 127, "int8"),
        (np.uint8(0), 999, "int16"),
    ]
    for zero_point, greatest, storage in widths:
        graph = quantized_layer(op, shape, weight, axis, zero_point, greatest, storage)
        run = backends.compile(graph, device="cpu")
        frozen = run.program.frozen
        (layer,) = (node for node in frozen.key.graph.nodes if node.op.name == "NarrowProduct")
        assert frozen.params[layer.inputs[-1]][0] == (zero_point.itemsize == 1 and greatest < 128)
        # Changed parameters take the plain kernels, after the same rounding of the input.
        assert sqnr(run.apply(jax.tree.map(np.asarray, run.params), x), run(x)) > 110
        keys.add(frozen.key)
    assert len(keys) == 1


def test_a_gpu_gets_plain_ops_with_channels_last_at_full_precision():
    graph, x = small_cnn(), normal(2, 3, 12, 12)
    code, params = translate(graph, graph.outputs, (), "gpu", integer=False)
    convolutions = [node.op for node in code.graph.nodes if isinstance(node.op, ops.Conv)]
    assert [(type(op), op.layout) for op in convolutions] == [(ops.Conv, "channels_last")] * 3
    run = jax.jit(code.apply)
    assert run.lower(params, {"x": x}).as_text().count("HIGHEST") == 2 * 4
    with jax.default_matmul_precision("tensorfloat32"):
        assert "HIGHEST" not in run.lower(params, {"x": x}).as_text()
    assert sqnr(run_ort(graph, x), run(params, {"x": x})["logits"]) > 110


@pytest.mark.parametrize(
    ("sizes", "kernel", "options"),
    [
        ((9,), (3,), {"strides": (2,), "pads": (1, 2)}),
        ((7, 8), (2, 3), {"strides": (2, 1), "dilations": (2, 1), "pads": (1, 0, 2, 1)}),
        ((7, 8), (3, 2), {"dilations": (1, 3)}),
        ((4, 5, 6), (2, 1, 3), {"strides": (1, 2, 2)}),
    ],
)
def test_patches_of_codes_equal_those_of_floats_also_under_vmap(sizes, kernel, options):
    codes = np.random.default_rng(0).integers(-128, 128, (3, 2, *sizes, 3), np.int8)
    window = ops.Conv(layout="channels_last", **options).window(codes.shape[1:], kernel)
    take = jax.jit(jax.vmap(lambda x: patches(x, window, 7)))
    np.testing.assert_array_equal(take(codes), take(codes.astype(np.float32)))
    np.testing.assert_array_equal(patches(codes[1], window, 7), take(codes)[1])
