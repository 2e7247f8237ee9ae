"""Runs a written file in its target's runtime, and reports what the runtime made of it."""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from jgraph import backends, formats, ops
from jgraph.analysis.export_results import Distance, ExportCheck
from jgraph.analysis.running import _arranged as arranged
from jgraph.analysis.running import _real as real_values
from jgraph.data import Batch, batches
from jgraph.data.sources import Data
from jgraph.errors import FileError, GraphError, UnsupportedError
from jgraph.formats.files import PathLike, user_path
from jgraph.ir import Graph, Node
from jgraph.ir.range_rules import Clamped, SameAsInput
from jgraph.numerics import quantize
from jgraph.numerics.arrays import is_float
from jgraph.numerics.noise import NoiseMeter
from jgraph.passes.host import split_at_host
from jgraph.passes.nested import all_graphs, fits_examples
from jgraph.quantization.placement.flow import activations
from jgraph.quantization.precision.cost import work as multiply_adds
from jgraph.targets import LayerKernel, Target, target_for_file
from jgraph.targets.fusion import code_bounds, is_per_tensor, is_static, quantizer

TIMING_ROUNDS = 3
TURN_SECONDS = 0.05

Arrays = Mapping[str, np.ndarray]


def check_export(
    graph: Graph,
    path: PathLike,
    data: Data,
    *,
    reference: Graph | PathLike | None = None,
    batch_size: int | None = None,
    target: Target | str | None = None,
) -> ExportCheck:
    """Runs a file in its real runtime on the CPU, beside the graph in integer mode.

    Args:
        graph: The graph that was saved to the file, or loaded from it.
        path: The file.
        data: The samples to compare on. The first batch is also timed.
        reference: The float model, as a graph or a file. It is timed too, and shows whether a difference matters.
        batch_size: Samples per batch.
        target: The runtime. By default the graph's own, if that reads such files.

    Returns:
        Each output's distance from integer mode, the kernel that ran each layer, and the times.

    Raises:
        FileError: The runtime cannot load or run the file, or it holds another model.
        UnsupportedError: The runtime is not installed.

    Example:
        >>> import numpy as np, jgraph as jg
        >>> graph = (jg.Stream((None, 4)) << jg.layers.Relu()).build()
        >>> jg.save(graph, "model.onnx")
        >>> jg.check_export(graph, "model.onnx", np.eye(4, dtype=np.float32)).exact
        True
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"check_export takes a graph and then its file, not a {type(graph).__name__} first.")
    path = user_path(path)
    runtime = target_for_file(graph, path.suffix.lower(), target)
    source = batches(graph, data, batch_size=batch_size)
    file = _File(runtime, path, graph)
    simulate = backends.compile(graph, integer=True, target=runtime)
    with tempfile.TemporaryDirectory() as folder:
        files = [file] if reference is None else [file, _float_file(reference, graph, runtime, Path(folder))]
        rows_vary = split_at_host(graph) is not None
        meters: dict[str, _Meters] = defaultdict(_Meters)
        first: Batch | None = None
        samples = 0
        for batch in source.once("Checking the export"):
            first = first or batch
            samples += batch.size
            own = simulate(file.representable(batch.inputs))
            results = [own if isinstance(own, dict) else {graph.outputs[0]: own}]
            results += [each.run(batch.inputs) for each in files]
            for name in dict.fromkeys(graph.outputs):
                values = [np.asarray(result[name]) for result in results]
                if values[0].dtype.kind not in "OUS":
                    real = (real_values(values[0], graph.descriptors[name]), *values[1:])
                    meters[name].add(name, [value if rows_vary else batch.trim(value) for value in real], rows_vary)
        assert first is not None
        seconds = _median_seconds(files, first.inputs)
        return ExportCheck(
            runtime=file.session.runtime,
            samples=samples,
            outputs={name: each.distance() for name, each in meters.items()},
            layers=_layers(graph, file.session.layers(graph), runtime),
            batch_size=first.size,
            seconds=seconds[0],
            reference_seconds=None if reference is None else seconds[1],
            simulation="integer mode" if runtime.arithmetic else "fake-quant",
        )


class _File:
    """A file in its runtime, which takes a graph's inputs and gives its outputs as real values.

    The file's own ends may differ from the graph's: in codes, with channels last, or with a fixed batch.
    """

    def __init__(self, target: Target, path: Path, graph: Graph) -> None:
        if target.session is None:
            raise UnsupportedError(f"the target {target.name} has no runtime to check a file in.")
        self.session = session = target.session(path)
        self._graph = graph
        if not set(session.inputs) <= set(graph.inputs) or not set(graph.outputs) <= set(session.outputs):
            raise FileError(
                f"'{path}' maps {list(session.inputs)} to {list(session.outputs)}, and the graph maps "
                f"{list(graph.inputs)} to {list(graph.outputs)}. They must be the same model."
            )

    def representable(self, inputs: Arrays) -> Arrays:
        """The graph's inputs, with floats rounded to the codes that the file takes in their place."""
        ends = self.session.ends
        return {
            name: real_values(self._as_codes(name, value), ends.get(name)) if is_float(value.dtype) else value
            for name, value in inputs.items()
        }

    def calls(self, inputs: Arrays) -> list[Arrays]:
        """What the session must run for a batch: all of it, or each sample alone if the file takes only one."""
        ends, feed = self.session.ends, {}
        for name in self.session.inputs:
            feed[name] = arranged(self._as_codes(name, inputs[name]), ends[name]) if name in ends else inputs[name]
        single = [name for name in feed if name in ends and ends[name].dims[:1] == (1,) and len(feed[name]) > 1]
        if not single:
            return [feed]
        return [feed | {name: feed[name][row : row + 1] for name in single} for row in range(len(feed[single[0]]))]

    def run(self, inputs: Arrays) -> Arrays:
        results = [self.session.run(call) for call in self.calls(inputs)]
        outputs = {}
        for name in self._graph.outputs:
            value = results[0][name] if len(results) == 1 else np.concatenate([each[name] for each in results])
            declared = self._graph.descriptors[name]
            if name in self.session.ends:
                outputs[name] = arranged(real_values(value, self.session.ends[name]), declared)
            else:
                outputs[name] = real_values(value, declared)
        return outputs

    def _as_codes(self, name: str, value: np.ndarray) -> np.ndarray:
        end = self.session.ends.get(name)
        if end is None or end.quantization is None or not is_float(value.dtype):
            return value
        return quantize(value, end.quantization.scale, end.quantization.zero_point, end.dtype)


