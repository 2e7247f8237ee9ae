from dataclasses import replace
from pathlib import Path

import pytest

import jgraph as jg
from jgraph.analysis import Evaluation, ExportCheck, Score
from jgraph.analysis.export_results import Distance
from jgraph.cli.summary import Summary
from jgraph.cli.wording import with_option_names
from jgraph.ir.report import Check, OutputRecord, Repairs, Report
from jgraph.targets import LayerKernel

GRAPH = (jg.Stream((None, 4)) << jg.layers.Relu()).build()
REPORT = Report("w8a8", "onnxruntime", (), (), check=Check(16, True, 20, (OutputRecord("y", "ok", 30),)))
EVALUATION = Evaluation(128, "integer", {}, 0.99, {"y": 30}, 1, 4, measure="top-1", output="y")
LAYERS = (LayerKernel("a", "Conv", "QLinearConv", work=9), LayerKernel("b", "Conv", reason="it is odd", work=1))
CHECK = ExportCheck("Runtime 1", 16, {"y": Distance(1, 0, float("inf"))}, LAYERS, 16, 0.655, 1.31)


def summary(report=REPORT, evaluation=EVALUATION, check=CHECK):
    graph = replace(GRAPH, report=report)
    return Summary(graph, GRAPH, Path("out.onnx"), 20, 4000, True, True, evaluation, 1000, check=check).to_text()


def text(**parts):
    return " ".join(summary(**parts).split())


def test_a_good_file():
    assert text().startswith("Ready to ship: it is close to the float model, 4.0× smaller and 2.0× as fast.")
    assert "655 ms against 1.31 s" in text()
    assert "90% of the multiply-adds" in text()


@pytest.mark.parametrize(
    ("parts", "cause", "option"),
    [
        ({}, "and gain little from integers", "--target openvino"),
        ({"check": replace(CHECK, seconds=2, lacks_vnni=True)}, "lacks AVX-512 VNNI", "Time the file on the device"),
        ({"report": replace(REPORT, recipe="w8a16")}, "no fast kernels for w8a16", "--recipe w8a8"),
        ({"report": replace(REPORT, repairs=Repairs(("a",), (), 3, 1.8, 0))}, "repairs cost the speed", "--floor"),
        ({"check": replace(CHECK, seconds=2, layers=LAYERS[1:])}, "it is odd", "--recipe w8"),
    ],
)
def test_a_slow_file_says_why_and_what_would_do_better(parts, cause, option):
    found = text(**{"check": replace(CHECK, seconds=2)} | parts)
    assert "no faster than the float model" in found
    assert cause in found
    assert option in found


@pytest.mark.parametrize(
    ("shipped", "meaning", "verdict"), [(29.9, "does not matter", "Ready"), (9, "That matters", "Test it")]
)
def test_a_difference_from_the_simulation_is_weighed_against_the_quantization_error(shipped, meaning, verdict):
    found = text(check=replace(CHECK, outputs={"y": Distance(0.5, 1, 25, 30, shipped)}))
    assert found.startswith(verdict)
    assert meaning in found


@pytest.mark.parametrize(
    "scores",
    [{"top-1": Score(0.7, 0.8, (-0.12, -0.08))}, {"perplexity": Score(40, 30, (8, 12))}, {"AP50": Score(0.6)}],
)
def test_a_loss_in_the_fitting_measure_decides_even_above_the_floor(scores):
    assert text(evaluation=replace(EVALUATION, scores=scores)).startswith("Test it before you ship")


def test_validation_samples_that_calibration_did_not_cover_decide_too():
    evaluation = replace(EVALUATION, measure="sqnr", agreement=None, sqnr={"y": 9})
    assert text(evaluation=evaluation).startswith("Test it before you ship: on unseen samples")


def test_any_model_gets_at_most_twenty_lines_of_a_narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    outputs = tuple(OutputRecord(f"present.{number}" * 9, "under the floor", 10, 0.5) for number in range(60))
    report = replace(REPORT, check=Check(2, False, 20, outputs), warnings=("a long warning " * 40,) * 9)
    evaluation = replace(EVALUATION, remarks=("a remark " * 50,))
    lines = summary(report, evaluation, replace(CHECK, outputs={"y": Distance(0.5, 1, 31)})).splitlines()
    assert len(lines) < 20
    assert max(map(len, lines)) < 80
    assert {"Accuracy", "Size", "Speed", "Next"} <= {line.partition(" ")[0] for line in lines}


def test_advice_names_options():
    assert with_option_names("See jg.sensitivity, or cut 'a outputs=b' with outputs=.") == (
        "See jgraph sensitivity, or cut 'a outputs=b' with --cut-at."
    )
