"""A record of how a traced graph's layers get their constants from the model's weights.

Quantizing folds all that away: a kernel is transposed, reshaped and merged with its batch norm. The record travels in
the graph's metadata, so that `to_params` can find the way back. It holds names and small settings, and no weights.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from jgraph import ops
from jgraph.formats.attributes import make_op
from jgraph.ir import Graph, Node, Op
from jgraph.ir.evaluator import fold
from jgraph.ir.range_rules import SameAsInput

SOURCES_KEY = "jgraph.weight_sources"
# The ops that the quantizer may fold into the layer before them.
AFFINE_OPS = (ops.BatchNormalization, ops.Add, ops.Sub, ops.Mul, ops.Div)
# A fixed constant in the record may be a shape or a value for each channel of an image, but no table.
LARGEST_CONSTANT = 16
DEEPEST = 12

# A weight's name, {"value", "dtype"} for a fixed constant, {"op", "attributes", "inputs", "output"}, or None.
Expression = Any


@dataclass(frozen=True)
class NodeSource:
    """Where one node's constants come from.

    Attributes:
        inputs: An expression for each input, or None for an activation.
        follows: For an op that may be folded, the node whose output it alone reads.
        op: For such an op, its name and attributes.
    """

    inputs: list[Expression]
    follows: str | None = None
    op: dict[str, Any] | None = None


def sources_metadata(graph: Graph, weights: Collection[str]) -> dict[str, str]:
    """The record for a graph whose constants of these names are the model's weights."""
    fixed = set(graph.constants)
    sources: dict[str, Any] = {}
    for node in graph.nodes:
        if fixed.issuperset(filter(None, node.inputs)):
            fixed.update(node.outputs)
            continue
        inputs = [_expression(graph, weights, name, DEEPEST) if name in fixed else None for name in node.inputs]
        activations = [name for name in node.inputs if name not in fixed]
        before = graph.producer(activations[0]) if len(activations) == 1 else None
        if isinstance(node.op, AFFINE_OPS) and before and before.name in sources and graph.sole_consumer(before.output):
            sources[node.name] = [inputs, before.name, _describe(node.op)]
        elif any(map(weights_in, inputs)):
            sources[node.name] = [inputs]
    return {SOURCES_KEY: json.dumps(sources, separators=(",", ":"))} if sources else {}


def read_sources(graph: Graph) -> dict[str, NodeSource]:
    """The record by node name; empty if the graph was not traced."""
    return {name: NodeSource(*fields) for name, fields in json.loads(graph.metadata.get(SOURCES_KEY, "{}")).items()}


def evaluate(expression: Expression, weights: Mapping[str, np.ndarray]) -> Any:
    """An expression's value with these weights."""
    if expression is None or isinstance(expression, str):
        return expression and weights[expression]
    if "value" in expression:
        return np.array(expression["value"], expression["dtype"])
    return fold(described_op(expression), [evaluate(each, weights) for each in expression["inputs"]])[
        expression["output"]
    ]


def described_op(description: Mapping[str, Any]) -> Op:
    return make_op(getattr(ops, description["op"]), description["attributes"])


def weights_in(expression: Expression) -> set[str]:
    """The names of the weights that an expression reads."""
    if isinstance(expression, str):
        return {expression}
    return set().union(*map(weights_in, (expression or {}).get("inputs", ())))


def only_moves(expression: Expression) -> bool:
    """Whether each of an expression's values is one of a weight's values."""
    if expression is None or isinstance(expression, str) or "value" in expression:
        return isinstance(expression, str)
    op = described_op(expression)
    moved = expression["inputs"] if isinstance(op, ops.Concat) else expression["inputs"][:1]
    return (isinstance(op, ops.Concat | ops.Gather) or isinstance(op.ranges, SameAsInput)) and all(
        map(only_moves, moved)
    )


def _expression(graph: Graph, weights: Collection[str], tensor: str, depth: int) -> Expression:
    """None if the tensor cannot be described in little space."""
    if tensor in weights:
        return tensor
    if tensor in graph.constants:
        value = graph.constants[tensor]
        return {"value": value.tolist(), "dtype": value.dtype.name} if value.size <= LARGEST_CONSTANT else None
    node: Node | None = graph.producer(tensor)
    if node is None or not depth or node.op.subgraphs or not hasattr(ops, node.op.name):
        return None
    inputs = [_expression(graph, weights, name, depth - 1) for name in node.inputs]
    if any(name and found is None for name, found in zip(node.inputs, inputs)):
        return None
    return _describe(node.op) | {"inputs": inputs, "output": node.outputs.index(tensor)}


def _describe(op: Op) -> dict[str, Any]:
    return {"op": op.name, "attributes": asdict(op)}
