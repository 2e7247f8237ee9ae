"""Fake-quant: ONNX Runtime's values, with gradients that pass straight through."""

import jax
import ml_dtypes
import numpy as np
import pytest

import jgraph as jg
from jgraph import backends, ops
from jgraph.ir import Descriptor, evaluate
from tests.backends.networks import compilations, kernel_names, normal, round_trip, small_cnn, start
from tests.support import run_ort, sqnr

SCALE, ZERO = np.float32(1 / 64), np.uint8(128)


def gradient(run, x):
    return np.asarray(jax.grad(lambda x: run(x).sum())(x))


@pytest.mark.parametrize("zero_point", [ZERO, np.int8(-5), np.int16(0), ml_dtypes.int4(1), ml_dtypes.float8_e4m3fn(0)])
def test_a_round_trip_equals_the_codes_and_passes_the_gradient_inside_the_range(zero_point):
    builder, x = start(40)
    graph = builder.build([round_trip(builder, x, SCALE, np.asarray(zero_point), "y")])
    run, x = backends.compile(graph), normal(3, 40) * 3
    np.testing.assert_array_equal(run(x), evaluate(graph, {"x": x})["y"])
    least, greatest = ((bound - float(zero_point)) * SCALE for bound in jg.Format.of(zero_point.dtype).bounds)
    np.testing.assert_array_equal(gradient(run, x), (x >= least) & (x <= greatest))


def test_the_gradient_passes_ops_that_move_codes():
    builder, x = start(2, 4, 4)
    codes = builder.add(ops.MaxPool(kernel_shape=(2, 2), strides=(2, 2)), builder.add(ops.Quantize(), x, SCALE, ZERO))
    halves = builder.add_node(ops.Split(axis=1, num_outputs=2), codes).outputs
    codes = builder.add(ops.Flatten(), builder.add(ops.Concat(axis=1), *halves[::-1]))
    graph = builder.build([builder.add(ops.Dequantize(), codes, SCALE, ZERO)])
    run, x = backends.compile(graph), normal(3, 2, 4, 4) / 2
    np.testing.assert_array_equal(run(x), run_ort(graph, x))
    assert gradient(run, x).sum() == 3 * 8


def test_the_gradient_passes_codes_that_are_cut_to_fewer_bits_and_widened():
    builder, x = start(40)
    codes = builder.add(ops.Clip(-8, 7), builder.add(ops.Quantize(), x, np.float32(1 / 8), np.int8(1)))
    y = builder.add(ops.Dequantize(), builder.add(ops.Cast("int16"), codes), np.float32(1 / 8), np.int16(1))
    graph, x = builder.build([y]), normal(3, 40)
    run = backends.compile(graph)
    np.testing.assert_array_equal(run(x), run_ort(graph, x, optimize=False))
    np.testing.assert_array_equal(gradient(run, x), (x > -9.5 / 8) & (x < 6.5 / 8))


def test_codes_can_be_read_with_other_parameters_and_returned():
    builder, x = start(6)
    codes = builder.add(ops.Quantize(), x, SCALE, ZERO, output="codes")
    graph = builder.build([builder.add(ops.Dequantize(), codes, 2 * SCALE, np.uint8(3), output="y"), codes])
    run, x = backends.compile(graph), normal(3, 6) / 2
    for name, value in run_ort(graph, x).items():
        np.testing.assert_array_equal(run(x)[name], value)
    assert (gradient(lambda x: run(x)["y"], x) == 2).all()


def test_dynamic_quantization_takes_the_whole_batch_and_passes_the_gradient():
    builder, x = start(50)
    graph = builder.build([builder.add(ops.Dequantize(), *builder.add_node(ops.DynamicQuantize(), x).outputs)])
    run, x = backends.compile(graph), normal(4, 50)
    np.testing.assert_allclose(run(x), run_ort(graph, x), atol=1e-6)
    assert gradient(run, x).mean() > 0.98


def test_rounding_again_after_a_mover_is_dropped_unless_a_tap_may_change_the_values():
    builder, x = start(2, 3)
    first = round_trip(builder, x, SCALE, ZERO)
    graph = builder.build([round_trip(builder, builder.add(ops.Flatten(), first), SCALE, ZERO, "y")])
    assert kernel_names(backends.lower(graph)).count("BoundedFakeQuant") == 1
    program = backends.lower(graph, keep=[first])
    y = program.apply(program.params, {"x": np.zeros((1, 2, 3), np.float32)}, lambda _, value, __: value + 0.7 * SCALE)
    assert (y["y"] == SCALE).all()


def test_a_scale_that_is_an_input_has_a_gradient():
    builder, x = start(1)
    scale = builder.input("scale", Descriptor((), "float32"))
    y = builder.add(ops.Dequantize(), builder.add(ops.Quantize(), x, scale, ZERO), scale, ZERO)
    run = backends.compile(builder.build([y]))
    slope = jax.grad(lambda scale: run({"x": np.float32([[0.3], [1000]]), "scale": scale}).sum())(np.float32(1))
    assert slope == pytest.approx((0 - 0.3) + 127)


def test_the_gradient_passes_codes_inside_a_branch():
    def branch(quantized):
        builder, x = start(6, name="inner")
        return builder.build([round_trip(builder, x, SCALE, ZERO) if quantized else builder.add(ops.Neg(), x)])

    builder, x = start(6)
    choice = builder.input("choice", Descriptor((), "bool"))
    run = backends.compile(builder.build([builder.add(ops.If(branch(True), branch(False)), choice, x)]))
    assert (gradient(lambda x: run({"x": x, "choice": True}), normal(2, 6) / 4) == 1).all()


def test_the_input_gradient_is_close_to_the_float_one_also_under_jit_and_vmap():
    # Rounding would move a maximum, and its gradient with it, to a neighbour now and then.
    graph, x = small_cnn(pool=ops.AveragePool), normal(16, 3, 12, 12)
    # A clipped value has no gradient, so the ranges come from samples that reach further.
    quantized = jg.quantize(graph, np.concatenate([x / 2, x * 1.5]), recipe="w8a8-fast")
    exact, run = backends.compile(graph), backends.compile(quantized)
    wanted, found = (jax.jit(jax.grad(lambda x, run: run(x).sum()))(x, each) for each in (exact, run))
    assert np.sum(wanted * found) / np.linalg.norm(wanted) / np.linalg.norm(found) > 0.98
    assert sqnr(found, jax.jit(jax.vmap(jax.grad(lambda x: run(x[None]).sum())))(x)) > 40


def test_new_ranges_weights_and_bit_widths_compile_nothing():
    x = normal(4, 3, 12, 12)

    def quantized(seed, reach, **formats):
        graph = small_cnn(seed, width=64)
        return jg.quantize(graph, ranges=jg.static_ranges(graph, {"x": (-reach, reach)}), recipe=jg.Recipe(**formats))

    graphs = [
        quantized(0, 3),
        quantized(0, 2),
        quantized(1, 3),
        quantized(0, 3, weights="int4"),
        quantized(0, 3, activations="uint16"),
    ]
    with compilations() as first:
        results = [backends.compile(graphs[0])(x)]
    with compilations() as later:
        results += [backends.compile(graph)(x) for graph in graphs[1:]]
    assert (len(first), len(later)) == (1, 0)
    assert len({np.asarray(result).tobytes() for result in results}) == len(graphs)
