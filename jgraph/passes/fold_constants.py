"""Computes ahead of time what does not depend on the inputs."""

from jgraph import ops
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.ir.evaluator import fold
from jgraph.ir.inference import LARGEST_TRACKED_VALUE, infer_node
from jgraph.passes.rewrite import rewrite

# How much larger than its inputs a folded constant may be. Beyond that, folding would bloat the file.
LARGEST_GROWTH = 4


def fold_constants(graph: Graph) -> Graph:
    """Replaces nodes whose inputs are constants, and shapes that cannot vary, with their values."""
    return rewrite(graph, fold_node)


def fold_node(builder: GraphBuilder, node: Node) -> bool:
    """The rule behind `fold_constants`. It keeps weights' codes, and leaves large results to run time."""
    names = [name for name in node.inputs if name]
    known = builder.constants.__contains__ if node.op.reads_values else builder.is_fixed
    if not node.op.folds or isinstance(node.op, ops.Dequantize | ops.FakeQuant) or not all(map(known, names)):
        return False
    allowed = max(LARGEST_GROWTH * sum(builder.descriptors[name].size for name in names), LARGEST_TRACKED_VALUE)
    if any(example.size > allowed for example in infer_node(node, builder.examples)):
        return False
    for name, value in zip(node.outputs, fold(node.op, [builder.examples.get(name) for name in node.inputs])):
        builder.constant(value, name)
    return True
