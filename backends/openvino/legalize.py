"""Rewrites the weights that OpenVINO would refuse, or run slowly or wrongly."""

from jgraph import ops
from jgraph.formats.onnx.runtime_forms.folding import add_folded
from jgraph.ir import Graph, Node
from jgraph.ir.range_rules import SameAsInput
from jgraph.passes.rewrite import rewrite_where
from jgraph.targets.fusion import origin, stored_weight


def fold_weights(graph: Graph) -> Graph:
    """The graph in which some weights become floats at load.

    OpenVINO refuses a weight whose last block is short. It dequantizes a float convolution's weight on every run.
    """

    def is_float_convolution(node: Node) -> bool:
        if not isinstance(node.op, ops.Conv | ops.ConvTranspose):
            return False
        source = origin(graph, node.inputs[0], lambda step: isinstance(step.op.ranges, SameAsInput))
        return source is None or not isinstance(source.op, ops.Dequantize)

    def needs_folding(node: Node) -> bool:
        if not isinstance(node.op, ops.Dequantize) or not stored_weight(graph, node.output):
            return False
        if node.op.block_size and graph.descriptors[node.output].shape[node.op.axis] % node.op.block_size:
            return True
        return any(map(is_float_convolution, graph.consumers(node.output)))

    return rewrite_where(graph, needs_folding, lambda builder, node: add_folded(builder, node, node.name, node.output))
