"""Brings a graph's layers into the shape that kernels have. The export and integer mode both start from this."""

from dataclasses import replace

from jgraph import ops
from jgraph.backends.onnxruntime.kernels import FUSING
from jgraph.formats.onnx.provenance import foreign_form
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.passes.gates import lower_gates
from jgraph.passes.pairs import to_pairs
from jgraph.passes.rewrite import rewrite
from jgraph.targets.fusion import stored_weight


def to_kernel_layers(graph: Graph) -> Graph:
    """The graph with gated activations built from kernels, and with every weight read straight from a Dequantize."""
    graph = to_pairs(graph)
    if foreign_form(graph):
        return graph
    return _with_transposed_codes(lower_gates(graph, FUSING.kernels))


def transposed_dequantize(op: ops.Dequantize) -> ops.Dequantize:
    """The op for a matrix's transposed codes. Scales and zero points in blocks must be transposed too."""
    return replace(op, axis=1 - op.axis % 2)


def _with_transposed_codes(graph: Graph) -> Graph:
    """Transposes a matrix's codes in place of its values, as for an embedding table that is also the output layer."""

    def source(node: Node) -> Node | None:
        return stored_weight(graph, node.inputs[0]) if node.op == ops.Transpose((1, 0)) else None

    def transpose(builder: GraphBuilder, node: Node) -> Node | None:
        if (weight := source(node)) is None:
            return None
        assert isinstance(weight.op, ops.Dequantize)
        inputs = [
            builder.constant(value.T, builder.step(name, "transposed")) if value.ndim == 2 else name
            for name, value in ((name, graph.constants[name]) for name in weight.inputs)
        ]
        return builder.append(replace(node, op=transposed_dequantize(weight.op), inputs=tuple(inputs)))

    return rewrite(graph, transpose) if any(map(source, graph.nodes)) else graph
