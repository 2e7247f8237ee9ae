"""Files that version 0.1.0 saved. outputs.npz holds inputs, and what that version computed from them by recipe."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import jgraph as jg
from jgraph.formats.onnx import to_model
from tests.support import run_ort, sqnr

FOLDER = Path(__file__).parent / "released"


@pytest.mark.parametrize("path", sorted(FOLDER.glob("w*")), ids=lambda path: path.name)
def test_a_released_file_opens_whole(path):
    graph, stored = jg.load(path), dict(np.load(FOLDER / "outputs.npz"))
    inputs, expected = {name: stored[name] for name in graph.inputs}, stored[path.stem]
    assert graph.weights.keys() >= {"conv", "mix", "table", "head"} and graph.metadata["labels"] == "a, b"
    assert graph.report.recipe == path.stem and graph.report.layers and graph.descriptor("y").dims == ("batch", 4)
    assert sqnr(expected, jg.compile(graph)(inputs)) > 100
    saved = to_model(graph)
    onnx.checker.check_model(saved, full_check=True)
    assert not saved.functions and sqnr(jg.compile(graph, integer=True)(inputs), run_ort(saved, inputs)) > 100
