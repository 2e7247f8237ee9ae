"""The default's peak memory and CPU time on models with wide layers, long sequences or many weights.

python -m benchmarks.memory [vgg_dense] [whisper_encoder] [smollm2]

The limit is 1.5 GB plus four times the float weights.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.common import folder
from benchmarks.language_models import passages, spectrograms
from benchmarks.quantizers import Data, run_quantizer

VGG_INPUTS, VGG_OUTPUTS = 25088, 4096

# A model's file, and a function that gives its data in another process.
Job = tuple[Path, Callable[[], Data]]


def vgg_dense(scratch: Path) -> Job:
    """VGG-16's first dense layer, with random weights."""
    import jgraph as jg

    jg.save((jg.Stream((None, VGG_INPUTS)) << jg.layers.Dense(VGG_OUTPUTS)).build(), scratch / "vgg.onnx")
    return scratch / "vgg.onnx", _features


def whisper_encoder(_: Path) -> Job:
    return folder("JGRAPH_MODELS") / "whisper_tiny" / "encoder_model.onnx", _sounds


def smollm2(_: Path) -> Job:
    model = folder("JGRAPH_MODELS") / "smollm2" / "model.onnx"
    return model, functools.partial(_tokens, model)


def _features() -> Data:
    return {"x": np.maximum(np.random.default_rng(0).standard_normal((128, VGG_INPUTS), np.float32), 0)}


def _sounds() -> Data:
    return {"input_features": spectrograms(0, 8)}


def _tokens(model: Path) -> Data:
    return {"input_ids": passages(model, 0, 4)}


def main() -> None:
    jobs = {job.__name__: job for job in (vgg_dense, whisper_encoder, smollm2)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(jobs))
    names = parser.parse_args().models
    print("| Model | Weights, GB | Peak GB | Limit | CPU seconds |")
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            model, load = jobs[name](Path(scratch))
            cost, size = run_quantizer("jgraph", model, load, Path(scratch) / "out.onnx"), model.stat().st_size / 1e9
            print(
                f"| {name} | {size:.2f} | {cost.peak_gigabytes:.2f} | {1.5 + 4 * size:.2f} | {cost.cpu_seconds:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
