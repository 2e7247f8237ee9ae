"""The `openvino` target beside NNCF, both in OpenVINO: the logits' SQNR on every third validation photo, and speed.

python -m benchmarks.openvino_files [MODEL ...] [--keep FOLDER] [--samples N]
"""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np

import jgraph as jg
from benchmarks.accuracy import CALIBRATION_SAMPLES, calibration_inputs, sqnr
from benchmarks.common import MOBILE, alternate, model_path, photos
from benchmarks.quantizers import run_quantizer
from jgraph.backends.openvino.session import OpenVinoSession


def make_files(model: str, folder: Path) -> dict[str, Path]:
    """The float file and both quantized ones. Those that are already in the folder are used again."""
    files = {name: folder / f"{model} {name}.onnx" for name in ("nncf", "jgraph")}
    if not files["nncf"].exists():
        run_quantizer("nncf", model_path(model), functools.partial(calibration_inputs, model), files["nncf"])
    if not files["jgraph"].exists():
        data = photos("calibration", CALIBRATION_SAMPLES)[0]
        jg.save(jg.quantize(jg.load(model_path(model)), data, target="openvino"), files["jgraph"])
    return {"float": model_path(model), **files}


def compare(model: str, folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
    graph = jg.load(model_path(model))
    sessions = {name: OpenVinoSession(file, graph) for name, file in make_files(model, folder).items()}
    logits = {
        name: np.concatenate([session.run({"x": image[None]})[session.outputs[0]] for image in images])
        for name, session in sessions.items()
    }
    times = alternate({name: functools.partial(each.run, {"x": images[:1]}) for name, each in sessions.items()})
    for name, found in logits.items():
        print(
            f"| {model} | {name} | {np.mean(found.argmax(1) == labels):.1%} | {sqnr(logits['float'], found):.1f} | "
            f"{times['float'] / times[name]:.2f}× | {times['nncf'] / times[name]:.2f}× |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", *MOBILE])
    parser.add_argument("--keep", type=Path, help="a folder to keep the quantized files in")
    parser.add_argument("--samples", type=int, default=400, help="how many photos to score on")
    arguments = parser.parse_args()
    images, labels = (values[::3] for values in photos("validation", 3 * arguments.samples))
    print("| Model | File | Top-1 | SQNR dB | Speed over float, batch 1 | Speed over NNCF's |")
    with tempfile.TemporaryDirectory() as scratch:
        for model in arguments.models:
            compare(model, arguments.keep or Path(scratch), images, labels)


if __name__ == "__main__":
    main()
