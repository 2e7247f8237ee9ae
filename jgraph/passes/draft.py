"""A builder for passes that already know every descriptor."""

from dataclasses import replace
from typing import Self

from jgraph.ir import Descriptor, Graph, GraphBuilder, Node, Op


class Draft(GraphBuilder):
    """Rebuilds a graph without inferring shapes, which would cost about as much as tracing it."""

    @classmethod
    def of(cls, graph: Graph) -> Self:
        """A draft with a graph's inputs, constants and descriptors, but none of its nodes."""
        draft = cls(graph.name, graph.metadata)
        draft.inputs.extend(graph.inputs)
        draft.constants.update(graph.constants)
        draft.descriptors.update(graph.descriptors)
        draft.reserve([*graph.descriptors, *(node.name for node in graph.nodes)])
        return draft

    def append(self, node: Node) -> Node:
        """Adds a node whose outputs have descriptors already."""
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(node.outputs, node))
        return node

    def describe(self, wanted: str, descriptor: Descriptor) -> str:
        """A fresh name for a tensor that a node is about to write."""
        name = self.fresh(wanted)
        self.descriptors[name] = descriptor
        return name

    declare = describe  # type: ignore[assignment]

    def write(self, name: str, op: Op, *inputs: str) -> str:
        """Adds a node under a fresh name that writes one declared tensor."""
        return self.append(Node(self.fresh(f"{name}/{op.name.lower()}"), op, inputs, (name,))).output

    def swap(self, node: Node, op: Op, *inputs: str) -> Node:
        """Adds a node with another op and inputs that gives the same outputs."""
        return self.append(replace(node, op=op, inputs=inputs))
