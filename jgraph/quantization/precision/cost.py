"""A rough measure of the work that a node does."""

from jgraph.ir import Graph, Node

# Reading and writing a value takes about as long as this many multiply-adds.
MEMORY_COST = 20
# And so does taking it from the integer kernels to the float ones, which keep channels in another order.
CONVERSION_COST = 200


def work(graph: Graph, node: Node) -> float:
    """Multiply-adds at the graph's example shapes, with memory traffic counted in the same unit."""
    output = graph.descriptors.get(node.output)
    if output is None or not node.op.reads_values:
        return 0.0
    per_value = 0.0
    for index, axis in graph.weight_inputs(node):
        weight = graph.descriptors[node.inputs[index]]
        if index and weight.size:
            per_value += weight.size / weight.shape[axis]
    return output.size * (per_value + MEMORY_COST)


def total_work(graph: Graph) -> float:
    return sum(work(graph, node) for node in graph.nodes)
