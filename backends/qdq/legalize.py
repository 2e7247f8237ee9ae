"""Keeps a graph to what every reader of QDQ files takes."""

import numpy as np

from jgraph import ops
from jgraph.errors import UnsupportedError
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.passes.constant_codes import constant_value
from jgraph.passes.rewrite import rewrite_where
from jgraph.targets.fusion import code_type, stored_weight

_CODE_TYPES = ("int8", "int4", "float8_e4m3fn")


def with_float_biases(graph: Graph) -> Graph:
    """The graph with a float constant for each int32 bias, since TensorRT dequantizes no int32."""

    def is_bias(node: Node) -> bool:
        return stored_weight(graph, node.output) is not None and code_type(graph, node) == "int32"

    def fold(builder: GraphBuilder, node: Node) -> str:
        return builder.constant(np.asarray(constant_value(graph, node.output)), node.output)

    return rewrite_where(graph, is_bias, fold)


def check_zero_points(graph: Graph) -> Graph:
    """The graph as it is, or an `UnsupportedError` if any codes are unsigned, too wide, or have a zero point."""
    for node in graph.nodes:
        if isinstance(node.op, ops.Quantize | ops.Dequantize):
            zero_point = graph.constants.get(node.inputs[2])
            if zero_point is None or zero_point.dtype.name not in _CODE_TYPES or zero_point.astype(np.float32).any():
                raise UnsupportedError(
                    f"the target qdq takes only {', '.join(_CODE_TYPES)} codes with zero points of 0, and {node} has "
                    "others. Quantize the float model for this target, with symmetric formats."
                )
    return graph
