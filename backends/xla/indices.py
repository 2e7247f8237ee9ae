"""Refuses a batch that holds an index beyond the end of what it indexes, such as an unknown token id.

A compiled program cannot raise an error: it would read some other value. So before a batch runs, the few nodes that
lead from the inputs to each index are computed in NumPy, and the indices are checked there.
"""

import functools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from jgraph import ops
from jgraph.backends.devices import to_host
from jgraph.errors import DataError
from jgraph.ir import Graph, Node, Op
from jgraph.ir.evaluator import MISFITS, fold, misfit, static_tensors, stray_index
from jgraph.ir.inference import Example, Spec, infer
from jgraph.ir.range_rules import SameAsInput
from jgraph.numerics.arrays import Array
from jgraph.ops.base import Elementwise
from jgraph.ops.reductions import Cumulative, Reduce

# For a tensor that NumPy can compute cheaply, the model's inputs whose values it depends on.
Origins = Mapping[str, frozenset[str]]
# Each given tensor's name and type, and its values if they decide shapes.
Signature = tuple[tuple[str, Spec, bytes | None], ...]


class IndexCheck:
    """Checks the indices in a graph that follow from its inputs without passing through a layer.

    Args:
        graph: A lowered graph or one of its subgraphs.
        origins: The origins of each tensor that is given from outside, if its values are available.

    Attributes:
        needed: The tensors whose values the check reads.
        needed_from_outside: The inputs and parameters among those.
    """

    def __init__(self, graph: Graph, origins: Origins) -> None:
        self._graph = graph
        self._origins = dict.fromkeys(graph.constants, frozenset[str]()) | dict(origins)
        self._bodies: dict[Graph, IndexCheck] = {}
        self._checked: set[str] = set()
        self.needed: set[str] = set()
        for node in graph.nodes:
            self._follow(node)
        self._nodes: list[Node] = []
        for node in reversed(graph.nodes):
            is_needed = not self.needed.isdisjoint(node.outputs)
            if is_needed and node.op.reads_values:
                self.needed.update(filter(None, node.inputs))
            if is_needed or node.name in self._checked:
                self._nodes.append(node)
        self._nodes.reverse()
        computed = {name for node in self._nodes for name in node.outputs}
        self.needed_from_outside = self.needed - computed - graph.constants.keys()
        self._infer = functools.lru_cache(maxsize=8)(self._infer_shapes)

    def __call__(self, given: Mapping[str, Array]) -> None:
        """Raises a `DataError` for the first stray index. `given` holds the graph's inputs and parameters."""
        if self._nodes:
            self._run(given, lambda: given)

    def _follow(self, node: Node) -> None:
        op, origins = node.op, self._origins
        read = [name for name in node.inputs if name and op.reads_values]
        if _is_cheap(op) and all(name in origins for name in read):
            origins.update(dict.fromkeys(node.outputs, frozenset[str]().union(*(origins[name] for name in read))))
        if op.index_input is not None and self._index_origins(node):
            deciding = [node.input(index) for index in (op.index_input, *op.static_inputs) if node.input(index)]
            if all(name in origins for name in deciding):
                self._checked.add(node.name)
                self.needed.update(deciding)
        for body, sources in self._body_inputs(node):
            check = IndexCheck(body, {inner: origins[outer] for inner, outer in sources.items() if outer in origins})
            if check._nodes:
                self._bodies[body] = check
                self._checked.add(node.name)
                self.needed.update(outer for inner, outer in sources.items() if inner in check.needed)
                self.needed.update(node.inputs[:1] if isinstance(op, ops.If) else ())

    def _index_origins(self, node: Node) -> frozenset[str]:
        """The model's inputs that a node's indices follow from."""
        position = node.op.index_input
        return frozenset() if position is None else self._origins.get(node.input(position), frozenset())

    def _body_inputs(self, node: Node) -> Iterator[tuple[Graph, dict[str, str]]]:
        """Each subgraph that can be checked, with the outer tensor behind each input that no earlier step changes."""
        op = node.op
        if isinstance(op, ops.If) and node.inputs[0] in self._origins:
            for body in op.subgraphs:
                yield body, dict(zip(body.inputs, node.inputs[1:]))
        elif isinstance(op, ops.Scan):
            yield op.body, dict(zip(op.body.inputs[op.num_states :], node.inputs[op.num_states :]))

    def _run(self, given: Mapping[str, Array], all_given: Callable[[], Mapping[str, Array]]) -> None:
        """`all_given` has at least the shape of every tensor from outside. It is slow, and seldom needed."""
        values = {name: to_host(given[name]) for name in self.needed_from_outside}

        def example(name: str) -> Example:
            if (value := values.get(name, self._graph.constants.get(name))) is not None:
                return value
            descriptor = self._graph.descriptors.get(name)
            if descriptor is not None and not any(descriptor.dynamic):
                return Spec(descriptor.shape, descriptor.dtype)
            return self._infer(_signature(all_given(), static_tensors(self._graph)))[name]

        for node in self._nodes:
            if node.op.subgraphs:
                self._run_bodies(node, example)
                continue
            inputs = [example(name) if name else None for name in node.inputs]
            try:
                fault = stray_index(node.op, inputs) if node.name in self._checked else None
                if not fault and not self.needed.isdisjoint(node.outputs):
                    values.update(zip(node.outputs, fold(node.op, inputs)))
            except MISFITS as error:
                raise misfit(node, inputs, error) from error
            if fault:
                sources = " or ".join(map(repr, sorted(self._index_origins(node))))
                raise DataError(f"input {sources} does not fit {node}: {fault}.")

    def _run_bodies(self, node: Node, example: Callable[[str], Example]) -> None:
        op = node.op
        if isinstance(op, ops.If):
            branch = op.then_branch if np.asarray(example(node.inputs[0])).item() else op.else_branch
            if branch in self._bodies:
                self._bodies[branch]._run_on(dict(zip(branch.inputs, node.inputs[1:])), example)
        elif isinstance(op, ops.Scan):
            scanned = node.inputs[op.num_states : op.num_states + op.num_scan_inputs]
            axes = dict(zip(scanned, op.scan_input_axes or (0,) * len(scanned)))
            for step in range(example(scanned[0]).shape[axes[scanned[0]]]):
                at_step = functools.partial(_at_step, example, axes, step)
                self._bodies[op.body]._run_on(dict(zip(op.body.inputs, node.inputs)), at_step)

    def _run_on(self, sources: Mapping[str, str], outer_example: Callable[[str], Example]) -> None:
        given = {inner: outer_example(outer) for inner, outer in sources.items() if inner in self.needed}
        self._run(given, lambda: {inner: outer_example(outer) for inner, outer in sources.items()})

    def _infer_shapes(self, signature: Signature) -> dict[str, Example]:
        given: dict[str, Example] = {
            name: spec if data is None else np.frombuffer(data, spec.dtype).reshape(spec.shape)
            for name, spec, data in signature
        }
        return infer(self._graph, given)


def _is_cheap(op: Op) -> bool:
    """Whether an op is index arithmetic, which costs next to nothing beside a layer."""
    arithmetic = Elementwise | Reduce | Cumulative | ops.Concat | ops.Pad | ops.Range
    moves_values = isinstance(op.ranges, SameAsInput) and not isinstance(op, ops.MaxPool)
    return not isinstance(op, ops.Print) and (isinstance(op, arithmetic) or moves_values or not op.reads_values)


def _signature(given: Mapping[str, Array], static: set[str]) -> Signature:
    def known(name: str, value: Array) -> bytes | None:
        return value.tobytes() if name in static and isinstance(value, np.ndarray) else None

    return tuple((name, Spec(value.shape, value.dtype), known(name, value)) for name, value in given.items())


def _at_step(example: Callable[[str], Example], axes: Mapping[str, int], step: int, name: str) -> Example:
    """What a Scan's body sees of an outer tensor at one step."""
    value = example(name)
    if name not in axes:
        return value
    if isinstance(value, Spec):
        return Spec(tuple(np.delete(value.shape, axes[name]).tolist()), value.dtype)
    return np.asarray(value.take(step, axes[name]))
