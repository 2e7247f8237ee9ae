import functools

import jax
import numpy as np
import pytest

import jgraph as jg
from jgraph import ops
from jgraph.formats.onnx import to_model
from jgraph.quantization import PRESETS
from tests.quantization.models import (
    add_input,
    chain,
    images,
    normal,
    parameters,
    quantized_tensors,
    residual_network,
    run,
    start,
)
from tests.support import ort_op_types, run_ort, sqnr

X, UNSEEN = images(64), images(32, seed=7)


@pytest.fixture(scope="module")
def graph():
    return residual_network()


@pytest.fixture(scope="module")
def by_preset(graph):
    measurements = jg.Measurements(graph, X)
    return functools.cache(lambda preset: jg.quantize(graph, measurements, preset))


@pytest.fixture(scope="module")
def quantized(by_preset):
    return by_preset("w8a8")


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_exports_what_it_simulates(graph, by_preset, preset, tmp_path):
    result = by_preset(preset)
    simulated = run(result, UNSEEN)
    assert sqnr(run(graph, UNSEEN), simulated) > (20 if "4" in preset or preset == "fp8" else 30)
    # The runtime's weight-only kernel rounds its input, which only integer mode follows.
    exported = run(result, UNSEEN, integer=True) if preset in ("w8", "w4") else simulated
    assert sqnr(exported, run_ort(result, UNSEEN)) > 45
    assert result.nbytes < (0.25 if "4" in preset else 0.36) * graph.nbytes
    jg.save(result, tmp_path / "model.safetensors")
    loaded = jg.load(tmp_path / "model.safetensors")
    assert loaded.report == result.report
    np.testing.assert_array_equal(run(loaded, UNSEEN), simulated)


@pytest.mark.parametrize("preset", ["w8a8", "w4a8"])
def test_every_layer_runs_on_integer_kernels(by_preset, preset):
    kernels = ort_op_types(by_preset(preset))
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], kernels["QGemm"], kernels["QuantizeLinear"]) == (4, 1, 1, 1)


def test_folded_layers_keep_the_users_names(quantized):
    assert list(quantized.weights) == ["stem", "block/a", "block/b", "top", "fc"]
    assert quantized.weights["stem"].codes.shape == (3, 3, 3, 16)
    assert not {"BatchNormalization", "Relu"} & {node.op.name for node in quantized.nodes}
    assert not quantized.report.float_layers


def test_a_name_means_the_same_values_after_equalization(graph, quantized):
    assert "stem/relu" in {item.origin for item in quantized.report.rescaled}
    assert sqnr(*(run(each, X, outputs=["stem/relu"]) for each in (graph, quantized))) > 30


def test_the_same_inputs_give_the_same_file(graph, quantized):
    assert to_model(jg.quantize(graph, X)).SerializeToString() == to_model(quantized).SerializeToString()


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_the_input_gradient_is_close_to_float(graph, quantized, outer):
    def gradient(run):
        return outer(jax.grad(lambda x: run(x)[:, 0].sum()))(X[:8])

    exact, found = gradient(jg.compile(graph)), gradient(jg.compile(quantized))
    assert np.corrcoef(exact.ravel(), found.ravel())[0, 1] > 0.95
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(exact), rel=0.1)


def test_movers_share_their_inputs_parameters():
    graph = chain(
        (None, 2, 4, 4),
        (ops.Conv(), normal(4, 2, 1, 1)),
        (ops.MaxPool((2, 2)),),
        (ops.Transpose((0, 1, 3, 2)),),
        (ops.Flatten(),),
        (ops.Gemm(), normal(36, 3)),
    )
    result = jg.quantize(graph, normal(16, 2, 4, 4), "w8a8-fast")
    assert len({str(parameters(result, name)) for name in ("n0", "n1", "n2", "n3")}) == 1
    assert ort_op_types(result)["QuantizeLinear"] == 1


def test_a_concat_between_layers_takes_the_union_without_requantizing():
    builder = start(None, 2, 3, 3)
    parts = [builder.add(ops.Conv(), "x", normal(2, 2, 1, 1, seed=gain) * gain, name=f"c{gain}") for gain in (1, 2)]
    joined = builder.add(ops.Concat(1), *parts, name="joined")
    graph, x = builder.build([builder.add(ops.Conv(), joined, normal(2, 4, 1, 1))]), normal(16, 2, 3, 3)
    result = jg.quantize(graph, x, "w8a8-fast")
    values = run(graph, x, outputs=["joined"])
    assert parameters(result, "joined")[0] == pytest.approx(np.ptp(values) / 255)
    assert parameters(result, "c1") == parameters(result, "c2") == parameters(result, "joined")


def test_given_ranges_win(graph):
    result = jg.quantize(graph, X, jg.Recipe(repair=False), ranges={"stem/relu": (0, 2.55), "pool": (0, 5.1)})
    assert parameters(result, "stem/relu") == (np.float32(0.01), 0)
    assert parameters(result, "pool") == (np.float32(0.02), 0)


@pytest.mark.filterwarnings("ignore::jgraph.errors.AccuracyWarning")  # The range clips much.
def test_a_range_given_before_an_absorbed_relu_counts(graph):
    assert parameters(jg.quantize(graph, X, "w8a8-fast", ranges={"add": (-9, 2.55)}), "relu_1") == (np.float32(0.01), 0)


def test_a_range_that_goes_unused_is_reported(graph):
    assert "'fc' go unused" in jg.quantize(graph, X, "w8a8-fast", ranges={"fc": (0, 1)}).report.warnings[0]


