"""Each format against its specification, written out in plain NumPy, and against Qwix."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from qwix._src.core import qarray
from scipy.stats import norm

import jgraph as jg
from jgraph import numerics, ops
from jgraph.numerics import Format
from jgraph.numerics.formats import NF4_VALUES

NAMES = ["int2", "uint5", "uint16", "float8_e5m2", "mxfp8", "mxfp4", "nvfp4", "nf4"]
RANDOM = np.random.default_rng(0)
X = (RANDOM.standard_t(4, (16, 128)) * np.exp(RANDOM.normal(size=(16, 1)))).astype(np.float32)

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# Subnormals, then 15 exponents with 3 bits of fraction. The very last pattern is NaN.
E4M3 = np.concatenate([np.arange(8) / 8 * 2.0**-6, *((1 + np.arange(8) / 8) * 2.0**e for e in range(-6, 9))])[:-1]


def nearest(x, magnitudes):
    return np.sign(x) * magnitudes[np.abs(np.abs(x)[..., None] - magnitudes).argmin(-1)]


def rounded(x, name):
    blocks = {"axis": 1, "block_size": Format.of(name).block_size or 32}
    return numerics.fake_quant(x, *numerics.fit_parameters(x, name, **blocks), name, **blocks)


@pytest.mark.parametrize(("name", "values", "largest_exponent"), [("mxfp4", E2M1, 2), ("mxfp8", E4M3, 8)])
def test_mx_follows_its_specification(name, values, largest_exponent):
    blocks = X.reshape(-1, 32).astype(np.float64)
    scale = 2 ** (np.floor(np.log2(np.abs(blocks).max(1, keepdims=True))) - largest_exponent)
    np.testing.assert_array_equal(rounded(X, name), (nearest(blocks / scale, values) * scale).reshape(X.shape))


def test_nvfp4_has_float8_scales_under_one_for_the_tensor():
    blocks = X.reshape(-1, 16).astype(np.float64)
    tensor_scale = np.abs(X).max() / (6 * 448)
    scale = nearest(np.abs(blocks).max(1, keepdims=True) / 6 / tensor_scale, E4M3) * tensor_scale
    np.testing.assert_allclose(rounded(X, "nvfp4"), (nearest(blocks / scale, E2M1) * scale).reshape(X.shape), rtol=1e-6)


def test_a_block_of_zeros_does_not_coarsen_nvfp4():
    x = X * 1e-8
    x[0] = 0
    np.testing.assert_allclose(rounded(x, "nvfp4")[1:], rounded(x[1:], "nvfp4"), rtol=1e-6)


def test_nf4_has_the_quantiles_of_a_normal_distribution():
    edge = 1 - (1 / 32 + 1 / 30) / 2
    quantiles = np.sort([*norm.ppf(np.linspace(edge, 0.5, 9)), *-norm.ppf(np.linspace(edge, 0.5, 8)[:-1])])
    np.testing.assert_allclose(NF4_VALUES, quantiles / quantiles.max(), atol=1e-6)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4", "nf4"])
def test_the_same_scales_give_qwixs_values(name):
    size = Format.of(name).block_size
    theirs = qarray.quantize(
        jnp.asarray(X), qarray.HowToQuantize(qtype=name, channelwise_axes=(0,), tiled_axes={1: size})
    )
    ours = numerics.fake_quant(X, theirs.scale, 0, name, axis=1, block_size=size)
    np.testing.assert_allclose(ours, qarray.dequantize(theirs), rtol=1e-6)
    # Qwix clips MX blocks a little less than the specification, and its NVFP4 has no scale for the tensor.
    same = np.isclose(numerics.fit_parameters(X, name, axis=1, block_size=size)[0], theirs.scale, rtol=1e-6).mean()
    assert same >= {"mxfp8": 0.75, "mxfp4": 0.75, "nvfp4": 0, "nf4": 1}[name]


@pytest.mark.parametrize("name", NAMES)
def test_every_format_gives_the_same_in_numpy_and_under_jit(name):
    x, blocks = X[:, :70], {"axis": 1, "block_size": 32}
    scale, zero_point = numerics.fit_parameters(x, name, **blocks)
    codes = numerics.quantize(x, scale, zero_point, name, **blocks)
    expected = numerics.dequantize(codes, scale, zero_point, name, **blocks)
    assert isinstance(expected, np.ndarray)
    assert len(np.unique(codes.astype(np.float32))) <= 2 ** Format.of(name).bits

    @jax.jit
    def jitted(x):
        parameters = numerics.fit_parameters(x, name, **blocks)
        codes = numerics.quantize(x, *parameters, name, **blocks)
        gradient = jax.grad(lambda x: numerics.fake_quant(x, *parameters, name, **blocks).sum())(x / 2)
        fake = numerics.fake_quant(x, *parameters, name, **blocks)
        return numerics.dequantize(codes, *parameters, name, **blocks), fake, gradient

    *results, gradient = jitted(x)
    for result in results:
        # At 16 bits, a float32 scale that differs in its last bit moves a few ties.
        assert np.isclose(result, expected, rtol=1e-5, atol=1e-7).mean() > (0.99 if name == "uint16" else 0.9999)
    assert np.isclose(gradient, 1).mean() > 0.97


@pytest.mark.parametrize("symmetric", [False, True])
def test_power_of_two_scales_cover_the_range(symmetric):
    format = Format("int8", symmetric, scale_type="power_of_two")
    scale, zero_point = numerics.fit_parameters(X, format, axis=0)
    assert (np.frexp(scale)[0] == 0.5).all()
    assert (scale < 2 * numerics.fit_parameters(X, replace(format, scale_type="float32"), axis=0)[0]).all()
    assert (np.abs(numerics.fake_quant(X, scale, zero_point, format, axis=0) - X) <= scale[:, None] / 2).all()


def test_a_rounded_scale_can_be_learned():
    assert jax.value_and_grad(lambda scale: numerics.round_scale(scale, "mxfp4"))(0.3) == (0.25, 1)


@pytest.mark.parametrize(
    ("per", "shape"), [("tensor", (1, -1)), ("sample", (4, -1)), ("token", (16, -1)), ("block", (-1, 32))]
)
def test_dynamic_scales(per, shape):
    groups = X.reshape(shape)
    step = np.abs(groups).max(1, keepdims=True) / 7
    found = ops.DynamicFakeQuant("int4", symmetric=True, per=per)(X.reshape(4, 4, 128))
    np.testing.assert_allclose(np.reshape(found, shape), np.rint(groups / step) * step, rtol=1e-5)


def test_an_unknown_format_is_named():
    with pytest.raises(jg.Error, match=r"'mxfp5' is not.*mxfp4"):
        numerics.fake_quant(X, 1.0, 0, "mxfp5")
