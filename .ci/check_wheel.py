"""Builds the wheel in the given empty folder, checks its contents, and runs it with no extras outside the checkout."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime

import jgraph as jg
from jgraph import layers

ROOT = Path(__file__).resolve().parent.parent


def build(folder: Path) -> Path:
    # From a copy, since setuptools would also pack whatever an earlier build left in build/.
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]
    for name in tracked:
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / "source" / name, follow_symlinks=False)
    subprocess.check_call([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "./source"], cwd=folder)
    (wheel,) = folder.glob("jgraph-*.whl")
    expected = {name for name in tracked if name.startswith("jgraph/") and name != "jgraph/backends"}
    expected |= {f"jgraph/{name}" for name in tracked if name.startswith("backends/")}
    found = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert found == expected, f"the wheel lacks {sorted(expected - found)} and adds {sorted(found - expected)}"
    return wheel


def use(wheel: Path, folder: Path) -> None:
    venv.create(folder / "clean", with_pip=True)
    programs = folder / "clean" / "bin"
    subprocess.check_call([programs / "pip", "install", "-q", wheel])
    stream = jg.Stream((None, 8, 8, 3)) << layers.Conv(8, 3) << layers.Relu() << layers.Flatten() << layers.Dense(5)
    graph, samples = stream.build(), np.random.default_rng(0).normal(size=(64, 8, 8, 3)).astype(np.float32)
    jg.save(graph, folder / "model.onnx")
    np.save(folder / "samples.npy", samples)
    command = ["quantize", "model.onnx", "--data", "samples.npy", "-o", "int8.onnx", "--report", "report.html"]
    subprocess.check_call([programs / "jgraph", *command], cwd=folder, env=os.environ | {"XDG_CACHE_HOME": str(folder)})
    onnxruntime.disable_telemetry_events()
    (found,) = onnxruntime.InferenceSession(folder / "int8.onnx").run(None, {graph.inputs[0]: samples})
    expected = np.asarray(jg.compile(graph)(samples))
    assert 0 < np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)
    assert "<table>" in (folder / "report.html").read_text()


if __name__ == "__main__":
    scratch = Path(sys.argv[1]).resolve()
    use(build(scratch), scratch)
