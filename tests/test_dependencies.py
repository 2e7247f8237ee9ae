"""One short use of each dependency. CI also runs this file on the oldest versions that the project declares."""

import subprocess
import sys

import numpy as np
import pytest
from flax import nnx
from PIL import Image

import jgraph as jg
from tests.support import run_ort, sqnr

pytestmark = pytest.mark.exhaustive

X = np.random.default_rng(0).random((32, 8, 8, 3), np.float32)


class Net(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.fc = nnx.Conv(3, 4, (3, 3), rngs=rngs), nnx.Linear(256, 8, rngs=rngs)

    def __call__(self, x):
        return self.fc(nnx.relu(self.conv(x)).reshape(x.shape[0], -1))


@pytest.fixture(scope="module")
def graph():
    return jg.trace(Net(nnx.Rngs(0)), X[:1])


@pytest.mark.parametrize("recipe", ["w8a8", "w8a8-dynamic", "w8a16", "w4a8", "w4", "fp8"])
def test_each_kind_of_file_is_saved_run_and_loaded(graph, recipe, tmp_path):
    q = jg.quantize(graph, X, recipe)
    expected = jg.compile(q)(X)
    for suffix in (".safetensors", ".onnx"):
        jg.save(q, path := tmp_path / f"model{suffix}")
        assert sqnr(expected, jg.compile(jg.load(path))(X)) > 35
    assert sqnr(expected, run_ort(path, X)) > 35


def test_training_and_the_way_back_to_nnx(graph):
    trained = jg.finetune(jg.quantize(graph, X, "w8a8-fast"), X, reference=graph, steps=2)
    assert sqnr(jg.compile(graph)(X), jg.to_nnx(trained, trainable=True)(X)) > 25


def test_tables_plots_and_diagrams(graph):
    q = jg.quantize(graph, X, "w8a8-fast")
    assert "fc" in set(q.report.to_pandas("Layers")["layer"])
    assert jg.display.plot_error(jg.compare(q, X, reference=graph)).axes
    assert "<svg" in jg.display.to_svg(q)


def test_the_command_line_takes_photos_to_litert(graph, tmp_path):
    jg.save(graph, tmp_path / "model.onnx")
    (tmp_path / "photos").mkdir()
    for index, image in enumerate(X):
        Image.fromarray(np.uint8(image * 255)).save(tmp_path / "photos" / f"{index}.png")
    arguments = "quantize model.onnx --data photos --normalize imagenet -o model.tflite --report report.html"
    subprocess.run([sys.executable, "-m", "jgraph.cli", *arguments.split()], cwd=tmp_path, check=True)
    assert sqnr(jg.compile(graph)(X), jg.compile(jg.load(tmp_path / "model.tflite"))(X)) > 20
