"""The time and memory of calibrating MobileNetV2, compilation included, beside ONNX Runtime's.

python -m benchmarks.calibration
"""

import functools
import tempfile
from pathlib import Path

from benchmarks.common import model_path, photos
from benchmarks.quantizers import Inputs, in_batches, run_quantizer

RACES = ((1024, "jgraph w8a8-fast", "ort minmax"), (128, "jgraph percentile", "ort percentile"))
DISTINCT_PHOTOS = 128


def repeated_photos(count: int) -> list[Inputs]:
    return list(in_batches({"x": photos("calibration", DISTINCT_PHOTOS)[0]})) * (count // DISTINCT_PHOTOS)


def main() -> None:
    print("| Photos | Quantizer | Seconds | Peak GB |")
    with tempfile.TemporaryDirectory() as scratch:
        for count, *quantizers in RACES:
            for name in quantizers:
                load = functools.partial(repeated_photos, count)
                cost = run_quantizer(name, model_path("mobilenetv2_100"), load, Path(scratch) / "quantized.onnx")
                print(f"| {count} | {name} | {cost.seconds:.1f} | {cost.peak_gigabytes:.1f} |", flush=True)


if __name__ == "__main__":
    main()
