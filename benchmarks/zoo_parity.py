"""Compares the zoo, and `jg.load` of PyTorch's exports, with ONNX Runtime running those exports.

Usage: zoo_parity.py [NAME ...], with JGRAPH_MODELS naming a folder of timm's models exported as NAME.onnx, each with an
NCHW input "x". Each figure is the largest difference over the largest output.
"""

import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime

import jgraph as jg

EXPORTS = {
    "resnet18": "resnet18",
    "resnet50": "resnet50",
    "mobilenet_v2": "mobilenetv2_100",
    "mobilenet_v3_large": "mobilenetv3_large_100",
    "efficientnet_b0": "efficientnet_b0",
}
LIMIT = 1e-4


def differences(name: str, x: np.ndarray) -> list[float]:
    path = Path(os.environ["JGRAPH_MODELS"], f"{EXPORTS[name]}.onnx")
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    results = [
        jg.compile(jg.zoo.load(name))(x.transpose(0, 2, 3, 1)),
        jg.compile(jg.zoo.load(name, layout="NCHW"))(x),
        jg.compile(jg.load(path))(x),
    ]
    return [float(np.abs(np.asarray(y) - expected).max() / np.abs(expected).max()) for y in results]


def main() -> int:
    onnxruntime.disable_telemetry_events()
    x = np.random.default_rng(0).standard_normal((3, 3, 224, 224), np.float32)
    print(f"{'network':20}{'zoo NHWC':>12}{'zoo NCHW':>12}{'jg.load':>12}")
    passed = True
    for name in sys.argv[1:] or EXPORTS:
        row = differences(name, x)
        print(f"{name:20}" + "".join(f"{value:12.1e}" for value in row), flush=True)
        passed &= all(value < LIMIT for value in row)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
