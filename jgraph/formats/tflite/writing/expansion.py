"""Replaces ops with simpler ones, by rules that may use ops which have rules of their own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jgraph import ops
from jgraph.ir import Descriptor, Graph, GraphBuilder, Node, Op
from jgraph.passes.fold_constants import fold_node

# A tensor's name, an array, a number that takes the type of the tensors beside it, or None for an input left out.
Operand = str | np.ndarray | float | None
# Called with the expansion, the op and the node's inputs. It returns None to leave the node as it is.
Rule = Callable[..., object]
Rules = Mapping[type[Op], Rule]


class Expansion:
    """Adds the nodes that stand for one node."""

    def __init__(self, builder: GraphBuilder, node: Node, rules: Rules) -> None:
        self.builder = builder
        self.node = node
        self.rules = rules

    def __call__(self, op: Op, *operands: Operand) -> str:
        """Adds a step on the way, and returns its result."""
        name = self.fresh(op.name.lower())
        self.add(Node(name, op, self._inputs(name, operands), (name,)))
        return name

    def finish(self, op: Op, *operands: Operand) -> str:
        """Adds the last step, which takes over the node's name and its output."""
        self.add(replace(self.node, op=op, inputs=self._inputs(self.node.name, operands)))
        return self.node.output

    def keep(self, op: Op, *operands: Operand) -> str:
        """Adds the last step as `finish` does, but offers it to no rule."""
        return self.builder.append(replace(self.node, op=op, inputs=self._inputs(self.node.name, operands))).output

    def finish_with(self, results: Sequence[str]) -> bool:
        """Makes these tensors the node's outputs."""
        for result, output in zip(results, self.node.outputs):
            self.add(Node(self.fresh("output"), ops.Identity(), (result,), (output,)))
        return True

    def add(self, node: Node) -> None:
        """Adds a node, folded if its inputs are constants, and otherwise expanded if it has a rule."""
        if fold_node(self.builder, node):
            return
        rule = self.rules.get(type(node.op))
        if not rule or rule(Expansion(self.builder, node, self.rules), node.op, *node.inputs) is None:
            self.builder.append(node)

    def fresh(self, step: str) -> str:
        """An unused name for a part of the node."""
        return self.builder.fresh(f"{self.node.name}/{step}")

    def descriptor(self, tensor: str) -> Descriptor:
        return self.builder.descriptors[tensor]

    def shape(self, tensor: str) -> tuple[int, ...]:
        return self.builder.descriptors[tensor].shape

    def value(self, tensor: str) -> np.ndarray | None:
        """A constant's values; None for any other tensor."""
        return self.builder.constants.get(tensor)

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        """A step that reshapes. A size of 0 keeps the input's, and -1 takes the rest."""
        return x if self.descriptor(x).dims == tuple(shape) else self(ops.Reshape(), x, np.array(shape, np.int64))

    def transpose(self, x: str, permutation: Sequence[int]) -> str:
        """A step that permutes axes."""
        return x if list(permutation) == sorted(permutation) else self(ops.Transpose(tuple(permutation)), x)

    def slice(self, x: str, axis: int, start: int, end: int, step: int = 1) -> str:
        """A step that slices one axis."""
        return self(ops.Slice(), x, *(np.array([value], np.int64) for value in (start, end, axis, step)))

    def _inputs(self, name: str, operands: Sequence[Operand]) -> tuple[str, ...]:
        dtypes = [self.descriptor(operand).dtype for operand in operands if isinstance(operand, str) and operand]
        dtype: Any = next((each for each in dtypes if each.kind != "b"), np.float32)
        inputs = []
        for operand in operands:
            if operand is None or isinstance(operand, str):
                inputs.append(operand or "")
            else:
                value = operand if isinstance(operand, np.ndarray) else np.array(operand, dtype)
                inputs.append(self.builder.constant(value, self.builder.fresh(f"{name}/constant")))
        while inputs and not inputs[-1]:
            inputs.pop()
        return tuple(inputs)


def expand(graph: Graph, rules: Rules, shapes: Mapping[str, Sequence[int]] | None = None) -> Graph:
    """A graph with its constants folded and its nodes expanded.

    Args:
        shapes: A shape for every input, to fix the sizes that may vary. Arithmetic on shapes then folds away.
    """
    if shapes is not None:
        fixed = {name: replace(graph.descriptors[name], shape=tuple(shapes[name]), dynamic=()) for name in graph.inputs}
        graph = replace(graph, descriptors=fixed)
    builder = GraphBuilder.like(graph)
    for node in graph.nodes:
        Expansion(builder, node, rules).add(node)
    return builder.build(graph.outputs)
