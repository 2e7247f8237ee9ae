"""Reads the forms in which runtimes want quantized layers back into jgraph's own: codes, Dequantize and a float op."""

from jgraph.formats.onnx.runtime_forms.layers import from_runtime
from jgraph.formats.onnx.runtime_forms.weights import plain_nodes
from jgraph.ir import Graph
from jgraph.targets import target_for_file

__all__ = ["define_folded", "for_runtime", "from_runtime", "plain_nodes"]


def for_runtime(graph: Graph) -> Graph:
    return target_for_file(graph, ".onnx").legalized(graph)


def define_folded(model: object, graph: Graph) -> None:
    pass
