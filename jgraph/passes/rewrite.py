"""The driver that most passes share."""

from collections.abc import Callable, Sequence

from jgraph.ir import Graph, GraphBuilder, Node

# A rule either adds nodes that write the given node's outputs and returns something true, or does nothing and returns
# something false. To match a pattern, it looks backwards through `builder.producer`. Nodes left unused are dropped.
Rule = Callable[[GraphBuilder, Node], object]


def rewrite(graph: Graph, *rules: Rule, outputs: Sequence[str] | None = None) -> Graph:
    """One sweep that offers each node to the rules in turn, and copies it if none takes it."""
    builder = GraphBuilder.like(graph)
    for node in graph.nodes:
        if not any(rule(builder, node) for rule in rules):
            builder.append(node)
    return builder.build(graph.outputs if outputs is None else outputs)


def rewrite_where(graph: Graph, matches: Callable[[Node], object], rule: Rule) -> Graph:
    """Applies a rule to the nodes that match. If none does, the graph is not even copied."""
    matched = {node.name for node in graph.nodes if matches(node)}
    if not matched:
        return graph
    return rewrite(graph, lambda builder, node: node.name in matched and rule(builder, node))
