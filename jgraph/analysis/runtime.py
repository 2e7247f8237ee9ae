"""ONNX Runtime as the export check uses it: sessions, their times, and the kernels that the optimizer chose."""

import contextlib
import re
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from jgraph import ops
from jgraph.errors import FileError, require
from jgraph.ir import Graph, Node
from jgraph.ir.range_rules import Clamped, SameAsInput
from jgraph.quantization.placement.flow import activations
from jgraph.targets.fusion import code_bounds, dequantizer, fuse, quantizer
from jgraph.targets.onnxruntime import ONNXRUNTIME

_INTEGER_KERNELS = ("QLinear", "QGemm", "ConvInteger", "MatMulInteger", "MatMulNBits", "DynamicQuantizeMatMul")
# What the optimizer adds to the name of a node that it replaces.
_SUFFIXES = re.compile(r"(/MatMulAddFusion|_token_\d+)+$")

TIMING_ROUNDS, TURN_SECONDS = 3, 0.05


class Session:
    """An ONNX file on the runtime's CPU provider, with default options. It can write the model that it runs."""

    def __init__(self, path: Path, optimized: Path | None = None) -> None:
        runtime = require("onnxruntime", "the export check")
        runtime.disable_telemetry_events()
        self.path, self.runtime = path, f"ONNX Runtime {runtime.__version__}"
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        if optimized:
            # The last level only changes layouts, and renames the nodes.
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            options.optimized_model_filepath = str(optimized)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        with self._failing("load"):
            self._session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self._inputs = [value.name for value in self._session.get_inputs()]
        self._outputs = [value.name for value in self._session.get_outputs()]

    def check_interface(self, graph: Graph) -> None:
        """Refuses a file that needs other inputs than the graph, or lacks one of its outputs."""
        if not set(self._inputs) <= set(graph.inputs) or not set(graph.outputs) <= set(self._outputs):
            raise FileError(
                f"'{self.path}' maps {self._inputs} to {self._outputs}, and the graph maps {list(graph.inputs)} to "
                f"{list(graph.outputs)}. They must be the same model."
            )

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with self._failing("run"):
            return dict(zip(self._outputs, self._session.run(None, {name: inputs[name] for name in self._inputs})))

    @contextlib.contextmanager
    def _failing(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The runtime's errors have no base of their own.
            raise FileError(f"{self.runtime} cannot {action} '{self.path}': {error}") from error


def median_seconds(sessions: Sequence[Session], inputs: Mapping[str, np.ndarray]) -> list[float]:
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


@dataclass(frozen=True)
class LayerKernel:
    """The integer kernel that ran a layer, or else the reason why none did."""

    name: str
    op: str
    kernel: str = ""
    reason: str = ""


def layer_kernels(graph: Graph, path: Path, folder: Path) -> tuple[LayerKernel, ...]:
    """How each of a graph's layers runs in the model that the optimizer makes of its file."""
    Session(path, folder / "optimized.onnx")
    by_name: dict[str, str] = {}
    by_tensor: dict[str, str] = {}
    for proto in onnx.load(folder / "optimized.onnx", load_external_data=False).graph.node:
        if proto.op_type.startswith(_INTEGER_KERNELS):
            by_name |= dict.fromkeys((proto.name, _SUFFIXES.sub("", proto.name)), proto.op_type)
            # Some kernels get a new name, or had none. They still write the layer's result or read its weight.
            by_tensor |= dict.fromkeys((*proto.output, *(f"weight {name}" for name in proto.input)), proto.op_type)
    reasons = graph.report.float_layers if graph.report else {}

    def described(node: Node) -> LayerKernel:
        kernels = [by_name.get(node.name), *(by_tensor.get(mark) for mark in _marks(graph, node))]
        if kernel := next(filter(None, kernels), None):
            return LayerKernel(node.name, node.op.name, kernel)
        fusion = fuse(graph, node, ONNXRUNTIME)
        reason = fusion if isinstance(fusion, str) else "the runtime did not fuse it as the file spells it"
        return LayerKernel(node.name, node.op.name, reason=reasons.get(node.name, reason))

    computed = set(activations(graph))
    return tuple(described(node) for node in graph.nodes if node.output in computed and _is_layer(graph, node))


def _marks(graph: Graph, node: Node) -> Iterator[str]:
    kernel = ONNXRUNTIME.kernels.get(node.op.name)
    if kernel and kernel.weighted:
        yield node.output
        weight = dequantizer(graph, node.inputs[1], ONNXRUNTIME)
        if weight and weight.inputs[0] in graph.constants and graph.sole_consumer(weight.output):
            yield f"weight {weight.inputs[0]}"
    if kernel and (end := quantizer(graph, node.output, ONNXRUNTIME)):
        yield end.output


def _is_layer(graph: Graph, node: Node) -> bool:
    """Whether a node computes values. A clamp that saturation does in its place does not."""
    if isinstance(node.op.ranges, Clamped) and (end := quantizer(graph, node.output, ONNXRUNTIME)):
        saturates = graph.constants.keys() >= {*end.inputs[1:]} and graph.constants[end.inputs[1]].size == 1
        return not saturates or code_bounds(graph, node, end) is not None
    return not isinstance(node.op.ranges, SameAsInput) and not isinstance(node.op, ops.Dequantize | ops.FakeQuant)
