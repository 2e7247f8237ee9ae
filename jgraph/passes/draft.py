"""A builder for passes that already know the shapes and dtypes of the tensors that they write."""

from dataclasses import replace
from typing import Self

from jgraph.ir import Descriptor, Graph, GraphBuilder, Node, Op
from jgraph.ir.descriptor import UNNAMED
from jgraph.ir.inference import Spec, infer_node


class Draft(GraphBuilder):
    """Rebuilds a graph from its existing descriptors, since inferring them again costs about as much as tracing it.

    Shapes are inferred only for a node that does not name its outputs.
    """

    @classmethod
    def of(cls, graph: Graph) -> Self:
        """A draft with all of a graph but its nodes."""
        draft = cls.succeeding(graph)
        draft.inputs.extend(graph.inputs)
        draft.constants.update(graph.constants)
        draft.descriptors.update(graph.descriptors)
        draft.reserve([*graph.descriptors, *(node.name for node in graph.nodes)])
        return draft

    def append(self, node: Node) -> Node:
        """Adds a node. If it names its outputs, they must have descriptors already."""
        if not node.outputs:
            node = self._describe_outputs(node)
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(node.outputs, node))
        return node

    def describe(self, wanted: str, descriptor: Descriptor) -> str:
        """A fresh name for a tensor that a node is about to write."""
        name = self.fresh(wanted)
        self.descriptors[name] = descriptor
        return name

    def write(self, tensor: str, op: Op, *inputs: str) -> str:
        """Adds a node named "tensor/op" that writes a described tensor."""
        return self.append(Node(self.step(tensor, op.name), op, inputs, (tensor,))).output

    def swap(self, node: Node, op: Op, *inputs: str) -> Node:
        """Adds a node with another op and inputs that gives the same outputs."""
        return self.append(replace(node, op=op, inputs=inputs))

    def _describe_outputs(self, node: Node) -> Node:
        inputs = {name: self.descriptors[name] for name in node.inputs if name}
        examples = {name: self.constants.get(name, Spec(found.shape, found.dtype)) for name, found in inputs.items()}
        results = infer_node(node, examples)
        node = self._name_outputs(node, len(results))
        may_vary = any(any(found.dynamic) for found in inputs.values())
        for name, result in zip(node.outputs, results):
            dynamic = (UNNAMED if may_vary else None,) * result.ndim
            self.descriptors[name] = Descriptor(result.shape, result.dtype, dynamic)
        self.reserve(node.outputs)
        return node
