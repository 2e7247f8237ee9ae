"""A rough model of the time that a graph takes, in integer multiply-adds. It ranks repairs, and decides no result."""

import numpy as np

from jgraph import ops
from jgraph.ir import Graph, Node
from jgraph.quantization.placement.gates import is_gated
from jgraph.quantization.plan import Plan
from jgraph.targets import Costs

# A SiLU or hard swish on codes takes several kernels, each slow for its size: this many times a plain op's time.
GATED_SLOWDOWN = 6


def multiply_adds(graph: Graph, node: Node) -> float:
    """A node's products with its weights, at the graph's example shapes."""
    count = 0.0
    for index, axis in graph.weight_inputs(node):
        weight = graph.descriptors[node.inputs[index]]
        if index and weight.size:
            count += weight.size / weight.shape[axis]
    return count * _values(graph, node)


def work(graph: Graph, node: Node) -> float:
    """A node's multiply-adds, with its memory traffic counted in the same unit."""
    return multiply_adds(graph, node) + Costs().memory * _values(graph, node)


def total_work(graph: Graph) -> float:
    """The `work` of all nodes."""
    return sum(work(graph, node) for node in graph.nodes)


class TimeModel:
    """The time of a plan's graph if some of its integer layers are promoted: to float, or else to 16 bits.

    Attributes:
        layers: The layers that are on integer kernels, each with its place in the masks that `time` takes.
        promoted_time: The time with all of them promoted.
    """

    def __init__(self, plan: Plan) -> None:
        graph, costs = plan.graph, plan.target.costs
        integer = [node for node in graph.nodes if is_integer_layer(plan, node.name)]
        self.layers = {node.name: index for index, node in enumerate(integer)}
        product = costs.wide_product if plan.target.integer_only else costs.float_product

        inner = {node.name: [TimeModel(body) for body in subgraph_plans(plan, node.name)] for node in graph.nodes}

        def promoted(node: Node) -> float:
            if inner[node.name]:
                return sum(model.promoted_time for model in inner[node.name])
            return product * multiply_adds(graph, node) + costs.memory * _values(graph, node)

        def on_codes(node: Node) -> float:
            if inner[node.name]:
                return sum(model.present_time for model in inner[node.name])
            slowdown = GATED_SLOWDOWN if is_gated(node.op) else 1
            return multiply_adds(graph, node) + slowdown * costs.memory * _values(graph, node)

        self.promoted_time = sum(map(promoted, graph.nodes))
        self._savings = np.array([promoted(node) - on_codes(node) for node in integer])
        # A tensor costs a conversion where one end is promoted and the other is not. The last place stands for float.
        outside = len(integer)
        has_convolutions = any(isinstance(node.op, ops.Conv) for node in integer)
        edges = {(outside, outside, 0.0)}
        for name in plan.sites.keys() - graph.constants.keys():
            writer, descriptor = plan.writer(name), graph.descriptors[name]
            source = self.layers.get(writer.name, outside) if writer else outside
            # Integer and float convolutions keep their channels in different orders.
            rate = costs.conversion if has_convolutions and descriptor.ndim > 2 else costs.memory
            readers = [self.layers.get(node.name, outside) for node in graph.consumers(name)] or [outside]
            edges.update((source, reader, rate * descriptor.size / len(readers)) for reader in readers)
        self._sources, self._readers, self._conversions = map(np.array, zip(*sorted(edges)))

    def time(self, promoted: np.ndarray) -> np.ndarray:
        """The time for each mask, along the last axis, of the layers that are promoted."""
        ends = np.concatenate([promoted, np.ones((*promoted.shape[:-1], 1), bool)], axis=-1)
        converted = ends[..., self._sources] != ends[..., self._readers]
        return self.promoted_time - ~promoted @ self._savings + converted @ self._conversions

    @property
    def present_time(self) -> float:
        """The time with no layer promoted."""
        return float(self.time(np.zeros(len(self.layers), bool)))


def subgraph_plans(plan: Plan, node: str) -> list[Plan]:
    """The plans of a node's subgraphs, if it has any with layers to quantize."""
    return [body for (name, _), body in plan.bodies.items() if name == node]


def has_integer_subgraphs(plan: Plan, node: str) -> bool:
    """Whether any activation is quantized inside a node."""
    bodies = subgraph_plans(plan, node)
    return any(x.sites or x.dynamic or any(has_integer_subgraphs(x, name) for name, _ in x.bodies) for x in bodies)


def is_integer_layer(plan: Plan, node: str) -> bool:
    """Whether a node computes on codes."""
    return node in plan.readers or node in plan.dynamic or has_integer_subgraphs(plan, node)


def _values(graph: Graph, node: Node) -> int:
    output = graph.descriptors.get(node.output)
    return output.size if output is not None and node.op.reads_values else 0
