"""Recovers layers from the primitives that JAX and ONNX exporters break them into."""

from collections.abc import Collection

from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.passes.recover import activations, gates, linear, normalization, reductions
from jgraph.passes.recover.matcher import Matcher

RULES = (*reductions.RULES, *gates.RULES, *activations.RULES, *normalization.RULES, *linear.RULES)


def recover_layers(graph: Graph, weights: Collection[str] = ()) -> Graph:
    """The same function, with one op for each layer that it spells out. That op writes the layer's last tensor.

    The constants named in `weights` may get new values later, so nothing is concluded from those they have now.
    """
    matcher = Matcher(GraphBuilder.like(graph), weights, graph)
    for node in graph.nodes:
        _recover(matcher, node)
    return matcher.builder.build(graph.outputs)


def _recover(matcher: Matcher, node: Node) -> None:
    if matcher.is_float(node.output):
        for kinds, rule in RULES:
            if isinstance(node.op, kinds) and rule(matcher, node):
                return
    matcher.builder.append(node)
