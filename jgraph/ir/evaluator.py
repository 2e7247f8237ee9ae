"""The one evaluator. Running, folding, calibration and training differ only in the tap that they pass it."""

from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from jgraph.errors import Error, ShapeError, UnsupportedError
from jgraph.ir.graph import Graph, Node
from jgraph.ir.op import Op
from jgraph.numerics.arrays import Array

# Sees each tensor by name as it is made, and returns what its consumers get.
Tap = Callable[[str, Array], Array]

# Shape arithmetic is tiny. Anything larger is not worth computing just to learn shapes.
LARGEST_TRACKED_VALUE = 1024

# What NumPy, JAX and the ops raise for inputs that do not fit.
MISFITS = (TypeError, ValueError, IndexError, ZeroDivisionError, OverflowError, AssertionError)


def evaluate(graph: Graph, values: Mapping[str, Array], tap: Tap | None = None) -> dict[str, Array]:
    """The graph's outputs, from `values` for its inputs and for any constants to replace.

    A node whose inputs are all NumPy arrays is folded in NumPy, also while JAX traces. That keeps shape arithmetic
    concrete and in its declared 64 bits. Pass JAX arrays for whatever belongs in the compiled program.
    """
    tensors = {**graph.constants, **values}
    for name in graph.inputs if tap else ():
        tensors[name] = tap(name, tensors[name])  # type: ignore[misc]
    for node in graph.nodes:
        inputs = [tensors[name] if name else None for name in node.inputs]
        try:
            results = _apply(node, inputs)
        except MISFITS as error:
            raise misfit(node, inputs, error) from error
        for name, value in zip(node.outputs, results):
            tensors[name] = tap(name, value) if tap else value
    return {name: tensors[name] for name in graph.outputs}


def static_tensors(graph: Graph) -> set[str]:
    """The tensors whose values must be known while tracing, because shapes depend on them."""
    static = _deciding_subgraphs(graph)
    for node in reversed(graph.nodes):
        if node.op.reads_values and not static.isdisjoint(node.outputs):
            static.update(node.inputs)
        static.update(node.input(index) for index in node.op.static_inputs)
    return static - {""}


def call(op: Op, inputs: Sequence[Array]) -> tuple[Array, ...]:
    """An op's outputs, always as a tuple."""
    results = op(*inputs)
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def fold(op: Op, inputs: Sequence[Array]) -> tuple[np.ndarray, ...]:
    """An op's outputs as NumPy arrays of their declared dtypes, computed now."""
    with jax.ensure_compile_time_eval(), jax.enable_x64(True), np.errstate(all="ignore"):
        return tuple(np.asarray(value) for value in call(op, inputs))


def narrow(value: np.ndarray, name: str) -> np.ndarray:
    """A NumPy array in the dtype that JAX computes in, refusing integers that would wrap."""
    dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    if dtype == value.dtype:
        return value
    if dtype.kind in "iu" and value.size:
        wide, limits = np.iinfo(value.dtype), np.iinfo(dtype)
        # The extremes of a type mean "no bound", which the narrow type's extremes say as well.
        unbounded = (value == wide.max) | (value <= wide.min + 1)
        clipped = np.clip(value, limits.min, limits.max)
        if (lost := value[(clipped != value) & ~unbounded]).size:
            raise UnsupportedError(
                f"tensor {name!r} holds {lost[0]}, which does not fit the {dtype} that JAX computes in. "
                "Run it under `jax.enable_x64(True)`."
            )
        value = clipped
    with np.errstate(over="ignore"):
        return np.asarray(value, dtype)


def misfit(node: Node, inputs: Sequence[Array], error: Exception) -> Error:
    """The error for a node that cannot take its inputs."""
    given = " and ".join(
        f"{value.dtype.name}[{','.join(map(str, value.shape))}] from {name!r}"
        for name, value in zip(node.inputs, inputs)
        if name
    )
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    return ShapeError(f"{node} cannot take {given or 'no inputs'}: {reason}.")


def data_dependent(node: Node, index: int) -> Error:
    """The error for a node whose output shape cannot be known while tracing."""
    return UnsupportedError(
        f"the shape that {node} gives depends on the values in {node.inputs[index]!r}, which are known only at run "
        "time. Cut the graph before it with outputs=."
    )


def _deciding_subgraphs(graph: Graph) -> set[str]:
    """The small inputs of subgraphs that follow from constants and shapes alone: conditions, counts and sizes."""
    known = set(graph.constants)
    deciding: set[str] = set()
    for node in graph.nodes:
        if node.op.subgraphs:
            weights = {node.inputs[index] for index, _ in graph.weight_inputs(node)}
            candidates = (known.intersection(node.inputs) - weights) & graph.descriptors.keys()
            deciding.update(name for name in candidates if graph.descriptors[name].size <= LARGEST_TRACKED_VALUE)
        if not node.op.reads_values or known.issuperset(filter(None, node.inputs)):
            known.update(node.outputs)
    return deciding


def _apply(node: Node, inputs: list[Array]) -> tuple[Array, ...]:
    op = node.op
    if not op.reads_values or not any(isinstance(value, jax.Array) for value in inputs):
        return fold(op, inputs)
    static = op.static_inputs
    for index, value in enumerate(inputs):
        if index in static and isinstance(value, jax.core.Tracer):
            raise data_dependent(node, index)
        if index in static and value is not None:
            inputs[index] = np.asarray(value)
        elif isinstance(value, np.ndarray) and not op.subgraphs:
            inputs[index] = narrow(value, node.inputs[index])
    return call(op, inputs)
