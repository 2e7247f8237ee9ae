"""Lowers a graph to a pure function of its parameters and inputs."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jgraph.backends.devices import DeviceLike, find_device, replicate
from jgraph.backends.xla.code import Code, Tap, split_parameters
from jgraph.backends.xla.freezing import freeze, weight_steps
from jgraph.backends.xla.kernels import choose_kernels
from jgraph.backends.xla.simulation import straight_through
from jgraph.ir import Graph, Node
from jgraph.ir.evaluator import fold
from jgraph.numerics.arrays import Array, keep_width
from jgraph.passes.draft import Draft
from jgraph.passes.layout import LayoutChange
from jgraph.passes.nested import fits_examples
from jgraph.targets import Target, target_of


@dataclass(frozen=True, eq=False)
class Program:
    """A graph as fast kernels, not yet jitted.

    Attributes:
        key: The function itself. It is hashable and holds no weights, so caches keep it and call `key.apply`.
        params: Weights and quantization parameters by name, as the kernels take them, on the device.
    """

    key: Code
    params: dict[str, Array] = field(repr=False)
    _freeze: Callable[[], "Program"] | None = field(default=None, repr=False)

    def apply(self, params: Mapping[str, Array], inputs: Mapping[str, Any], tap: Tap | None = None) -> dict[str, Array]:
        """The outputs by name. `tap` is called once for each kept tensor, in the graph's order."""
        return self.key.apply(params, inputs, tap)

    def pin(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        """A batch that is ready for `place` and `jit`. See `Code.pin`."""
        return self.key.pin(inputs, self.params)

    @property
    def frozen(self) -> "Program":
        """A faster program for inference, with parameters of its own that are not to be changed or differentiated."""
        return self._freeze() if self._freeze else self


def lower(
    graph: Graph,
    *,
    keep: Iterable[str] = (),
    device: DeviceLike = None,
    mesh: Mesh | None = None,
    integer: bool = False,
    target: Target | str | None = None,
) -> Program:
    """The graph as a differentiable function on the kernels that suit the device.

    Args:
        graph: Any graph. Its weights and scales may be inputs.
        keep: The tensors that `apply` shows to its tap.
        device: Where the parameters go.
        mesh: Devices that each get a copy of the parameters.
        integer: Whether to use the target runtime's own arithmetic in place of fake-quant, if jgraph has it.
        target: The runtime; by default the graph's own.
    """
    keep, outputs = tuple(keep), graph.outputs
    platform = find_device(device, mesh).platform
    runtime = target_of(graph, target) if integer else None
    graph = select(graph, (*outputs, *keep))
    if runtime and runtime.arithmetic:
        graph = runtime.arithmetic.lower(graph, runtime)
    else:
        integer = False
    steps = weight_steps(graph)
    code, values = translate(graph, outputs, keep, platform, integer)

    def put(values: Mapping[str, np.ndarray]) -> dict[str, Array]:
        return replicate({name: keep_width(value) for name, value in values.items()}, device, mesh)

    params = put(values)

    @functools.cache
    def frozen() -> Program:
        fast, prepared = freeze(code, params, steps)
        shared = {name: params[name] for name in prepared if name in params}
        return Program(fast, shared | put({name: value for name, value in prepared.items() if name not in shared}))

    return Program(code, params, frozen if platform == "cpu" and not integer else None)


def translate(
    graph: Graph, outputs: tuple[str, ...], keep: tuple[str, ...], platform: str, integer: bool
) -> tuple[Code, dict[str, np.ndarray]]:
    """A graph's code for a platform, and its parameters on the host."""
    kept = frozenset(keep)
    graph = replace(graph, nodes=tuple(_translate_subgraphs(node, platform, integer) for node in graph.nodes))
    graph, tapped_constants = _fold_constants(graph if integer else straight_through(graph, kept), keep)
    change = LayoutChange(graph, "channels_last", kept)
    stored = {change.stored(name)[0]: (name, change.stored(name)[1]) for name in keep}
    graph = change.draft.build([*map(change.view, outputs), *stored])
    graph, params = split_parameters(choose_kernels(graph, platform))
    return Code(graph, outputs, stored, platform), {**params, **tapped_constants}


def select(graph: Graph, outputs: Iterable[str]) -> Graph:
    """The part of a graph that computes these tensors."""
    draft = Draft.of(graph)
    draft.nodes.extend(graph.nodes)
    return draft.build(tuple(dict.fromkeys(outputs)))


def _translate_subgraphs(node: Node, platform: str, integer: bool) -> Node:
    def translated(body: Graph) -> Graph:
        if not fits_examples(body):
            return body
        code, values = translate(body, body.outputs, (), platform, integer)
        return replace(code.graph, constants={**code.graph.constants, **values})

    bodies = [translated(body) for body in node.op.subgraphs]
    return replace(node, op=node.op.with_subgraphs(bodies)) if bodies else node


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
