"""A lowered graph without its parameters: what gets traced, and the key under which its compilation is kept."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from jgraph import ops
from jgraph.backends.xla.indices import IndexCheck
from jgraph.backends.xla.inputs import Pinned
from jgraph.ir import Graph, Op, evaluate
from jgraph.ir.evaluator import static_tensors
from jgraph.numerics.arrays import Array, is_64_bit, keep_width, to_jax
from jgraph.passes.layout_rules import Order

# Sees a tensor as it is stored, whose axis i is the declared axis `axes[i]`, and returns what its consumers get.
Tap = Callable[[str, Array, Order], Array]


@dataclass(frozen=True, eq=False)
class Code:
    """Equal codes compute the same function of their parameters and inputs.

    Attributes:
        graph: The kernels, with only those constants that must be known while tracing.
        outputs: The source graph's outputs.
        kept: The declared name and the order of each tensor to tap, by its name in `graph`.
        platform: The kind of device that the kernels suit.
    """

    graph: Graph = field(repr=False)
    outputs: tuple[str, ...]
    kept: Mapping[str, tuple[str, Order]]
    platform: str

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Code) and self._identity == other._identity)

    def __hash__(self) -> int:
        return self._hash

    def apply(self, params: Mapping[str, Array], inputs: Mapping[str, Any], tap: Tap | None = None) -> dict[str, Array]:
        """The outputs by name."""
        values = {**params, **{name: self._operand(name, value) for name, value in inputs.items()}}

        def tapped(name: str, value: Array) -> Array:
            return tap(self.kept[name][0], value, self.kept[name][1]) if tap and name in self.kept else value

        # On a GPU, JAX's default would round float32 products to TF32.
        reduced = self.platform != "cpu" and jax.default_matmul_precision.value is None
        with jax.default_matmul_precision("highest") if reduced else contextlib.nullcontext():
            results = evaluate(self.graph, values, tapped if tap else None)
        return {name: to_jax(results[name]) for name in self.outputs}

    def pin(self, inputs: Mapping[str, Array], params: Mapping[str, Array] | None = None) -> dict[str, Any]:
        """A batch that is ready for `jit`: inputs that decide shapes stay static, and 64-bit ones keep their width.

        Raises:
            DataError: An input leads to an index that is out of bounds. Traced values cannot be checked.
        """
        given = {**(params or {}), **inputs}
        needed = [given.get(name) for name in self._check_indices.needed_from_outside]
        if not any(value is None or isinstance(value, jax.core.Tracer) for value in needed):
            self._check_indices(given)

        def ready(name: str, value: Array) -> Any:
            if name in self.static_inputs and not isinstance(value, jax.core.Tracer):
                return Pinned.of(value)
            return keep_width(value)

        return {name: ready(name, value) for name, value in inputs.items()}

    @cached_property
    def static_inputs(self) -> frozenset[str]:
        """The inputs whose values decide shapes."""
        return frozenset(static_tensors(self.graph).intersection(self.graph.inputs))

    @cached_property
    def multiplies_only_float32(self) -> bool:
        """Whether no kernel multiplies codes or floats of another width."""
        return _multiplies_only_float32(self.graph)

    def _operand(self, name: str, value: Any) -> Array:
        if isinstance(value, Pinned):
            return value.value
        if name in self.static_inputs:
            return value
        # A caller's own `jit` narrows 64-bit inputs, but what is computed from them still needs the declared width.
        dtype = self.graph.descriptors[name].dtype
        return to_jax(value, dtype if is_64_bit(dtype) else None)

    @cached_property
    def _check_indices(self) -> IndexCheck:
        graph = self.graph
        params = {name for node in graph.nodes for name in node.inputs if graph.producer(name) is None}
        origins = dict.fromkeys(params, frozenset[str]()) | {name: frozenset([name]) for name in graph.inputs}
        return IndexCheck(graph, origins)

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        return _structure(self.graph), self.outputs, frozenset(self.kept.items()), self.platform

    @cached_property
    def _hash(self) -> int:
        return hash(self._identity)


def split_parameters(graph: Graph) -> tuple[Graph, dict[str, np.ndarray]]:
    """The graph with only its structural constants, and the others, which become arguments."""
    static = static_tensors(graph)
    # XLA turns a power into products only if it sees the exponent.
    static.update(node.inputs[1] for node in graph.nodes if isinstance(node.op, ops.Pow))
    fixed = {name: value for name, value in graph.constants.items() if name in static or _is_index(value)}
    params = {name: value for name, value in graph.constants.items() if name not in fixed}
    return replace(graph, constants=fixed), params


def comparable(op: Op) -> Any:
    """A value that is equal for equal ops. An op itself compares its subgraphs only by identity."""
    if not op.subgraphs:
        return op
    values = (getattr(op, each.name) for each in fields(op))
    return type(op), *(_structure(value) if isinstance(value, Graph) else value for value in values)


def _multiplies_only_float32(graph: Graph) -> bool:
    other_types = {"int8", "uint8", "bfloat16", "float64"}
    has_other_type = any(descriptor.dtype.name in other_types for descriptor in graph.descriptors.values())
    bodies = [body for node in graph.nodes for body in node.op.subgraphs]
    return not has_other_type and all(map(_multiplies_only_float32, bodies))


def _is_index(value: np.ndarray) -> bool:
    return value.dtype in (np.int64, np.uint64, np.bool_) or (value.dtype == np.int32 and value.size <= 8)


def _structure(graph: Graph) -> tuple[Any, ...]:
    """A value that is equal for graphs that differ at most in their parameters' values."""
    nodes = tuple((node.name, comparable(node.op), node.inputs, node.outputs) for node in graph.nodes)
    constants = frozenset((name, Pinned.of(value)) for name, value in graph.constants.items())
    given = {name for node in graph.nodes for name in node.inputs if name and graph.producer(name) is None}
    shapes = frozenset((name, graph.descriptors[name].dims) for name in given)
    return nodes, graph.inputs, graph.outputs, constants, shapes
