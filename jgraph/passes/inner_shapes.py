"""Moves Shape ops into the subgraphs that capture their results.

The ONNX reader takes the shape of a captured tensor outside a subgraph. But shape inference knows only the type of an
input and not its values, so such a subgraph cannot be rebuilt alone. That matters for those that hold layers.
"""

from dataclasses import replace

from jgraph import ops
from jgraph.ir import Graph, Node
from jgraph.ir.names import Names
from jgraph.passes.draft import Draft


def with_inner_shapes(graph: Graph) -> Graph:
    """The same function, in which subgraphs that capture weights capture tensors in place of their shapes."""
    nodes = [_with_shapes_inside(graph, node) if node.op.subgraphs else node for node in graph.nodes]
    if all(new is old for new, old in zip(nodes, graph.nodes)):
        return graph
    draft = Draft.of(graph)
    for node in nodes:
        draft.append(node)
    return draft.build(graph.outputs)


def _with_shapes_inside(graph: Graph, node: Node) -> Node:
    op = node.op
    count = op.num_captured if isinstance(op, ops.Scan | ops.Loop) else len(node.inputs) - 1
    first = len(node.inputs) - count
    captured = node.inputs[first:]
    producers = {position: graph.producer(name) for position, name in enumerate(captured)}
    shapes = {position: found for position, found in producers.items() if found and not found.op.reads_values}
    if not shapes or not any(name in graph.constants and graph.constants[name].ndim > 1 for name in captured):
        return node
    inputs = [shapes[position].inputs[0] if position in shapes else name for position, name in enumerate(captured)]
    bodies = [_computing(graph, body, count, shapes) for body in op.subgraphs]
    return replace(node, op=op.with_subgraphs(bodies), inputs=(*node.inputs[:first], *inputs))


def _computing(graph: Graph, body: Graph, count: int, shapes: dict[int, Node]) -> Graph:
    """A subgraph that runs these nodes itself, by their positions among its `count` captured inputs."""
    names = Names([*body.inputs, *body.descriptors, *(x for node in body.nodes for x in (node.name, *node.outputs))])
    inputs, descriptors, nodes = list(body.inputs), dict(body.descriptors), []
    for position, shape in shapes.items():
        index = len(inputs) - count + position
        result = inputs[index]
        inputs[index] = names.fresh(f"{result}/of")
        if shape.inputs[0] in graph.descriptors:
            descriptors[inputs[index]] = graph.descriptors[shape.inputs[0]]
        nodes.append(Node(names.step(result, shape.op.name), shape.op, (inputs[index],), (result,)))
    return replace(body, inputs=tuple(inputs), nodes=(*nodes, *body.nodes), descriptors=descriptors)
