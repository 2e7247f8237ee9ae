"""Saves above the size that one ONNX file can hold. The limit is lowered, so that small models reach it."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest

import jgraph as jg
from jgraph.formats.onnx import from_model, storage, to_model
from tests.formats.models import unary
from tests.ops.cases import real


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "LARGEST_MODEL_BYTES", 1000)
    return tmp_path / "model.onnx"


def save_another(path, rows=40):
    """Saves a model with new weights, and returns those."""
    weights = real(rows, 40)
    jg.save(from_model(unary("y = MatMul(x, w)", (2, rows), w=weights)[0]), path)
    return weights


def holds(path, weights):
    return np.array_equal(jg.load(path).constants["w"], weights)


@pytest.mark.parametrize("keep", [os.rename, shutil.copy])
def test_a_model_kept_under_another_name_keeps_its_weights(path, keep):
    first = save_another(path)
    keep(path, path.with_name("backup"))
    second = save_another(path)
    assert holds(path.with_name("backup"), first) and holds(path, second)


def test_saving_again_leaves_no_stale_weights(path):
    for _ in range(3):
        weights = save_another(path)
        assert holds(path, weights) and len(os.listdir(path.parent)) == 2
    save_another(path, rows=1)
    assert os.listdir(path.parent) == ["model.onnx"]


def test_an_interrupted_save_leaves_the_earlier_pair(path, monkeypatch):
    first = save_another(path)

    def interrupt(self, target):
        assert holds(path, first)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_another(path)
    assert holds(path, first) and sorted(os.listdir(path.parent)) == ["model.onnx", "model.onnx.data"]


def test_the_weights_are_as_private_as_the_model(path):
    path.touch(mode=0o600)
    save_another(path)
    assert {stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()} == {0o600}


def test_a_file_written_in_pieces_is_the_model(tmp_path):
    graph = from_model(unary("y = MatMul(x, w)", (2, 300), w=real(300, 40))[0])
    jg.save(graph, tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx") == to_model(graph)
