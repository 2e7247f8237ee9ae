import numpy as np
import pytest

import jgraph as jg
from jgraph import numerics, ops
from tests.quantization.models import chain, images, normal, residual_network, run


def observe(x, **options):
    return jg.calibrate(
        chain((None, *x.shape[1:]), (ops.Neg(),), (ops.Exp(),), (ops.Sign(),)), x.clip(-80, 80), **options
    )["x"]


def test_min_max_is_exact_for_every_tensor():
    graph, x = residual_network(), images(21)
    ranges = jg.calibrate(graph, x)
    for name, values in run(graph, x, outputs=list(ranges.own())).items():
        assert ranges[name] == pytest.approx((values.min(), values.max()), rel=1e-5, abs=1e-6)


def test_a_max_pool_is_forwarded_and_an_average_pool_is_measured():
    graph = chain((None, 2, 4, 4), (ops.MaxPool((2, 2)),), (ops.AveragePool((3, 3)),))
    ranges = jg.calibrate(graph, normal(8, 2, 4, 4))
    assert ranges["n0"] == ranges["x"]
    assert ranges["x"][0] < ranges["y"][0] < ranges["y"][1] < ranges["x"][1]
    ranges["x"] = (-1, 1)
    assert ranges["n0"] == (-1, 1)


def test_an_override_outlasts_refining():
    graph = chain((None, 2), (ops.Neg(),))
    ranges = jg.calibrate(graph, normal(4, 2)).override({"x": (0, 1)})
    refined = jg.calibrate(graph, np.array([[-50, 60]], np.float32), refine=ranges)
    assert (refined["x"], refined["y"]) == ((0, 1), (-60, 50))


def test_saving_and_loading(tmp_path):
    ranges = jg.static_ranges(residual_network(), {"x": (0, 1)})
    ranges.save(tmp_path / "ranges.json")
    loaded = jg.Ranges.load(tmp_path / "ranges.json")
    assert (dict(loaded), loaded.sources, loaded.forwarded) == (dict(ranges), ranges.sources, ranges.forwarded)
    (tmp_path / "ranges.json").write_text("[1]")
    with pytest.raises(jg.Error, match="cannot read ranges"):
        jg.Ranges.load(tmp_path / "ranges.json")


def test_a_mistyped_override_is_refused():
    with pytest.raises(jg.Error, match="'stem/relu'"):
        jg.static_ranges(residual_network())["stem/rleu"] = (0, 1)


@pytest.mark.parametrize("percentile", [99, 99.9, 99.99])
@pytest.mark.parametrize("shape", [(64, 500), (64, 32, 32, 16)], ids=["whole", "sampled"])
def test_percentiles_match_numpy(percentile, shape):
    x = np.random.default_rng(0).laplace(1, 1, shape).astype(np.float32)
    expected = np.percentile(x, [100 - percentile, percentile])
    assert observe(x, observer="percentile", percentile=percentile) == pytest.approx(expected, rel=0.06)


def test_mse_is_near_the_best_range():
    x = np.random.default_rng(0).laplace(0, 1, (256, 4096)).astype(np.float32)

    def error(low, high):
        parameters = numerics.scale_and_zero_point(low, high)
        return np.square(numerics.dequantize(numerics.quantize(x, *parameters), *parameters) - x).mean()

    assert (
        error(*observe(x, observer="mse"))
        < 1.05 * min(error(-end, end) for end in range(7, 14))
        < error(x.min(), x.max())
    )


def test_mse_keeps_pixels_exact():
    x = np.random.default_rng(0).integers(0, 256, (16, 512)).astype(np.float32)
    assert jg.calibrate(chain((None, 512), (ops.Neg(),)), x, observer="mse")["x"] == (0, 255)


def test_entropy_cuts_an_outlier_and_keeps_the_bulk():
    x = normal(64, 2048)
    x[0, 0] = 40
    low, high = observe(x, observer="entropy")
    assert low < -3
    assert 3 < high < 15
