"""Lowers a graph to a pure function of its parameters and inputs."""

import contextlib
import importlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgraph import ops
from jgraph.backends.devices import DeviceLike, find_device, replicate
from jgraph.backends.inputs import Pinned
from jgraph.backends.kernels import choose_kernels
from jgraph.backends.simulation import straight_through
from jgraph.ir import Graph, evaluate
from jgraph.ir.evaluator import fold, narrow, static_tensors
from jgraph.numerics.arrays import Array
from jgraph.passes.draft import Draft
from jgraph.passes.layout import LayoutChange
from jgraph.passes.layout_rules import Order

# Sees a tensor as it is stored, whose axis i is the declared axis `axes[i]`, and returns what its consumers get.
Tap = Callable[[str, Array, Order], Array]


@dataclass(frozen=True, eq=False)
class Code:
    """A program without its parameters. Equal codes compute the same function, so they can share a compilation.

    Attributes:
        graph: The kernels, with only those constants that must be known while tracing.
        outputs: The source graph's outputs.
        kept: The declared name and the order of each tensor to tap, by its name in `graph`.
        platform: The kind of device that the kernels suit.
    """

    graph: Graph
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
        reduced = self.platform != "cpu" and jax.config.jax_default_matmul_precision is None
        with jax.default_matmul_precision("highest") if reduced else contextlib.nullcontext():
            results = evaluate(self.graph, values, tapped if tap else None)
        return {name: _as_jax(results[name], name) for name in self.outputs}

    def pin(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        """A batch that is ready for `jit`: inputs that decide shapes stay static, and none wraps around in 32 bits."""

        def ready(name: str, value: Array) -> Any:
            if name in self.static_inputs and not isinstance(value, jax.core.Tracer):
                return Pinned.of(value)
            return narrow(value, name) if isinstance(value, np.ndarray) else value

        return {name: ready(name, value) for name, value in inputs.items()}

    @cached_property
    def static_inputs(self) -> frozenset[str]:
        """The inputs whose values decide shapes."""
        return frozenset(static_tensors(self.graph).intersection(self.graph.inputs))

    def _operand(self, name: str, value: Any) -> Array:
        if isinstance(value, Pinned):
            return value.value
        return value if name in self.static_inputs else _as_jax(value, name)

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        graph = self.graph
        constants = frozenset((name, Pinned.of(value)) for name, value in graph.constants.items())
        return graph.nodes, graph.inputs, constants, self.outputs, frozenset(self.kept.items()), self.platform

    @cached_property
    def _hash(self) -> int:
        return hash(self._identity)


@dataclass(frozen=True, eq=False)
class Program:
    """A graph as fast kernels, not yet jitted.

    Attributes:
        key: The function itself. It is hashable and holds no weights, so caches keep it and call `key.apply`.
        params: Weights and quantization parameters by name, as the kernels take them, on the device.
    """

    key: Code
    params: dict[str, Array] = field(repr=False)

    def apply(self, params: Mapping[str, Array], inputs: Mapping[str, Any], tap: Tap | None = None) -> dict[str, Array]:
        """The outputs by name. `tap` is called once for each kept tensor, in the graph's order."""
        return self.key.apply(params, inputs, tap)

    def pin(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        """A batch that is ready for `place` and `jit`. See `Code.pin`."""
        return self.key.pin(inputs)


def lower(
    graph: Graph, *, keep: Iterable[str] = (), device: DeviceLike = None, mesh: Any = None, integer: bool = False
) -> Program:
    """The graph as a differentiable function on the kernels that suit the device.

    Args:
        graph: Any graph. Its weights and scales may be inputs.
        keep: The tensors that `apply` shows to its tap.
        device: Where the parameters go.
        mesh: Devices that each get a copy of the parameters.
        integer: Whether to use the target runtime's own arithmetic in place of fake-quant.
    """
    code, values = translate(graph, tuple(keep), find_device(device, mesh).platform, integer)
    return Program(code, replicate({name: narrow(value, name) for name, value in values.items()}, device, mesh))


def translate(graph: Graph, keep: tuple[str, ...], platform: str, integer: bool) -> tuple[Code, dict[str, np.ndarray]]:
    """A graph's code for a platform, and its parameters on the host."""
    outputs, kept = graph.outputs, frozenset(keep)
    graph = select(graph, (*outputs, *keep))
    if integer:
        graph = importlib.import_module("jgraph.backends.integer").lower_integer(graph)
    else:
        graph = straight_through(graph, kept)
    graph, tapped_constants = _fold_constants(graph, keep)
    change = LayoutChange(graph, "channels_last", kept)
    stored = {change.stored(name)[0]: (name, change.stored(name)[1]) for name in keep}
    graph = change.draft.build([*map(change.view, outputs), *stored])
    graph, params = split_parameters(choose_kernels(graph, platform, exact=integer))
    return Code(graph, outputs, stored, platform), {**params, **tapped_constants}


def select(graph: Graph, outputs: Iterable[str]) -> Graph:
    """The part of a graph that computes these tensors."""
    draft = Draft.of(graph)
    draft.nodes.extend(graph.nodes)
    return draft.build(tuple(dict.fromkeys(outputs)))


def split_parameters(graph: Graph) -> tuple[Graph, dict[str, np.ndarray]]:
    """The graph with only its structural constants, and the others, which become arguments."""
    static = static_tensors(graph)
    # XLA turns a power into products only if it sees the exponent.
    static.update(node.inputs[1] for node in graph.nodes if isinstance(node.op, ops.Pow))
    fixed = {name: value for name, value in graph.constants.items() if name in static or _is_index(value)}
    params = {name: value for name, value in graph.constants.items() if name not in fixed}
    return replace(graph, constants=fixed), params


def _is_index(value: np.ndarray) -> bool:
    return value.dtype in (np.int64, np.uint64, np.bool_) or (value.dtype == np.int32 and value.size <= 8)


def _fold_constants(graph: Graph, keep: Collection[str]) -> tuple[Graph, dict[str, np.ndarray]]:
    """Computes all that follows from constants, weights' Dequantizes too. Kept constants become inputs, for the tap."""
    draft, kept = Draft.of(graph), set(keep)
    for node in graph.nodes:
        names = [name for name in node.inputs if name]
        if all(name in draft.constants for name in names) and kept.isdisjoint(names):
            inputs = [draft.constants[name] if name else None for name in node.inputs]
            draft.constants.update(zip(node.outputs, fold(node.op, inputs)))
        else:
            draft.append(node)
    tapped = {name: draft.constants.pop(name) for name in dict.fromkeys(keep) if name in draft.constants}
    draft.inputs.extend(tapped)
    return draft.build(graph.outputs), tapped


def _as_jax(value: Array, name: str) -> Array:
    return value if isinstance(value, jax.Array) else jnp.asarray(narrow(np.asarray(value), name))
