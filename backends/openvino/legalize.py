"""Rewrites the forms that OpenVINO's ONNX reader refuses."""

import numpy as np

from jgraph import ops
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.passes.rewrite import rewrite
from jgraph.targets.fusion import stored_weight


def with_whole_blocks(graph: Graph) -> Graph:
    """The graph in which each weight's last block is padded to full length, and cut again once it is dequantized."""

    def missing(node: Node) -> int:
        if not isinstance(node.op, ops.Dequantize) or not node.op.block_size or not stored_weight(graph, node.output):
            return 0
        return -graph.descriptors[node.output].shape[node.op.axis] % node.op.block_size

    def pad(builder: GraphBuilder, node: Node) -> str | None:
        if not missing(node):
            return None
        assert isinstance(node.op, ops.Dequantize)
        codes, axis = graph.constants[node.inputs[0]], node.op.axis
        widths = [(0, 0)] * codes.ndim
        widths[axis] = (0, missing(node))
        padded = builder.add_step(node.name, node.op, np.pad(codes, widths), *node.inputs[1:])
        start, end, axes = (np.array([value]) for value in (0, codes.shape[axis], axis))
        return builder.add(ops.Slice(), padded, start, end, axes, name=node.name, output=node.output)

    return rewrite(graph, pad) if any(map(missing, graph.nodes)) else graph
