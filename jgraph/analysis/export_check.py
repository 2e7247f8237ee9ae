"""Runs a written ONNX file in ONNX Runtime, and reports what the runtime made of it."""

import math
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jgraph import backends, formats, ops
from jgraph.data import batches
from jgraph.errors import FileError, GraphError, UnsupportedError
from jgraph.ir import Graph, Node
from jgraph.ir.range_rules import Clamped, SameAsInput
from jgraph.numerics.noise import decibels
from jgraph.quantization.placement.flow import activations
from jgraph.tables import Decibels, Percent, Table, Tabular
from jgraph.targets import LayerKernel, Session, Target, target_for_file, with_target
from jgraph.targets.fusion import code_bounds, is_per_tensor, is_static, quantizer

TIMING_ROUNDS = 3
TURN_SECONDS = 0.05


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
    target: Target | str | None = None,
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
    runtime = target_for_file(graph, path.suffix.lower(), target)
    session = _open(runtime, path, graph)
    run = backends.compile(with_target(graph, runtime.name), integer=True)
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
        layers = _layers(graph, session, runtime)
        sessions = (
            [session] if reference is None else [session, _float_session(reference, graph, runtime, Path(folder))]
        )
        seconds, *reference_seconds = _median_seconds(sessions, first.inputs)
    distances = {name: tally.distance() for name, tally in tallies.items()}
    return ExportCheck(
        session.runtime, samples, distances, layers, first.size, seconds, next(iter(reference_seconds), None)
    )


def _float_session(reference: Graph | str | os.PathLike[str], graph: Graph, target: Target, folder: Path) -> Session:
    suffix = next(iter(target.writers))
    if not isinstance(reference, Graph) and Path(reference).suffix.lower() != suffix:
        reference = formats.load(reference)
    if isinstance(reference, Graph):
        formats.save(reference, path := folder / f"float{suffix}", target=target)
        reference = path
    return _open(target, Path(reference), graph)


def _open(target: Target, path: Path, graph: Graph) -> Session:
    """A session on a file, which must need no other inputs than the graph and give all its outputs."""
    if target.session is None:
        raise UnsupportedError(f"the target {target.name} has no runtime to check a file in.")
    session = target.session(path)
    if not set(session.inputs) <= set(graph.inputs) or not set(graph.outputs) <= set(session.outputs):
        raise FileError(
            f"'{path}' maps {list(session.inputs)} to {list(session.outputs)}, and the graph maps "
            f"{list(graph.inputs)} to {list(graph.outputs)}. They must be the same model."
        )
    return session


def _median_seconds(sessions: Sequence[Session], inputs: Mapping[str, np.ndarray]) -> list[float]:
    """Each session's time for a batch. They take turns, so that a busy machine slows all alike."""
    times: list[list[float]] = [[] for _ in sessions]
    for _ in range(TIMING_ROUNDS):
        for session, own in zip(sessions, times):
            # The last session's threads spin for a while after its run.
            time.sleep(TURN_SECONDS)
            end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                session.run(inputs)
                own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def _layers(graph: Graph, session: Session, target: Target) -> tuple[LayerKernel, ...]:
    """How each node that computes values ran. The quantizer's reason for a float layer says more than the runtime's."""
    computed = set(activations(graph))
    others = {node.name for node in graph.nodes if node.output not in computed or not _is_layer(graph, node, target)}
    reasons = graph.report.float_layers if graph.report else {}
    return tuple(
        layer if layer.kernel else replace(layer, reason=reasons.get(layer.name, layer.reason))
        for layer in session.layers(graph)
        if layer.name not in others
    )


def _is_layer(graph: Graph, node: Node, target: Target) -> bool:
    """Whether a node computes values. A clamp that saturation does in its place does not."""
    if isinstance(node.op.ranges, Clamped) and (end := quantizer(graph, node.output, target)):
        saturates = is_static(graph, end) and is_per_tensor(graph, end)
        return not saturates or code_bounds(graph, node, end) is not None
    return not isinstance(node.op.ranges, SameAsInput) and not isinstance(node.op, ops.Dequantize | ops.FakeQuant)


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
