"""Brings a graph's layers into the shape that kernels have. The export and integer mode both start from this."""

from jgraph.backends.onnxruntime.kernels import FUSING
from jgraph.formats.onnx.provenance import foreign_form
from jgraph.ir import Graph
from jgraph.passes.constant_codes import transpose_codes
from jgraph.passes.gates import lower_gates
from jgraph.passes.pairs import to_pairs


def to_kernel_layers(graph: Graph) -> Graph:
    """The graph with gated activations built from kernels, and with every weight read straight from a Dequantize."""
    graph = to_pairs(graph)
    if foreign_form(graph):
        return graph
    return transpose_codes(lower_gates(graph, FUSING.kernels))
