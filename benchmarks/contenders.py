"""The contenders of the speed benchmark. Each lives in a process of its own, so that its peak memory is its own.

Every timed call starts from NumPy inputs and ends with NumPy outputs.
"""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import model_path, photos, seconds, session
from benchmarks.networks import flax_network

SEQUENCE_LENGTH = 64

# What this process is timing, if it is a contender's.
_current: dict[str, Callable[[], Any]] = {}


def sample_inputs(model: str, count: int) -> dict[str, np.ndarray]:
    """Photos, or for the text model random tokens, which take as long as any others."""
    if model != "distilbert_sst2":
        return {"x": photos("calibration", count)[0]}
    tokens = np.random.default_rng(0).integers(1000, 30000, (count, SEQUENCE_LENGTH))
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}


def write_quantized(model: str, recipe: str, path: Path) -> None:
    """The QDQ file that jgraph and ONNX Runtime both run."""
    import jgraph as jg

    jg.save(jg.quantize(jg.load(model_path(model)), sample_inputs(model, 8), recipe=recipe), path)


def process() -> ProcessPoolExecutor:
    """A fresh process that runs one call after another."""
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


def prepare(contender: str, model: str, quantized: Path, batch: int) -> float:
    """Gets this process ready for `turn`. Returns the seconds from a loaded model to the first result."""
    inputs = sample_inputs(model, batch)
    tool, _, mode = contender.partition(" ")
    path = model_path(model) if mode == "float" else quantized
    if tool == "jgraph":
        import jgraph as jg

        graph = jg.load(path)
        start = time.perf_counter()
        run = jg.compile(graph, integer=mode == "integer")
        _current["call"] = lambda: np.asarray(run(inputs))
    elif tool == "ORT":
        start = time.perf_counter()
        runtime = session(path, {"session.disable_quant_qdq": "1"} if mode == "fake-quant" else {})
        _current["call"] = lambda: runtime.run(None, inputs)
    else:
        _current["call"] = flax_network(model, inputs["x"], quantized=tool == "Qwix")
        start = time.perf_counter()
    _current["call"]()
    return time.perf_counter() - start


def turn(duration: float) -> list[float]:
    """The seconds of each call, for at least this long."""
    times: list[float] = []
    while sum(times) < duration:
        times.append(seconds(_current["call"]))
    # ONNX Runtime's threads spin for a while after a run, which would slow the next contender.
    time.sleep(0.05)
    return times


def peak_gigabytes() -> float:
    """This process's peak resident memory. Linux's `getrusage` would count the parent's as well."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) / 2**20
