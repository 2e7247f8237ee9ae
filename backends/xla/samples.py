"""Proves that a graph treats each sample of a batch by itself, so that the batch may be split or padded.

It infers every shape for two batch sizes. The one axis of a tensor that grows with the batch holds the samples. Each op
that reads such a tensor must declare that it keeps the slices along that axis apart, and no value but a shape may be
computed from the batch size.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np

from jgraph import ops
from jgraph.backends.xla.code import split_parameters
from jgraph.errors import Error
from jgraph.ir import Graph, Node
from jgraph.ir.evaluator import fold
from jgraph.ir.inference import Example, Spec, infer
from jgraph.ops.movement import Reshaping

# Ops whose static inputs only say how large the output is, so that the batch size may be among them.
SIZED_BY_INPUT = (ops.Reshape, ops.Expand, ops.Resize)
# Large and prime, so that arithmetic on the batch size is unlikely to give what it does for a small batch.
LARGE_BATCH = 1021


def keeps_samples_apart(graph: Graph) -> bool:
    """Whether row i of every output depends only on row i of the inputs, whatever else is in the batch."""
    inputs: dict[str, Example] = {name: _spec(graph, name) for name in graph.inputs}
    batched = batched_inputs(inputs)
    if not batched:
        return False
    return splits(split_parameters(graph)[0], inputs, batched, (inputs[batched[0]].shape[0], LARGE_BATCH))


def batched_inputs(inputs: Mapping[str, Example]) -> list[str]:
    """The inputs whose first axis may be the batch."""
    sizes = {name: value.shape[0] for name, value in inputs.items() if isinstance(value, Spec) and value.ndim}
    return [name for name, size in sizes.items() if size == next(iter(sizes.values()))]


def splits(graph: Graph, inputs: Mapping[str, Example], batched: Collection[str], sizes: tuple[int, int]) -> bool:
    """Whether a sample gives the same results in a batch of either size. Missing constants count as unknown."""
    if all(node.op.reads_values and not node.op.subgraphs for node in graph.nodes):
        # Nothing can depend on the batch size, so any two will do, and the builder has already inferred these.
        example = max(graph.descriptors[next(iter(batched))].shape[0], 1)
        sizes = (example, 2 * example)
    written = {name for node in graph.nodes for name in node.outputs}
    unknown = {name: _spec(graph, name) for name in graph.descriptors.keys() - written - graph.constants.keys()}

    def at(size: int) -> dict[str, Example]:
        resized = {name: Spec((size, *inputs[name].shape[1:]), inputs[name].dtype) for name in batched}
        return infer(graph, {**unknown, **inputs, **resized})

    try:
        proof = _Proof(graph, sizes, at(sizes[0]), at(sizes[1]), batched)
    except Error:
        return False
    return all(map(proof.passes, graph.nodes)) and all(
        proof.axes.get(name) == 0 and proof.first[name].shape[0] == sizes[0] for name in graph.outputs
    )


class _Proof:
    """Follows the batch. Each tensor holds samples along an axis, or holds a size, or is the same in any batch."""

    def __init__(
        self,
        graph: Graph,
        sizes: tuple[int, int],
        first: dict[str, Example],
        second: dict[str, Example],
        batched: Collection[str],
    ) -> None:
        self.graph = graph
        self.sizes = sizes
        # An example of every tensor, for the first and for the second batch size.
        self.first = first
        self.second = second
        self.axes = dict.fromkeys(batched, 0)
        self.size_dependent: set[str] = set()

    def passes(self, node: Node) -> bool:
        op = node.op
        carriers = {index: self.axes[name] for index, name in enumerate(node.inputs) if name in self.axes}
        sized = {index for index, name in enumerate(node.inputs) if name in self.size_dependent}
        if not carriers and not sized:
            return True
        # Expand makes equal samples out of a tensor that has none.
        if not op.reads_values or not (carriers or isinstance(op, ops.Expand)):
            return self._computes_sizes(node)
        if op == ops.Gather(0) and carriers == {0: 0} and sized == {1}:
            return self._gathers_own_rows(*node.inputs) and self._carries_samples(node, node.output)
        if sized and not (isinstance(op, SIZED_BY_INPUT) and sized.issubset(op.static_inputs)):
            return False
        for examples in (self.first, self.second):
            inputs = [examples[name] if name else None for name in node.inputs]
            if any(i in op.static_inputs or not op.keeps_apart(i, axis, inputs) for i, axis in carriers.items()):
                return False
        return all(self._carries_samples(node, name) for name in node.outputs)

    def _computes_sizes(self, node: Node) -> bool:
        for name in node.outputs:
            first, second = self.first[name], self.second[name]
            if isinstance(first, Spec) or isinstance(second, Spec) or not np.array_equal(first, second):
                self.size_dependent.add(name)
        return True

    def _gathers_own_rows(self, data: str, indices: str) -> bool:
        """Whether every sample picks the same of its own rows, as in exported attention masks."""
        patterns: list[np.ndarray] = []
        for size, examples in zip(self.sizes, (self.first, self.second)):
            picked = self._values(indices, examples)
            rows = examples[data].shape[0] // size
            if not isinstance(picked, np.ndarray) or picked.shape[:1] != (size,):
                return False
            own = picked.reshape(size, -1) - rows * np.arange(size)[:, None]
            if ((own < 0) | (own >= rows)).any():
                return False
            patterns.extend(own)
        return all(np.array_equal(pattern, patterns[0]) for pattern in patterns)

    def _values(self, name: str, examples: dict[str, Example]) -> Example:
        """A tensor's values if they follow from shapes, also where inference found it too large to compute."""
        node = self.graph.producer(name)
        if node and isinstance(examples[name], Spec) and name not in self.axes:
            inputs = [self._values(source, examples) if source else None for source in node.inputs]
            if not any(isinstance(value, Spec) for value in inputs):
                examples.update(zip(node.outputs, fold(node.op, inputs)))
        return examples[name]

    def _carries_samples(self, node: Node, name: str) -> bool:
        first, second = self.first[name].shape, self.second[name].shape
        axes = [axis for axis, (a, b) in enumerate(zip(first, second)) if a != b]
        if len(first) != len(second) or len(axes) != 1:
            return False
        self.axes[name] = axis = axes[0]
        per_sample = first[axis] // self.sizes[0]
        if (first[axis], second[axis]) != (per_sample * self.sizes[0], per_sample * self.sizes[1]):
            return False
        source = node.inputs[0]
        if isinstance(node.op, Reshaping):
            return math.prod(first[:axis]) == math.prod(self.first[source].shape[: self.axes[source]])
        return True


def _spec(graph: Graph, name: str) -> Spec:
    return Spec(graph.descriptors[name].shape, graph.descriptors[name].dtype)
