import numpy as np
import pytest

import jgraph as jg
from jgraph import ops
from jgraph.quantization.calibration import moments
from jgraph.quantization.calibration.measurements import Measurements
from jgraph.quantization.preparation import prepare
from jgraph.quantization.steps import ACTIVATION_STEPS, run_steps
from tests.quantization.models import add_input, chain, largest_pair, normal, run, start
from tests.support import sqnr


def correlated(count, *dims, seed=0):
    return normal(count, *dims, seed=seed) * 0.3 + normal(count, *(1,) * len(dims), seed=seed + 1) + 1


def gain(graph, dims, better, worse):
    x, unseen = correlated(256, *dims), correlated(64, *dims, seed=5)
    first, second = (sqnr(run(graph, unseen), run(jg.quantize(graph, x, recipe), unseen)) for recipe in (better, worse))
    return first - second


@pytest.mark.parametrize(
    ("dims", "op", "shape"),
    [
        ((32,), ops.Gemm(), (32, 16)),
        ((32,), ops.Gemm(transB=True), (16, 32)),
        ((3, 32), ops.MatMul(), (32, 16)),
        ((4, 9), ops.Conv(dilations=(2,), pads=(2, 1)), (16, 4, 3)),
        ((8, 5, 5), ops.Conv(group=2, strides=(2, 1), pads=(1,) * 4), (16, 4, 3, 2)),
        ((16, 5, 5), ops.Conv(group=16), (16, 1, 3, 3)),
        ((5, 5, 8), ops.Conv(group=2, layout="channels_last"), (3, 2, 4, 16)),
    ],
)
def test_compensation_beats_nearest_rounding(dims, op, shape):
    recipes = [jg.Recipe("w8", rounding=way) for way in ("compensated", "nearest")]
    assert gain(chain((None, *dims), (op, normal(*shape))), dims, *recipes) > 4


@pytest.mark.parametrize(
    "settings", [{}, {"weights": "uint4"}, {"symmetric_weights": True}, {"granularity": "channel"}]
)
def test_compensation_at_4_bits(settings):
    recipes = [jg.Recipe("w4", rounding=way, **settings) for way in ("compensated", "nearest")]
    assert gain(chain((None, 80), (ops.Gemm(), normal(80, 16))), (80,), *recipes) > 6


def test_compensation_with_one_scale():
    recipes = [jg.Recipe("w8", granularity="tensor", rounding=way) for way in ("compensated", "nearest")]
    assert gain(chain((None, 32), (ops.Gemm(), normal(32, 16))), (32,), *recipes) > 4


def test_wide_layers_are_compensated_in_blocks(monkeypatch):
    monkeypatch.setattr(moments, "WIDEST_BLOCK", 20)
    recipes = [jg.Recipe("w8", rounding=way) for way in ("compensated", "nearest")]
    assert gain(chain((None, 8, 4, 4), (ops.Conv(group=2), normal(6, 4, 3, 3))), (8, 4, 4), *recipes) > 4


def test_refinement_makes_up_for_earlier_layers():
    layers = [(ops.Gemm(), normal(8, 64)), (ops.Relu(),), (ops.Gemm(), normal(64, 64) / 8), (ops.Relu(),)]
    graph = chain((None, 8), *layers, (ops.Gemm(), normal(64, 8)))
    recipes = [jg.Recipe("w8", weights="int4", rounding=way) for way in ("refined", "compensated")]
    assert gain(graph, (8,), *recipes) > 1


def error_on_fitted_samples(graph, x):
    measurements = jg.Measurements(graph, x)
    fitted = x[measurements.fitted.numbers]
    return run(jg.quantize(graph, measurements, jg.Recipe("w8", weights="int4")), fitted) - run(graph, fitted)


def test_the_bias_takes_up_the_mean_error():
    graph, x = chain((None, 16), (ops.Gemm(), normal(16, 8))), normal(256, 16) + 3
    error = error_on_fitted_samples(graph, x)
    assert np.abs(error.mean(0)).max() < 1e-3 * error.std()


def test_a_products_bias_is_the_add_after_it():
    graph, x = chain((None, 5, 16), (ops.MatMul(), normal(16, 8)), (ops.Add(), normal(8))), normal(64, 5, 16) + 3
    error = error_on_fitted_samples(graph, x)
    assert np.abs(error.mean((0, 1))).max() < 1e-3 * error.std()


def test_weights_use_eight_bits_in_pairs_that_cannot_saturate():
    graph, x = chain((None, 64), (ops.Gemm(), normal(64, 32))), normal(64, 64)
    codes = jg.quantize(graph, x).weights["n0"].codes
    assert np.abs(codes).max() > 100
    assert largest_pair(codes, axis=0) <= 128


@pytest.mark.parametrize(
    ("data", "rules", "spared"),
    [(normal(64, 8), [], "loud"), (None, [], "small"), (normal(64, 8), [jg.Rule("loud", weights="int4")], "small")],
)
def test_the_layers_that_hurt_most_for_their_size_are_spared(data, rules, spared):
    builder = start(None, 8)
    weights = {"small": normal(8, 3), "loud": normal(8, 4) * 100, "large": normal(8, 40)}
    parts = [builder.add(ops.Gemm(), "x", weight, name=name) for name, weight in weights.items()]
    graph = builder.build([builder.add(ops.Concat(axis=1), *parts)])
    found = jg.quantize(graph, data, jg.Recipe("w8", rules, weights="int4", spare=0.1)).weights
    assert [name for name, weight in found.items() if weight.codes.dtype == np.int8] == [spared]


def test_padding_counts_little_in_a_covariance():
    builder, real = start(None, 32, 8), np.arange(32) < 4
    tokens = builder.add(ops.MatMul(), "x", normal(8, 32), name="layer")
    scores = builder.add(ops.Unsqueeze(axes=(1,)), tokens)
    masked = builder.add(ops.Add(), scores, add_input(builder, "mask", None, 1, 1, 32))
    graph = builder.build([builder.add(ops.Softmax(axis=-1), masked)])
    data = {"x": normal(32, 32, 8) / 8, "mask": np.tile(np.where(real, 0, -1e9), (32, 1, 1, 1))}
    measurements = Measurements(graph, data)
    plan = run_steps(prepare(graph, jg.Recipe("w8"), None), measurements, ACTIVATION_STEPS)
    found = measurements.watch.moments(plan, ["layer"])["layer"].moments
    assert 4 < found.count / len(measurements.fitted) < 6


def test_a_layer_that_reads_moved_codes_gets_its_bias_corrected():
    graph = chain((None, 2, 3, 3), (ops.Conv(), normal(4, 2, 1, 1)), (ops.Flatten(),), (ops.Gemm(), normal(36, 3)))
    plan = run_steps(prepare(graph, jg.Recipe(), None), Measurements(graph, normal(64, 2, 3, 3)))
    assert plan.sites["n1"].group == "n0"
    assert plan.corrections["n2"].for_input.any()