def _float_file(reference: Graph | PathLike, graph: Graph, target: Target, folder: Path) -> _File:
    suffix = next(iter(target.writers))
    if not isinstance(reference, Graph) and user_path(reference).suffix.lower() == suffix:
        return _File(target, user_path(reference), graph)
    path = folder / f"float{suffix}"
    formats.save(reference if isinstance(reference, Graph) else formats.load(reference), path, target=target)
    return _File(target, path, graph)


class _Meters:
    """One output's errors: the file's against the simulation, and each of those against the float model."""

    def __init__(self) -> None:
        self.gap = NoiseMeter()
        self.simulated = NoiseMeter()
        self.shipped = NoiseMeter()

    def add(self, name: str, values: Sequence[np.ndarray], rows_vary: bool) -> None:
        """Adds a batch of the simulation's values, the file's, and perhaps the float model's."""
        own, theirs, *reference = values
        if own.shape == theirs.shape:
            self.gap.add(own, theirs)
        elif rows_vary:
            # Another number of detections counts as all values wrong.
            self.gap.add(np.ones(max(own.size, theirs.size)), np.zeros(max(own.size, theirs.size)))
        else:
            raise FileError(f"the file's output {name!r} has shape {list(theirs.shape)}, not {list(own.shape)}.")
        if reference and not rows_vary:
            self.simulated.add(reference[0], own)
            self.shipped.add(reference[0], theirs)

    def distance(self) -> Distance:
        found = Distance(self.gap.equal_share, self.gap.largest_error, float(self.gap.sqnr))
        if not self.shipped.count:
            return found
        return replace(found, simulated_sqnr=float(self.simulated.sqnr), file_sqnr=float(self.shipped.sqnr))


def _median_seconds(files: Sequence[_File], inputs: Arrays) -> list[float]:
    """Each file's time for a batch. They take turns, so that a busy machine slows all alike."""
    calls = [file.calls(inputs) for file in files]
    times: list[list[float]] = [[] for _ in files]
    for _ in range(TIMING_ROUNDS):
        for file, feeds, own in zip(files, calls, times):
            # The last session's threads spin for a while after its run.
            time.sleep(TURN_SECONDS)
            end = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < end:
                file.session.run(feeds[0])
                own.append((time.perf_counter() - start) * len(feeds))
    return [statistics.median(own) for own in times]


def _layers(graph: Graph, reported: Sequence[LayerKernel], target: Target) -> tuple[LayerKernel, ...]:
    """The reported nodes that compute values, with their work. The quantizer's reasons say more than the runtime's."""
    work: dict[str, float] = {}
    for part in filter(fits_examples, all_graphs(graph)):
        computed = set(activations(part))
        layers = (node for node in part.nodes if node.output in computed and _is_layer(part, node, target))
        work |= {node.name: multiply_adds(part, node) for node in layers}
    reasons = graph.report.float_layers if graph.report else {}
    return tuple(
        replace(
            layer, work=work[layer.name], reason=layer.reason if layer.kernel else reasons.get(layer.name, layer.reason)
        )
        for layer in reported
        if layer.name in work
    )


def _is_layer(graph: Graph, node: Node, target: Target) -> bool:
    """Whether a node computes values itself. A clamp that saturation does in its place does not."""
    if isinstance(node.op.ranges, Clamped) and (end := quantizer(graph, node.output, target)):
        saturates = is_static(graph, end) and is_per_tensor(graph, end)
        return not saturates or code_bounds(graph, node, end) is not None
    passes_values_on = isinstance(node.op.ranges, SameAsInput) or isinstance(node.op, ops.Dequantize | ops.FakeQuant)
    return not passes_values_on and not node.op.subgraphs
