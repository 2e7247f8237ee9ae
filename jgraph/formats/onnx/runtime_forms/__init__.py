"""Reads the forms in which a runtime wants a quantized graph."""

from jgraph.formats.onnx.runtime_forms.folded import define_folded
from jgraph.formats.onnx.runtime_forms.reading import from_runtime, plain_nodes
from jgraph.ir import Graph
from jgraph.targets import target_for_file

__all__ = ["define_folded", "for_runtime", "from_runtime", "plain_nodes"]


def for_runtime(graph: Graph) -> Graph:
    return target_for_file(graph, ".onnx").legalized(graph)
