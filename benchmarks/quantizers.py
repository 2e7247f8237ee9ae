"""Runs jgraph's quantizer or a peer's in a process of its own, so that each pays for its compilation and memory."""

import logging
import multiprocessing
import os
import resource
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Inputs = Mapping[str, np.ndarray]
# Samples along axis 0, or ready batches.
Data = Inputs | list[Inputs]

BATCH = 16
MODERN_OPSET = 13


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_gigabytes: float


def run_quantizer(name: str, model: Path, load: Callable[[], Data], output: Path) -> Cost:
    """Quantizes a file with "jgraph RECIPE", "ort METHOD" or "nncf". Imports and `load` are not timed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, name, model, load, output).result()


def in_batches(data: Data, size: int = BATCH) -> Iterator[Inputs]:
    if isinstance(data, list):
        yield from data
        return
    for start in range(0, len(next(iter(data.values()))), size):
        yield {name: x[start : start + size] for name, x in data.items()}


def _run(name: str, model: Path, load: Callable[[], Data], output: Path) -> Cost:
    logging.disable(logging.WARNING)
    tool, _, method = name.partition(" ")
    quantize, data = {"jgraph": _jgraph, "ort": _onnxruntime, "nncf": _nncf}[tool](method), load()
    start, cpu_start = time.perf_counter(), time.process_time()
    quantize(model, data, output)
    return Cost(time.perf_counter() - start, time.process_time() - cpu_start, _peak_gigabytes())


def _peak_gigabytes() -> float:
    # Linux's `ru_maxrss` starts from the parent's size, and this figure does not.
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def _jgraph(recipe: str) -> Callable[[Path, Data, Path], None]:
    from jgraph import calibrate, load, quantize, save

    if recipe == "percentile":
        return lambda model, data, _: calibrate(load(model), data, observer="percentile") and None
    return lambda model, data, output: save(quantize(load(model), data, recipe or "w8a8"), output)


def _onnxruntime(method: str) -> Callable[[Path, Data, Path], None]:
    import onnxruntime
    from onnxruntime import quantization as ort

    onnxruntime.disable_telemetry_events()

    class Reader(ort.CalibrationDataReader):
        def __init__(self, data: Data) -> None:
            self.batches = in_batches(data)

        def get_next(self) -> Inputs | None:
            return next(self.batches, None)

    def quantize(model: Path, data: Data, output: Path) -> None:
        if method == "dynamic":
            ort.quantize_dynamic(model, output)
            return
        ort.quantize_static(
            _upgraded(model),
            output,
            Reader(data),
            per_channel=True,
            activation_type=ort.QuantType.QUInt8,
            weight_type=ort.QuantType.QInt8,
            calibrate_method=ort.CalibrationMethod.Percentile
            if method == "percentile"
            else ort.CalibrationMethod.MinMax,
        )

    return quantize


def _nncf(_: str) -> Callable[[Path, Data, Path], None]:
    os.environ["NNCF_CI"] = "1"  # This turns its telemetry off.
    import nncf
    import onnx

    def quantize(model: Path, data: Data, output: Path) -> None:
        batches, proto = list(in_batches(data, 1)), _upgraded(model)
        kind = (
            nncf.ModelType.TRANSFORMER
            if any(node.op_type == "LayerNormalization" for node in proto.graph.node)
            else None
        )
        onnx.save(nncf.quantize(proto, nncf.Dataset(batches), subset_size=len(batches), model_type=kind), output)

    return quantize


def _upgraded(model: Path) -> Any:
    """The model at an opset that has per-channel scales, which the peers need their users to see to."""
    import onnx

    proto = onnx.load(model)
    if next(found.version for found in proto.opset_import if found.domain in ("", "ai.onnx")) >= MODERN_OPSET:
        return proto
    weights = {tensor.name for tensor in proto.graph.initializer}
    proto = onnx.version_converter.convert_version(proto, MODERN_OPSET)
    inputs = [found for found in proto.graph.input if found.name not in weights]
    del proto.graph.input[:]
    proto.graph.input.extend(inputs)
    proto.ir_version = max(proto.ir_version, 7)
    return proto
