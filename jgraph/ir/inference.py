"""Shapes and dtypes of every tensor, for one concrete size of the inputs."""

import functools
import inspect
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np

from jgraph.errors import ShapeError
from jgraph.ir.evaluator import LARGEST_TRACKED_VALUE, MISFITS, call, data_dependent, fold, misfit
from jgraph.ir.graph import Graph, Node
from jgraph.ir.op import Op
from jgraph.numerics.arrays import Array


class Spec(NamedTuple):
    """A tensor whose values are not known."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


# A tensor's values where they follow from constants and shapes alone, otherwise its Spec.
Example = Spec | np.ndarray


def infer(graph: Graph, inputs: Mapping[str, Example]) -> dict[str, Example]:
    """An example of every tensor, given one of every input."""
    examples: dict[str, Example] = {**graph.constants, **inputs}
    for node in graph.nodes:
        examples.update(zip(node.outputs, infer_node(node, examples)))
    return examples


def infer_node(node: Node, examples: Mapping[str, Example]) -> tuple[Example, ...]:
    """Examples of a node's outputs. Raises an error that names the node if its inputs do not fit."""
    op = node.op
    inputs = [examples[name] if name else None for name in node.inputs]
    _check_input_count(node)
    if op.runs_on_host:
        try:
            return tuple(Spec(output.shape, output.dtype) for output in op.describe(inputs))
        except MISFITS as error:
            raise misfit(node, inputs, error) from error
    static = op.static_inputs
    for index in static:
        if node.input(index) and isinstance(inputs[index], Spec):
            raise data_dependent(node, index)
    keys = tuple(_key(value, index in static, bool(op.subgraphs)) for index, value in enumerate(inputs))
    try:
        # Ops with subgraphs hold weights, which a cache would keep alive.
        specs = _output_specs.__wrapped__(op, keys) if op.subgraphs else _output_specs(op, keys)
        known = not op.reads_values or not any(isinstance(value, Spec) for value in inputs)
        if known and all(spec.size <= LARGEST_TRACKED_VALUE for spec in specs):
            return fold(op, inputs)
    except (*MISFITS, AttributeError) as error:
        raise misfit(node, inputs, error) from error
    return specs


def _key(value: Example | None, static: bool, nested: bool) -> tuple[Spec, bytes | None] | None:
    """What an input adds to the key under which its node's output shapes are cached."""
    if value is None:
        return None
    # A subgraph may branch on any small value that is known.
    pinned = isinstance(value, np.ndarray) and (static or (nested and value.size <= LARGEST_TRACKED_VALUE))
    return Spec(value.shape, value.dtype), np.asarray(value).tobytes() if pinned else None


@functools.lru_cache(maxsize=16384)
def _output_specs(op: Op, keys: tuple[tuple[Spec, bytes | None] | None, ...]) -> tuple[Spec, ...]:
    inputs: list[Array] = [None] * len(keys)
    abstract = {}
    for index, key in enumerate(keys):
        if key is not None and key[1] is not None:
            inputs[index] = np.frombuffer(key[1], key[0].dtype).reshape(key[0].shape)
        elif key is not None:
            abstract[index] = jax.ShapeDtypeStruct(*key[0])
    specs: list[Spec] = []

    def trace(traced: dict[int, Array]) -> None:
        results = call(op, [traced.get(index, value) for index, value in enumerate(inputs)])
        specs.extend(Spec(tuple(map(int, value.shape)), np.dtype(value.dtype)) for value in results)

    with jax.enable_x64(True):
        jax.eval_shape(trace, abstract)
    return tuple(specs)


def _check_input_count(node: Node) -> None:
    least, most = _input_counts(type(node.op))
    if not least <= len(node.inputs) <= most or not all(node.inputs[:least]):
        if least == most:
            wanted = "1 input" if most == 1 else f"{most} inputs"
        else:
            wanted = f"{least} or more inputs" if most == math.inf else f"{least} to {most} inputs"
        given = [name for name in node.inputs if name]
        raise ShapeError(f"{node} takes {wanted}, not {len(given)}.")


@functools.cache
def _input_counts(op_type: type[Op]) -> tuple[int, float]:
    parameters = list(inspect.signature(op_type.__call__).parameters.values())[1:]
    named = [parameter for parameter in parameters if parameter.kind != parameter.VAR_POSITIONAL]
    required = [parameter for parameter in named if parameter.default is parameter.empty]
    return len(required), len(named) if len(named) == len(parameters) else math.inf
