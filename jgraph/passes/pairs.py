"""Writes fake-quant as the Quantize and Dequantize that a runtime sees."""

from jgraph import ops
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.passes.fold_constants import fold_node
from jgraph.passes.rewrite import rewrite_where


def to_pairs(graph: Graph) -> Graph:
    """The graph with a Quantize and a Dequantize for each FakeQuant. Constants become codes."""
    return rewrite_where(graph, lambda node: isinstance(node.op, ops.FakeQuant), _split)


def _split(builder: GraphBuilder, node: Node) -> Node:
    codes = builder.fresh(f"{node.output}/codes")
    quantize = Node(builder.step(node.name, "quantize"), ops.Quantize(**vars(node.op)), node.inputs, (codes,))
    if not fold_node(builder, quantize):
        builder.append(quantize)
    return builder.append(Node(node.name, ops.Dequantize(**vars(node.op)), (codes, *node.inputs[1:]), node.outputs))
