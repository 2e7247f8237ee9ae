import jax
import jax.numpy as jnp
import numpy as np
import pytest
from onnx import helper, numpy_helper

import jgraph as jg
from jgraph import numerics
from tests.support import run_ort


def onnx_round_trip(x, scale, zero_point, **attributes):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["codes"], **attributes),
        helper.make_node("DequantizeLinear", ["codes", "scale", "zero"], ["y"], **attributes),
    ]
    ends = [[helper.make_tensor_value_info(name, 1, x.shape)] for name in "xy"]
    constants = [numpy_helper.from_array(scale, "scale"), numpy_helper.from_array(zero_point, "zero")]
    graph = helper.make_graph(nodes, "round_trip", *ends, constants)
    return run_ort(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), x, optimize=False
    )


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int4", "float8_e4m3fn"])
@pytest.mark.parametrize(("shape", "spread"), [((), {}), ((6,), {"axis": 0}), ((6, 3), {"axis": 1, "block_size": 16})])
def test_against_onnx_runtime(dtype, shape, spread):
    random = np.random.default_rng(0)
    scale = np.asarray(random.uniform(0.01, 0.1, shape), np.float32)
    zero_point = np.asarray(random.integers(0, 1 if "float" in dtype else 5, shape)).astype(dtype)
    # Half steps are ties, and the tails saturate.
    x = (np.rint(random.normal(size=(6, 40)) * 300) / 2).astype(np.float32) * scale.flat[0]
    expected = onnx_round_trip(x, scale, zero_point, **spread)

    def round_trip(x):
        return numerics.dequantize(numerics.quantize(x, scale, zero_point, **spread), scale, zero_point, **spread)

    np.testing.assert_array_equal(round_trip(x), expected)
    np.testing.assert_array_equal(jax.jit(round_trip)(x), expected)
    away_from_ties = x + scale.flat[0] / 7
    np.testing.assert_allclose(
        numerics.fake_quant(away_from_ties, scale, zero_point, **spread), round_trip(away_from_ties), rtol=1e-6
    )


def test_infinities_saturate():
    assert numerics.quantize(np.array([np.inf, -np.inf, 3e38]), 0.1, 3).tolist() == [255, 0, 255]


def test_the_gradient_passes_straight_through_until_clipped():
    gradient = jax.grad(lambda x: numerics.fake_quant(x, 0.5, 0, "uint8").sum())
    assert gradient(jnp.array([-0.1, 0, 0.3, 127.5, 128])).tolist() == [0, 1, 1, 1, 0]


def test_the_scales_gradient_is_that_of_learned_step_sizes():
    gradient = jax.vmap(jax.grad(lambda scale, x: numerics.fake_quant(x, scale, 0, "int8")), (None, 0))
    np.testing.assert_allclose(gradient(1.0, jnp.array([1.25, 1.75, 500, -500])), [-0.25, 0.25, 127, -128], atol=1e-6)


def test_an_empty_range_stands_for_zero_to_one():
    assert numerics.scale_and_zero_point(0, 0) == (np.float32(1 / 255), 0)


@pytest.mark.parametrize("bounds", [(1, 0), (0, np.inf), (np.nan, 1)])
def test_a_bad_range_is_refused(bounds):
    with pytest.raises(jg.Error, match="finite"):
        numerics.scale_and_zero_point(*bounds)
