"""Runs a written ONNX file in ONNX Runtime, and reports what the runtime made of it."""

import math
import os
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jgraph import backends, formats
from jgraph.analysis.runtime import LayerKernel, Session, layer_kernels, median_seconds
from jgraph.data import batches
from jgraph.errors import FileError, GraphError
from jgraph.ir import Graph
from jgraph.numerics.noise import decibels
from jgraph.tables import Decibels, Percent, Table, Tabular


@dataclass(frozen=True)
class Distance:
    """How far an output of the runtime is from jgraph's: the share of equal values, the largest gap, and SQNR in dB."""

    equal: float
    largest: float
    sqnr: float


@dataclass(frozen=True, repr=False)
class ExportCheck(Tabular):
    """What `check_export` found.

    Attributes:
        runtime: The runtime's name and version.
        outputs: Each output's distance from jgraph's integer mode.
        layers: The layers that compute floats in the graph, with the kernel that ran each.
        seconds: The file's time for one batch of `batch_size` samples.
        reference_seconds: The float file's time for the same batch, if there is a reference.
    """

    runtime: str
    samples: int
    outputs: dict[str, Distance]
    layers: tuple[LayerKernel, ...]
    batch_size: int
    seconds: float
    reference_seconds: float | None

    @property
    def exact(self) -> bool:
        """Whether every value of every output is equal."""
        return all(distance.equal == 1 for distance in self.outputs.values())

    @property
    def integer_layers(self) -> dict[str, str]:
        """The kernel of each layer that ran on integers."""
        return {layer.name: layer.kernel for layer in self.layers if layer.kernel}

    @property
    def float_layers(self) -> dict[str, str]:
        """The reason for each layer that ran in float."""
        return {layer.name: layer.reason for layer in self.layers if not layer.kernel}

    @property
    def speedup(self) -> float | None:
        """The float file's time over this file's."""
        return None if self.reference_seconds is None else self.reference_seconds / self.seconds

    def notes(self) -> list[str]:
        verdict = "equals jgraph's integer mode bit for bit" if self.exact else "differs from jgraph's integer mode"
        speed = f"A batch of {self.batch_size:,} takes {1000 * self.seconds:.3g} ms"
        if self.reference_seconds is not None:
            speed += f", and {1000 * self.reference_seconds:.3g} ms in float: {self.speedup:.2f}× the speed"
        return [
            f"In {self.runtime} the file {verdict} on {self.samples:,} sample{'s' * (self.samples > 1)}.",
            f"{len(self.integer_layers):,} of {len(self.layers):,} layers ran on integer kernels.",
            f"{speed}.",
        ]

    def tables(self) -> list[Table]:
        distances = [(name, Percent(d.equal), d.largest, Decibels(d.sqnr)) for name, d in self.outputs.items()]
        in_float = [(layer.name, layer.op, layer.reason) for layer in self.layers if not layer.kernel]
        fused = [(layer.name, layer.op, layer.kernel) for layer in self.layers if layer.kernel]
        return [
            Table("Runtime against jgraph", ("output", "equal values", "largest difference", "SQNR"), distances),
            Table("Layers in float", ("layer", "op", "why"), in_float),
            Table("Layers on integer kernels", ("layer", "op", "kernel"), fused),
        ]


def check_export(
    graph: Graph,
    path: str | os.PathLike[str],
    data: Any,
    *,
    reference: Graph | str | os.PathLike[str] | None = None,
    batch_size: int | None = None,
) -> ExportCheck:
    """Runs an ONNX file in ONNX Runtime on the CPU with default options, beside the graph in integer mode.

    Args:
        graph: The graph that was saved to the file, or loaded from it.
        path: The file.
        data: The samples to compare on. The first batch is also timed.
        reference: The float model, as a graph or a file, to time beside it.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"check_export takes a graph and then its file, not a {type(graph).__name__} first.")
    path, source = Path(path), batches(graph, data, batch_size=batch_size)
    session = Session(path)
    session.check_interface(graph)
    run = backends.compile(graph, integer=True)
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    first, samples = None, 0
    for batch in source.once("Checking the export"):
        first, samples = first or batch, samples + batch.size
        own, theirs = run(batch.inputs), session.run(batch.inputs)
        for name in dict.fromkeys(graph.outputs):
            value = np.asarray(own[name] if isinstance(own, dict) else own)
            tallies[name].add(name, batch.trim(value), batch.trim(theirs[name]))
    assert first is not None
    with tempfile.TemporaryDirectory() as folder:
        layers = layer_kernels(graph, path, Path(folder))
        sessions = [session] if reference is None else [session, _float_session(reference, graph, Path(folder))]
        seconds, *reference_seconds = median_seconds(sessions, first.inputs)
    distances = {name: tally.distance() for name, tally in tallies.items()}
    return ExportCheck(
        session.runtime, samples, distances, layers, first.size, seconds, next(iter(reference_seconds), None)
    )


def _float_session(reference: Graph | str | os.PathLike[str], graph: Graph, folder: Path) -> Session:
    if not isinstance(reference, Graph) and Path(reference).suffix.lower() == ".safetensors":
        reference = formats.load(reference)
    if isinstance(reference, Graph):
        formats.save(reference, path := folder / "float.onnx")
        reference = path
    session = Session(Path(reference))
    session.check_interface(graph)
    return session


class _Tally:
    def __init__(self) -> None:
        self._count = self._different = 0
        self._largest = self._signal = self._noise = 0.0

    def add(self, name: str, own: np.ndarray, theirs: np.ndarray) -> None:
        if own.shape != theirs.shape:
            raise FileError(f"the file's output {name!r} has shape {list(theirs.shape)}, not {list(own.shape)}.")
        own, theirs = own.astype(np.float64), theirs.astype(np.float64)
        differs = (own != theirs) & ~(np.isnan(own) & np.isnan(theirs))
        gaps = np.nan_to_num(np.abs(own[differs] - theirs[differs]), nan=math.inf, posinf=math.inf)
        signal = own[np.isfinite(own)]
        self._count, self._different = self._count + own.size, self._different + gaps.size
        self._largest = max(self._largest, float(gaps.max(initial=0)))
        self._signal, self._noise = self._signal + signal @ signal, self._noise + gaps @ gaps

    def distance(self) -> Distance:
        equal = 1 - self._different / max(self._count, 1)
        return Distance(equal, self._largest, float(decibels(self._signal, self._noise)))
