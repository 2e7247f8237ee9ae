"""Times jgraph beside Flax, Qwix and PyTorch on a GPU: python -m benchmarks.gpu --help.

The networks have random weights and the images are noise, so nothing is downloaded. Every timed call starts from
NumPy inputs and ends with NumPy outputs, and computes in float32 and not TF32.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jgraph as jg
from benchmarks.common import alternate
from benchmarks.networks import NETWORKS, flax_model, flax_network, torch_network
from benchmarks.speed import time_min_max

PEERS = ("flax", "qwix", "torch")
CALIBRATION_IMAGES = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--side", type=int, default=224, help="the images' height and width")
    parser.add_argument("--device", choices=("gpu", "cpu"), default="gpu")
    options = parser.parse_args()
    device = jax.devices(options.device)[0]
    print(f"jax {jax.__version__} on {device.device_kind}, batch {options.batch}")
    x = np.random.default_rng(0).standard_normal((options.batch, 3, options.side, options.side), np.float32)
    with jax.default_device(device):
        exact = [race(model, x, options) for model in options.models]
    time_min_max(options.device)
    if not all(exact):
        raise SystemExit("Integer mode differs from the CPU's.")


def race(model: str, x: np.ndarray, options: argparse.Namespace) -> bool:
    """Prints each contender's rate on NCHW images, and returns whether integer mode equals the CPU's."""
    images = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    module, variables = flax_model(model, images, quantized=False)
    graph = jg.trace(module.apply, images[:1], params=variables)
    quantized = jg.quantize(graph, images[:CALIBRATION_IMAGES], "w8a8-fast")
    runs = {
        "jgraph float": jg.compile(graph),
        "jgraph fake-quant": jg.compile(quantized),
        "jgraph integer": jg.compile(quantized, integer=True),
    }
    calls: dict[str, Callable[[], Any]] = {name: functools.partial(fetch, run, images) for name, run in runs.items()}
    if "flax" in options.peers:
        calls["Flax float"] = flax_network(model, x, quantized=False)
    if "qwix" in options.peers:
        calls["Qwix fake-quant"] = flax_network(model, x, quantized=True)
    if "torch" in options.peers:
        calls["PyTorch fake-quant"] = torch_network(model, x, "cuda" if options.device == "gpu" else "cpu")
    first = {name: call() for name, call in calls.items()}
    times = alternate(calls)
    for name, seconds in times.items():
        ratio = seconds / times["jgraph fake-quant"]
        print(f"{model:<18}{name:<20}{len(x) / seconds:>9.0f} samples/s; jgraph's fake-quant is {ratio:.2f}× as fast")
    on_cpu = jg.compile(quantized, device="cpu", integer=True)(images)
    equal = np.mean(first["jgraph integer"] == np.asarray(on_cpu))
    print(f"{model:<18}integer mode equals the CPU's in {equal:.2%} of the logits", flush=True)
    return bool(equal == 1)


def fetch(run: Callable[[np.ndarray], Any], images: np.ndarray) -> np.ndarray:
    return np.asarray(run(images))


if __name__ == "__main__":
    main()
