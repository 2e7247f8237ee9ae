import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import jgraph as jg
from jgraph import cli
from jgraph.cli.options import DataOptions
from jgraph.data import Preprocessing
from jgraph.layers import Conv, Dense, Flatten, Relu
from tests.support import run_ort, sqnr

PIXELS = np.random.default_rng(0).integers(0, 256, (16, 8, 8, 3), np.uint8)
X = PIXELS.astype(np.float32) / 255
NAME = "[red]<script>\x1b[2J"
GRAPH = (jg.Stream((None, 8, 8, 3)) << Conv(4, 3) << Relu() << Flatten() << Dense(6, name=NAME)).build()


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jg.save(GRAPH, "model.onnx")
    np.save("x.npy", X)
    Path("photos").mkdir()
    labels = run_ort("model.onnx", X).argmax(1)
    for index, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(f"photos/{index:02}.png")
    Path("photos/labels.csv").write_text("".join(f"{index:02}.png,{label}\n" for index, label in enumerate(labels)))


@pytest.fixture
def jgraph(capsys):
    def run(line, status=0):
        with pytest.raises(SystemExit) as stop:
            cli.run(line.split())
        out, err = capsys.readouterr()
        assert stop.value.code == status, err
        assert "\x1b" not in out + err
        return err if status else out

    return run


def test_quantize_then_inspect_and_evaluate(jgraph):
    summary = jgraph("quantize model.onnx --data photos --normalize 0..1 -o int8.onnx --report report.html")
    measured = sqnr(run_ort("model.onnx", X), run_ort("int8.onnx", X))
    assert measured > 25
    assert float(re.search(r"SQNR of .* ([\d.]+) dB", summary)[1]) == pytest.approx(measured, abs=0.1)
    assert "ONNX Runtime" in summary
    assert "Wrote int8.onnx" in summary
    assert "<script>" not in Path("report.html").read_text(encoding="utf-8")
    assert "Recipe w8a8" in jgraph("inspect int8.onnx")
    assert r"[red]<script>\x1b[2J" in jgraph("inspect int8.onnx --nodes --diagram graph.dot")
    assert Path("graph.dot").read_text(encoding="utf-8").startswith("digraph")
    # The written file knows its preprocessing.
    scores = jgraph("evaluate int8.onnx --data photos --reference model.onnx")
    assert "integer mode" in scores
    assert re.search(r"top-1 +[\d.]+% +100.00%", scores)
    assert "fake-quant" in jgraph("evaluate int8.onnx --data x.npy --fake-quant")


def test_a_weight_only_recipe_needs_no_data(jgraph):
    jgraph("quantize model.onnx --recipe w8 -o small.safetensors")
    assert jg.load("small.safetensors").weights[NAME].codes.dtype == np.int8


def test_sensitivity(jgraph):
    assert "more rows" in jgraph("sensitivity model.onnx --data x.npy --top 2")


def test_demo(jgraph):
    summary = jgraph("demo -o demo")
    images, labels = np.load("demo/test.npz").values()
    accuracy = np.mean(run_ort("demo/digits.int8.onnx", images).argmax(1) == labels)
    assert accuracy > 0.96
    assert re.search(rf"top-1 +{accuracy:.2%}", summary)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize model.onnx --data x.npy -o model.onnx", "model.onnx"),
        ("quantize model.onnx --data x.npy -o missing/out.onnx", "missing"),
        ("quantize model.onnx --data x.npy -o out.tflite", ".onnx"),
        ("quantize model.onnx --data x.npy -o out.onnx --report model.onnx", "model.onnx"),
        ("quantize model.onnx --data x.npy -o out.onnx --report x.npy", "x.npy"),
        ("quantize model.onnx --data x.npy -o out.onnx --report out.onnx", "out.onnx"),
        ("quantize model.onnx --data x.npy -o out.onnx --recipe w8a9", "w8a8"),
        ("quantize model.onnx --data x.npy -o out.onnx --validation none.npy", "none.npy"),
        ("quantize model.onnx --data x.npy -o out.onnx --mean 0.5", "--mean is for a folder"),
        ("quantize model.onnx --data photos -o out.onnx", "--normalize"),
        ("quantize model.onnx --data photos -o out.onnx --mean 123,117,104", "--scale 1"),
        ("quantize x.npy --data x.npy -o out.onnx", "x.npy"),
        ("inspect none.onnx", "none.onnx"),
        ("inspect zoo:resnet81", "resnet18"),
        ("evaluate model.onnx --data model.onnx", ".npy"),
    ],
)
def test_mistakes_are_refused_before_the_work_and_change_nothing(line, message, jgraph, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}

    monkeypatch.setitem(vars(jg), "quantize", None)
    before = contents()
    error = jgraph(line, status=1)
    assert re.fullmatch(r"error: .*\n", error)
    assert message in error
    assert contents() == before


def test_image_options_go_over_the_models_own():
    stored = jg.GraphBuilder(metadata=Preprocessing.imagenet(resize=256).to_metadata())
    assert DataOptions(resize=227).preprocessing(stored) == Preprocessing.imagenet(resize=227)
    options = DataOptions(normalize="-1..1", stretch=True, size="4x6", color="bgr")
    assert options.preprocessing(stored) == Preprocessing((4, 6), mean=0.5, std=0.5, stretch=True, color="bgr")


def test_help_does_not_import_jax():
    program = [sys.executable, "-X", "importtime", "-m", "jgraph.cli", "quantize", "--help"]
    result = subprocess.run(program, capture_output=True, text=True, check=True, env=cache_in("cache"))
    assert "--recipe" in result.stdout
    assert not re.search(r"\| +(jax|numpy)$", result.stderr, re.MULTILINE)


def test_a_second_run_finds_its_program_compiled():
    program = [sys.executable, "-m", "jgraph.cli", "evaluate", "model.onnx", "--data", "x.npy"]
    settings = cache_in("cache") | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_LOG_COMPILES": "1"}
    logs = [subprocess.run(program, capture_output=True, text=True, check=True, env=settings).stderr for _ in range(2)]
    assert ["compilation cache hit" in log for log in logs] == [False, True]


def cache_in(folder):
    kept = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    return kept | {"XDG_CACHE_HOME": str(Path(folder).resolve())}
