import sys
from dataclasses import replace

import numpy as np
import pytest

import jgraph as jg
from jgraph import ops
from jgraph.analysis import ExportCheck, check_export
from jgraph.targets import LayerKernel
from tests.qdq import QdqBuilder, needs_x86


def quantized(scale=0.03):
    b = QdqBuilder()
    x = b.pair(b.x(4, 8, 6, 6))
    weight = b.weight(8, 8, 3, 3, dtype="int4", scale=0.03)
    y = b.add(ops.Relu(), b.add(ops.Conv(), x, weight, b.bias(x, weight, 8), name="conv"), name="absorbed")
    y = b.pair(b.add(ops.Tanh(), b.pair(y, scale, 0), name="tanh"), 0.004, 0)
    y = b.pair(b.add(ops.Conv(), y, b.floats(8, 8, 1, 1), name="float conv"))
    y = b.add(ops.MatMul(), b.dynamic(b.add(ops.Flatten(), y)), b.weight(128, 16, axis=1), name="dynamic")
    return b.build([b.add(ops.Gemm(True), b.pair(y, 0.1), b.weight(4, 16), name="dense", output="y")]), b.feed


@pytest.fixture
def saved(tmp_path):
    graph, feed = quantized()
    jg.save(graph, tmp_path / "model.onnx")
    return graph, tmp_path / "model.onnx", feed["x"]


@needs_x86
def test_reports_equality_kernels_reasons_and_speed(saved):
    graph, path, x = saved
    check = check_export(graph, path, np.concatenate([x, -x[:2]]), reference=graph)
    assert check.exact and check.samples == 6 and check.outputs["y"].largest == 0
    assert check.integer_layers == {"conv": "QLinearConv", "dynamic": "DynamicQuantizeMatMul", "dense": "QGemm"}
    assert check.float_layers == {
        "tanh": "the runtime has no integer Tanh",
        "float conv": "its weight is not quantized",
    }
    assert check.speedup == check.reference_seconds / check.seconds
    assert "bit for bit on 6 samples" in str(check) and "% of the multiply-adds" in str(check)
    # conv, float conv, dynamic and dense, for 4 samples
    assert check.integer_work == pytest.approx(1 - 128 * 8 / (128 * 72 + 128 * 8 + 128 * 16 + 16 * 4))
    assert [file.name for file in path.parent.iterdir()] == ["model.onnx"]


def test_measures_the_distance_to_another_file(saved):
    _, path, x = saved
    other = quantized(scale=0.05)[0]
    check = check_export(other, path, x, reference=path)
    own, theirs = (np.asarray(jg.compile(graph, integer=True)(x)) for graph in (other, saved[0]))
    assert not check.exact and "differs" in str(check)
    assert check.outputs["y"].largest == pytest.approx(np.abs(own - theirs).max(), rel=1e-3)
    assert check.outputs["y"].sqnr == pytest.approx(10 * np.log10(np.sum(own**2) / np.sum((own - theirs) ** 2)), 1e-3)


def test_refuses_what_it_cannot_check(saved, monkeypatch):
    graph, path, x = saved
    b = QdqBuilder()
    jg.save(b.build([b.add(ops.Relu(), b.x(4))]), other := path.with_name("other.onnx"))
    with pytest.raises(jg.Error, match="must be the same model"):
        check_export(graph, other, x)
    with pytest.raises(jg.Error, match=r"cannot load .*missing\.onnx"):
        check_export(graph, path.with_name("missing.onnx"), x)
    with pytest.raises(jg.Error, match="a graph and then its file"):
        check_export(path, graph, x)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(jg.Error, match="pip install onnxruntime"):
        check_export(graph, path, x)


def test_says_whether_a_difference_matters(tmp_path):
    b = QdqBuilder()
    graph = b.build([b.add(ops.MatMul(), b.x(64, 64), b.floats(64, 64))])
    x = b.feed["x"]
    fine, coarse = (jg.quantize(graph, None, jg.Recipe("w8", weights=name)) for name in ("int8", "int5"))
    jg.save(coarse, path := tmp_path / "model.onnx")
    assert check_export(fine, path, x).matters is None
    worse = check_export(fine, path, x, reference=graph)
    assert worse.matters and "That matters" in str(worse)
    jg.save(fine, path)
    better = check_export(coarse, path, x, reference=graph)
    assert better.matters is False and "does not matter" in str(better)
    assert better.outputs[graph.outputs[0]].file_sqnr > 40 > better.outputs[graph.outputs[0]].simulated_sqnr


def test_names_the_float_work_that_makes_a_file_slow():
    layers = (LayerKernel("a", "Conv", "QLinearConv", work=1), LayerKernel("b", "Conv", reason="it is odd", work=3))
    check = ExportCheck("runtime", 1, {}, layers, 1, seconds=2.0, reference_seconds=1.0)
    assert check.integer_work == 0.25 and "mostly because it is odd" in str(check)
    assert "mostly because" not in str(replace(check, seconds=0.5))
