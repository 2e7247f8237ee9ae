"""The exported files' accuracy and speed in ONNX Runtime beside the peers', and what quantizing costs.

python -m benchmarks.accuracy [MODEL ...] [--quantizers "jgraph w4a8" "ort minmax" ...] [--samples N]
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import MODELS, alternate, model_path, photos, session
from benchmarks.quantizers import Inputs, in_batches, run_quantizer

CALIBRATION_SAMPLES = 128
IMAGE_QUANTIZERS = ("ort minmax", "ort percentile", "nncf", "jgraph")
TEXT_QUANTIZERS = ("ort dynamic", "nncf", "jgraph")


def samples(model: str, calibration: bool, count: int | None) -> tuple[Inputs, np.ndarray]:
    if model == "distilbert_sst2":
        from benchmarks.text import sst2

        return sst2("train" if calibration else "dev", count)
    x, labels = photos("calibration" if calibration else "validation", count)
    return {"x": x}, labels


def calibration_inputs(model: str) -> Inputs:
    return samples(model, True, CALIBRATION_SAMPLES)[0]


def predict(runner: Any, inputs: Inputs) -> np.ndarray:
    return np.concatenate([runner.run(None, batch)[0] for batch in in_batches(inputs)])


def sqnr(reference: np.ndarray, found: np.ndarray) -> float:
    noise = np.square(found - reference, dtype=np.float64).sum()
    return float(10 * np.log10(np.square(reference, dtype=np.float64).sum() / noise)) if noise else np.inf


def compare(model: str, quantizers: list[str], inputs: Inputs, labels: np.ndarray, scratch: Path) -> None:
    """Prints a row for each quantizer. Speed is a ratio to the first one's."""
    files = {name: scratch / f"{model} {name}.onnx" for name in quantizers}
    load = functools.partial(calibration_inputs, model)
    costs = {name: run_quantizer(name, model_path(model), load, file) for name, file in files.items()}
    runners = {name: session(file) for name, file in ({"float": model_path(model)} | files).items()}
    logits = {name: predict(runner, inputs) for name, runner in runners.items()}
    batch = next(in_batches(inputs))
    times = alternate({name: functools.partial(runner.run, None, batch) for name, runner in runners.items()})
    for name, found in logits.items():
        row = f"| {model} | {name} | {np.mean(found.argmax(1) == labels):.1%} | "
        if name in files:
            precise = session(files[name], {"session.x64quantprecision": "1"}).run(None, batch)[0]
            row += (
                f"{np.mean(found.argmax(1) == logits['float'].argmax(1)):.1%} | {sqnr(logits['float'], found):.1f} | "
                f"{times[quantizers[0]] / times[name]:.2f}× | "
                f"{files[name].stat().st_size / model_path(model).stat().st_size:.3f}× | "
                f"{costs[name].seconds:.1f} | {costs[name].peak_gigabytes:.1f} | "
                f"{'same' if np.array_equal(precise, found[: len(precise)]) else 'differs'} |"
            )
        else:
            one_pass = times[name] * CALIBRATION_SAMPLES / len(next(iter(batch.values())))
            row += f"| | {times[quantizers[0]] / times[name]:.2f}× | | {one_pass:.1f} a pass | | |"
        print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--quantizers", nargs="+")
    parser.add_argument("--samples", type=int, help="how many samples to score on; all by default")
    parser.add_argument("--keep", type=Path, help="a folder to keep the quantized files in")
    arguments = parser.parse_args()
    print("| Model | Quantizer | Top-1 | Agreement | SQNR dB | Speed | Size | Seconds | Peak GB | x64quantprecision |")
    scoring = functools.cache(lambda kind: samples(kind, False, arguments.samples))
    with tempfile.TemporaryDirectory() as scratch:
        for model in arguments.models:
            is_text = model == "distilbert_sst2"
            quantizers = arguments.quantizers or list(TEXT_QUANTIZERS if is_text else IMAGE_QUANTIZERS)
            compare(model, quantizers, *scoring(model if is_text else "photos"), arguments.keep or Path(scratch))


if __name__ == "__main__":
    main()
