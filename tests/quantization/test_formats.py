"""Recipes in narrow, dynamic and block formats, and with users' own methods."""

import numpy as np
import pytest

import jgraph as jg
from jgraph import ops
from jgraph.quantization.weights import scales
from jgraph.quantization.weights.rounding import round_compensated
from tests.quantization.models import chain, normal, run, uneven_network
from tests.support import run_ort, sqnr

X = normal(128, 64) * 0.3 + normal(128, 1, seed=1) + 1
WEIGHT = normal(64, 24, seed=2)
LAYER = chain((None, 64), (ops.Gemm(), WEIGHT))
NETWORK = chain((None, 64), (ops.Gemm(), WEIGHT / 8), (ops.Relu(),), (ops.Gemm(), normal(24, 8), normal(8)))


def quantized(graph, preset, data=X, ranges=None, **settings):
    return jg.quantize(graph, data, jg.Recipe(preset, floor=0, **settings), ranges=ranges)


@pytest.mark.parametrize("name", ["int3", "mxfp8", "mxfp4", "nvfp4", "nf4"])
def test_compensation_works_in_every_format_and_survives_a_file(name, tmp_path):
    nearest, compensated = quantized(LAYER, "w8", None, weights=name), quantized(LAYER, "w8", weights=name)
    assert sqnr(X @ WEIGHT, run(compensated, X)) > sqnr(X @ WEIGHT, run(nearest, X)) + 4
    jg.save(compensated, tmp_path / "model.safetensors")
    loaded = jg.load(tmp_path / "model.safetensors")
    weight = loaded.weights["n0"]
    assert weight.format.name == name == loaded.report.layers[0].weights.split()[0]
    assert weight.block_size == jg.Format.of(name).block_size
    np.testing.assert_allclose(jg.numerics.round_scale(weight.scale, name), weight.scale, rtol=1e-6)
    np.testing.assert_array_equal(run(loaded, X), run(compensated, X))


@pytest.mark.parametrize(
    ("name", "bits"), [("int2", 2 + 32 / 64), ("int3", 3 + 32 / 64), ("mxfp4", 4.25), ("nvfp4", 4.5), ("nf4", 4.5)]
)
def test_sizes_have_the_real_width(name, bits):
    result = quantized(LAYER, "w8", None, weights=name)
    assert result.weights["n0"].nbytes == bits * WEIGHT.size / 8
    assert result.nbytes == pytest.approx(bits * WEIGHT.size / 8, rel=0.02)


@pytest.mark.filterwarnings("ignore::jgraph.errors.AccuracyWarning")
@pytest.mark.parametrize(("name", "levels"), [("uint2", 4), ("uint4", 16), ("int6", 64)])
def test_narrow_activations_export_what_they_simulate(name, levels):
    result = quantized(NETWORK, "w8a8-fast", activations=name)
    assert {record.format for record in result.report.tensors} == {name}
    assert levels / 2 < len(np.unique(run(result, 2 * X, outputs=["n1"]))) <= levels
    assert sqnr(run(result, 2 * X), run_ort(result, 2 * X)) > 60


def test_finer_dynamic_scales_cope_with_loud_tokens_and_channels():
    x = X.copy()
    x[::2] *= 30
    x[:, 0] *= 10
    quiet = x[1::2] @ WEIGHT
    results = [quantized(LAYER, "w8", None, activations="int8", dynamic=per) for per in (True, "token", "block")]
    whole, token, block = (sqnr(quiet, run(result, x)[1::2]) for result in results)
    assert whole + 15 < token < block - 1
    assert results[1].report.layers[0].activations == "int8, dynamic per token"


def test_block_formats_of_activations_are_dynamic():
    result = quantized(LAYER, "w8", None, weights="mxfp4", activations="mxfp4")
    blocks = {"format": "mxfp4", "axis": 1, "block_size": 32}
    x = jg.numerics.fake_quant(X, *jg.numerics.fit_parameters(X, **blocks), **blocks)
    np.testing.assert_allclose(run(result, X), x @ result.weights["n0"].dequantize(), atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": "nf4"}, "nf4"),
        ({"weights": "mxfp4"}, "mxfp4"),
        ({"activations": "int8", "dynamic": "token"}, "per token"),
    ],
)
def test_what_no_runtime_has_is_refused_by_name(settings, message, tmp_path):
    with pytest.raises(jg.Error, match=message):
        jg.save(quantized(LAYER, "w8", None, **settings), tmp_path / "model.onnx")


