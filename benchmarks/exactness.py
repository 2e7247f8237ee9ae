"""How often integer mode's logits equal ONNX Runtime's, on jgraph's default export and on the runtime's own file.

python -m benchmarks.exactness [MODEL ...] [--files FOLDER]
"""

import argparse
import functools
import tempfile
from pathlib import Path

import numpy as np

import jgraph as jg
from benchmarks.accuracy import calibration_inputs, predict, samples
from benchmarks.common import CNNS, model_path, session
from benchmarks.quantizers import in_batches, run_quantizer

# Networks with no float op between their integer ones. The others are scored on all their samples.
ALL_INTEGER = ("resnet18", "resnet50", "mobilenetv2_100")
PHOTOS = 256
# The runtime's own files saturate without VNNI, unless it is told to avoid that.
CONFIGS = {"jgraph": {}, "ort minmax": {"session.x64quantprecision": "1"}}


def compare(model: str, folder: Path) -> None:
    inputs = samples(model, False, PHOTOS if model in ALL_INTEGER else None)[0]
    for quantizer in CONFIGS if model in ALL_INTEGER else ["jgraph"]:
        file = folder / f"{model} {quantizer}.onnx"
        if not file.exists():
            run_quantizer(quantizer, model_path(model), functools.partial(calibration_inputs, model), file)
        run = jg.compile(jg.load(file), integer=True)
        simulated = np.concatenate([run(batch) for batch in in_batches(inputs)])
        shipped = predict(session(file, CONFIGS[quantizer]), inputs)
        equal, same_class = np.mean(simulated == shipped), np.mean(simulated.argmax(1) == shipped.argmax(1))
        print(f"| {model} | {quantizer} | {len(shipped)} | {equal:.3%} | {same_class:.2%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*CNNS, "distilbert_sst2"])
    parser.add_argument("--files", type=Path, help="the folder of `benchmarks.accuracy --keep`, to reuse its files")
    arguments = parser.parse_args()
    print("| Model | File | Samples | Equal logits | Same class |")
    with tempfile.TemporaryDirectory() as scratch:
        for model in arguments.models:
            compare(model, arguments.files or Path(scratch))


if __name__ == "__main__":
    main()
