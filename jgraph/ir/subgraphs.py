"""Builds the graphs that ops such as If and Scan run."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jgraph.errors import GraphError, ShapeError, UnsupportedError
from jgraph.ir.builder import GraphBuilder
from jgraph.ir.descriptor import Descriptor
from jgraph.ir.graph import Graph, Node
from jgraph.numerics.arrays import is_float


class SubgraphBuilder(GraphBuilder):
    """Builds a subgraph of what `outer` builds.

    A branch need not fit the example shapes, for it may be meant for others. So a node that does not fit is kept,
    and its outputs have no descriptors. The op that runs the subgraph raises the error if the node is reached.
    """

    def __init__(self, outer: GraphBuilder, name: str = "body") -> None:
        super().__init__(name)
        self.outer = outer
        self.captured: dict[str, str] = {}
        self._untyped: set[str] = set()

    def __contains__(self, tensor: str) -> bool:
        return tensor in self.descriptors or tensor in self._untyped

    def parameter(self, name: str, descriptor: Descriptor | None) -> str:
        """Declares an input that the op supplies, such as a loop's state. Its shape may differ from step to step."""
        if descriptor is None:
            self._untyped.add(name)
            self.inputs.append(name)
        else:
            self.input(name, descriptor)
        self._varying.add(name)
        return name

    def capture(self, tensor: str) -> str:
        """The name here of a tensor of the outer graph. A constant is shared, so that it can be folded."""
        if tensor not in self.captured:
            name, outer = self.fresh(tensor), self.outer
            self.captured[tensor] = name
            if tensor in outer.constants:
                return self.constant(outer.constants[tensor], name)
            if tensor in outer.descriptors:
                self._define(name, outer.descriptors[tensor], outer.examples[tensor])
            else:
                self._untyped.add(name)
            if outer.is_resizable(tensor):
                self._doubled[name] = outer._doubled[tensor]
            if not outer.is_fixed(tensor):
                self._varying.add(name)
        return self.captured[tensor]

    def origin(self, name: str) -> str | None:
        """The outer tensor that has this name here, if it is a captured one."""
        return next((tensor for tensor, own in self.captured.items() if own == name), None)

    def append(self, node: Node) -> Node:
        if self._untyped.isdisjoint(node.inputs):
            try:
                return super().append(node)
            except (ShapeError, UnsupportedError):
                if not node.outputs:
                    raise
        if any(name in self for name in node.outputs) or not all(name in self for name in node.inputs if name):
            raise GraphError(f"{node} must read tensors that exist and write new ones.")
        self._untyped.update(node.outputs)
        self._varying.update(node.outputs)
        self.reserve((node.name, *node.outputs))
        self.nodes.append(node)
        return node


def close(bodies: Sequence[tuple[SubgraphBuilder, Sequence[str]]]) -> tuple[list[Graph], list[str]]:
    """The subgraphs of one node, from each one's builder and outputs, and the outer tensors that they capture.

    Each subgraph takes all the captured tensors after its own inputs. Float weights move to the outer graph.
    """
    graphs = [builder.build(outputs) for builder, outputs in bodies]
    hoisted: list[str] = []
    captures = [_captures(builder, graph, hoisted) for (builder, _), graph in zip(bodies, graphs)]
    captured = list(dict.fromkeys(tensor for names in captures for tensor in names))
    closed = []
    for (builder, _), graph, names in zip(bodies, graphs, captures):
        inputs = {tensor: names.get(tensor) or builder.fresh(tensor) for tensor in captured}
        known = builder.outer.descriptors
        descriptors = {
            **{name: known[tensor] for tensor, name in inputs.items() if tensor in known},
            **graph.descriptors,
        }
        constants = {name: value for name, value in graph.constants.items() if name not in names.values()}
        closed.append(
            replace(graph, inputs=(*graph.inputs, *inputs.values()), constants=constants, descriptors=descriptors)
        )
    return closed, captured


def _captures(builder: SubgraphBuilder, graph: Graph, hoisted: list[str]) -> dict[str, str]:
    """The outer tensors that a subgraph needs, each with its name inside. New outer weights join `hoisted`."""
    outer = builder.outer
    used = {*graph.outputs, *(name for node in graph.nodes for name in node.inputs)}
    names = {tensor: name for tensor, name in builder.captured.items() if name in used and name not in graph.constants}
    weights = (node.inputs[index] for node in graph.nodes for index, _ in graph.weight_inputs(node))
    for name in dict.fromkeys(weights):
        value = graph.constants.get(name)
        if value is None or not is_float(value.dtype):
            continue
        # Two branches often fold the same weights.
        equal = (other for other in hoisted if other not in names and _same(outer.constants[other], value))
        tensor = builder.origin(name) or next(equal, None) or outer.constant(value, outer.fresh(name))
        hoisted.append(tensor)
        names[tensor] = name
    return names


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.dtype == b.dtype and np.array_equal(a, b)