def test_calibrated_ranges_need_no_data(graph, by_preset):
    result, expected = jg.quantize(graph, ranges=jg.calibrate(graph, X)), by_preset("w8a8-fast")
    assert result.nodes == expected.nodes
    for name, value in expected.constants.items():
        np.testing.assert_allclose(result.constants[name], value, rtol=1e-6, err_msg=name)


def test_rules_apply_in_order(graph):
    rules = [
        jg.Rule("block/*", weights="int4"),
        jg.Rule("block/b", weights="int6"),
        jg.Rule(op="Gemm", weights="float", activations="float"),
    ]
    result = jg.quantize(graph, X, jg.Recipe("w8a8-fast", rules))
    largest = {name: np.abs(weight.codes.astype(int)).max() for name, weight in result.weights.items()}
    assert largest == {"stem": 63, "block/a": 7, "block/b": 31, "top": 127}
    assert "recipe" in result.report.float_layers["fc"]
    assert sqnr(run(result, X), run_ort(result, X)) > 45


def test_a_target_with_vnni_takes_all_8_bits(graph):
    result = jg.quantize(graph, ranges=jg.static_ranges(graph), target="onnxruntime-vnni")
    assert np.abs(result.weights["stem"].codes).max() == 127


def test_attention_and_indices_stay_in_float():
    builder = start(None, None, dtype="int64")
    embedded = builder.add(ops.Gather(), normal(50, 16), "x", name="embed")
    normed = builder.add(ops.LayerNormalization(), embedded, np.geomspace(0.1, 10, 16).astype(np.float32), name="norm")
    q, k, v = (
        builder.add(ops.MatMul(), normed, normal(16, 16, seed=i) / 20, name=name) for i, name in enumerate("qkv")
    )
    scores = builder.add(ops.MatMul(), q, builder.add(ops.Transpose((0, 2, 1)), k), name="scores")
    masked = builder.add(ops.Add(), scores, add_input(builder, "mask", None, 1, None))
    mixed = builder.add(ops.MatMul(), builder.add(ops.Softmax(), masked, name="softmax"), v, name="mixed")
    graph = builder.build(
        [builder.add(ops.Add(), normed, builder.add(ops.MatMul(), mixed, normal(16, 16), name="out"))]
    )
    data = {"x": np.random.default_rng(0).integers(0, 50, (32, 6)), "mask": np.zeros((32, 1, 6), np.float32)}
    result = jg.quantize(graph, data, jg.Recipe(repair=False))
    assert {name.removesuffix("/equalized") for name in quantized_tensors(result)} == {"norm", "mixed"}
    assert list(result.weights) == ["embed", "q", "k", "v", "out"]
    assert {"norm", "scores", "softmax"} <= result.report.float_layers.keys()
    assert ort_op_types(result)["MatMulIntegerToFloat"] == 4
    assert sqnr(run(graph, data), run_ort(result, data)) > 28


def test_half_precision_keeps_its_interface():
    builder = start(None, 8, dtype="float16")
    graph = builder.build([builder.add(ops.Gemm(), "x", normal(8, 4).astype(np.float16))])
    x = normal(32, 8).astype(np.float16)
    y = run_ort(jg.quantize(graph, x, "w8a8-fast"), x)
    assert y.dtype == np.float16
    assert sqnr(run(graph, x), y) > 30


def test_a_shared_weight_is_stored_once():
    builder = start(None, 32)
    weight = builder.constant(normal(32, 32) / 6, "tied")
    graph = builder.build(
        [builder.add(ops.Gemm(), builder.add(ops.Relu(), builder.add(ops.Gemm(), "x", weight)), weight)]
    )
    result = jg.quantize(graph, x := normal(32, 32), jg.Recipe(repair=False))
    assert len(result.weights) == 2
    assert result.nbytes < 1500
    assert sqnr(run(graph, x), run_ort(result, x)) > 28


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no range for 'x'.*calibration data"),
        ({"data": X, "ranges": {"stem/rleu": (0, 1)}}, "'stem/relu'"),
        ({"data": X, "ranges": {"x": (1, 0)}}, "minimum first"),
        ({"data": X, "recipe": "w8a9"}, "no preset 'w8a9'"),
        ({"data": X, "recipe": jg.Recipe(rules=[jg.Rule("blok/a", weights="int4")])}, "matches no layer.*'block/a'"),
        ({"data": X, "recipe": jg.Recipe(rules=[jg.Rule(op="conv", weights="int4")])}, "matches no layer.*'Conv'"),
        ({"data": X, "recipe": jg.Recipe(rules=[jg.Rule(op="BatchNormalization", weights="int4")])}, "folded"),
    ],
)
def test_mistakes_are_named(graph, options, message):
    with pytest.raises(jg.Error, match=message):
        jg.quantize(graph, **options)


def test_quantizing_twice_is_refused(quantized):
    with pytest.raises(jg.Error, match="quantized already"):
        jg.quantize(quantized, X)


def test_ranges_reach_the_ends_of_a_half_precision_model():
    builder, x = start(None, 8, dtype="float16"), normal(16, 8).astype(np.float16)
    y = builder.add(ops.Gemm(), "x", normal(8, 4).astype(np.float16))
    graph = builder.build([builder.add(ops.Sigmoid(), y, output="y")])
    for ranges in (jg.calibrate(graph, x), jg.static_ranges(graph)):
        quantized = jg.quantize(graph, ranges=ranges.override({"x": (-5.1, 5.1)}))
        assert parameters(quantized, "x/float32")[0] == pytest.approx(0.04)
        assert not quantized.report.warnings
        np.testing.assert_allclose(run_ort(quantized, x), run(graph, x), atol=0.06)