def test_power_of_two_scales():
    result = quantized(NETWORK, "w8a8", scale_type="power_of_two", repair=False)
    found = [result.constants[node.inputs[1]] for node in result.nodes if isinstance(node.op, ops.Dequantize)]
    assert len(found) >= 5 and all((np.frexp(scale)[0] == 0.5).all() for scale in found)
    assert sqnr(run(NETWORK, X), run_ort(result, X)) > 25


@pytest.mark.filterwarnings("ignore::jgraph.errors.AccuracyWarning")
def test_a_users_observer():
    def up_to_the_median(seen):
        return 0, seen.quantile(0.5)

    (record,) = quantized(LAYER, "w8a8-fast", np.abs(X), observer=up_to_the_median).report.tensors
    assert (record.source, record.high) == ("up_to_the_median", pytest.approx(np.median(np.abs(X)), rel=0.1))


@pytest.mark.parametrize("data", [None, X])
def test_a_users_rounding(data):
    def down(layer):
        assert (layer.covariance is None) == (data is None)
        return np.floor(layer.steps)

    weight = quantized(LAYER, "w8", data, rounding=down).weights["n0"]
    np.testing.assert_array_equal(weight.codes, np.floor(WEIGHT / weight.scale).clip(-127, 127))


def test_the_built_in_rounding_has_the_same_interface():
    by_name, by_function = (quantized(LAYER, "w4", rounding=way) for way in ("compensated", round_compensated))
    np.testing.assert_array_equal(by_name.weights["n0"].dequantize(), by_function.weights["n0"].dequantize())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rounding": lambda layer: layer.steps[0]}, "finite steps of shape"),
        ({"rounding": lambda layer: layer.steps * np.nan}, "NaN"),
        ({"observer": lambda seen: 1}, "observer.*two numbers"),
    ],
)
def test_a_methods_mistake_is_named(settings, message):
    with pytest.raises(jg.Error, match=message):
        quantized(LAYER, "w8a8-fast", **settings)


def test_a_function_is_not_saved(tmp_path):
    with pytest.raises(jg.Error, match="Keep this recipe in Python"):
        jg.Recipe(rounding=round_compensated).save(tmp_path / "recipe.toml")


@pytest.mark.parametrize("preset", ["w8a8", "w8"])
def test_a_weights_range_by_name(preset):
    result = quantized(NETWORK, preset, ranges={NETWORK.node("n0").inputs[1]: (-0.25, 0.25)}, repair=False)
    weight = result.weights["n0"]
    assert np.abs(weight.dequantize()).max() == pytest.approx(0.25, abs=float(weight.scale.max()))
    assert weight.factors is None and not result.report.warnings


def test_equalization_factors_lead_back_to_the_sources_weights(tmp_path):
    graph = uneven_network(ops.Relu())
    jg.save(quantized(graph, "w8a8", normal(32, 3, 6, 6), repair=False), tmp_path / "model.safetensors")
    weights = jg.load(tmp_path / "model.safetensors").weights
    source = {name: graph.constants[graph.node(name).inputs[1]] for name in weights}
    assert min(sqnr(source[name], weight.dequantize()) for name, weight in weights.items()) < 10
    assert min(sqnr(source[name], weight.dequantize(original_units=True)) for name, weight in weights.items()) > 25


@pytest.mark.parametrize("settings", [{}, {"granularity": "channel"}, {"granularity": "tensor", "weights": "int8"}])
def test_a_large_layer_is_rounded_in_parts_with_the_same_result(settings, monkeypatch):
    whole = run(quantized(LAYER, "w4", **settings), X)
    monkeypatch.setattr(scales, "PART_SIZE", 64 * 5)
    assert sqnr(whole, run(quantized(LAYER, "w4", **settings), X)) > 100
