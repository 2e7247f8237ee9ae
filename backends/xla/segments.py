"""Runs a program on a CPU as one small compiled segment for each layer.

The quantizer runs several programs on a few samples each, so compiling them whole takes longer than running them.
Segments that differ only in their names and weights share one compilation: the repeated blocks of a model, and all the
layers that a repair or another recipe leaves alone. The others compile on all cores while the next ones are traced.
Little fusion is lost, because a layer's input is written to memory in any case.
"""

import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, make_single_device_sharding

from jgraph.backends.devices import DeviceLike, find_device, jit
from jgraph.backends.xla.code import Code, Tap, comparable
from jgraph.backends.xla.inputs import Pinned
from jgraph.backends.xla.streams import core_count
from jgraph.ir import Graph, Node, evaluate
from jgraph.ir.evaluator import static_tensors
from jgraph.ir.inference import Spec
from jgraph.machine import COMPILER_OPTIONS, is_miscompiled, quick_compiler_options
from jgraph.numerics.arrays import Array, to_jax
from jgraph.ops.base import Elementwise
from jgraph.ops.quantization import Affine

# How many segments stay compiled after their programs are gone.
CACHED_SEGMENTS = 1024
# How many shapes of inputs a program keeps its segments for.
CACHED_SHAPES = 8

# What a compilation depends on of each argument: its type, or its value if that decides shapes.
Signature = tuple[Spec | Pinned, ...]


def jit_quickly(code: Code, function: Callable[..., Any], device: DeviceLike, mesh: Mesh | None) -> Callable[..., Any]:
    """`function` with `code.apply` as its first argument, compiled in the way that suits a few calls.

    On one CPU only the code is compiled. Its tap then sees NumPy arrays, and cannot change them.
    """
    if mesh is None and code.platform == "cpu":
        return functools.partial(function, _Segmented(code, find_device(device)))
    return jit(functools.partial(function, code.apply), device, mesh=mesh)


@dataclass(frozen=True)
class _Segment:
    """Consecutive nodes. Equal segments compute the same function of their arguments.

    Attributes:
        graph: The nodes, with the arguments as inputs, and with those of the program's outputs that they make.
        results: The tensors that are needed afterwards.
        static: Those of them whose values decide shapes.
        identity: All of that, with tensors by their numbers and not by their names.
    """

    graph: Graph = field(compare=False)
    results: tuple[str, ...] = field(compare=False)
    static: frozenset[str] = field(compare=False)
    identity: tuple[Any, ...]

    @classmethod
    def of(cls, code: Code, nodes: list[Node], needed: Collection[str], static: set[str]) -> "_Segment":
        whole = code.graph
        made = dict.fromkeys(name for node in nodes for name in node.outputs)
        read = dict.fromkeys(name for node in nodes for name in node.inputs if name and name not in made)
        constants = {name: whole.constants[name] for name in read if name in whole.constants}
        results = tuple(name for name in made if name in needed)
        numbers = {name: number for number, name in enumerate([*read, *made])}
        descriptors = {name: whole.descriptors[name] for name in numbers if name in whole.descriptors}
        inputs = tuple(name for name in read if name not in constants)
        outputs = tuple(name for name in made if name in code.outputs)
        identity = (
            tuple((comparable(node.op), tuple(map(numbers.get, node.inputs)), len(node.outputs)) for node in nodes),
            tuple((numbers[name], Pinned.of(value)) for name, value in constants.items()),
            tuple((numbers[name], descriptor.dtype) for name, descriptor in descriptors.items()),
            tuple((numbers[name], name in static, name in outputs) for name in results),
        )
        graph = Graph(whole.name, inputs, outputs, tuple(nodes), constants, descriptors)
        return cls(graph, results, frozenset(static.intersection(results)), identity)

    def run(self, *arguments: Array | Pinned) -> list[Array | Pinned]:
        # A tap sees float16 tensors before they are rounded, as the next nodes would.
        tensors: dict[str, Array] = {}
        values = (x.value if isinstance(x, Pinned) else x for x in arguments)
        tensors |= evaluate(self.graph, dict(zip(self.graph.inputs, values)), tensors.setdefault)
        return [
            Pinned.of(tensors[name])
            if name in self.static and isinstance(tensors[name], np.ndarray)
            else to_jax(tensors[name])
            for name in self.results
        ]


class _Step(NamedTuple):
    """A segment as one program calls it. `freed` are the tensors that nothing reads afterwards."""

    segment: _Segment
    compiled: Future[Callable[..., list[Array | Pinned]]]
    freed: tuple[str, ...]


class _Segmented:
    """`Code.apply`, a segment at a time."""

    def __init__(self, code: Code, device: jax.Device) -> None:
        self._code = code
        self._steps = functools.lru_cache(CACHED_SHAPES)(functools.partial(_compile_steps, code, device))
        self._lock = threading.Lock()  # Streams that meet a new shape together must not both compile it.

    def __call__(
        self, params: Mapping[str, Array], inputs: Mapping[str, Any], tap: Tap | None = None
    ) -> dict[str, Array]:
        code, tensors = self._code, {**params, **inputs}
        with self._lock:
            steps = self._steps(tuple(params), tuple(inputs), tuple(map(_example, tensors.values())))

        def show(names: Collection[str]) -> None:
            for name in names:
                if tap and name in code.kept:
                    tap(code.kept[name][0], _on_host(tensors[name]), code.kept[name][1])

        show(code.graph.inputs)
        for segment, compiled, freed in steps:
            results = compiled.result()(*(tensors[name] for name in segment.graph.inputs))
            tensors.update(zip(segment.results, results))
            show(segment.results)
            for name in freed:
                del tensors[name]
        tensors.update(code.graph.constants)
        return {name: _on_host(tensors[name]) for name in code.outputs}


def _compile_steps(
    code: Code, device: jax.Device, params: tuple[str, ...], inputs: tuple[str, ...], signature: Signature
) -> list[_Step]:
    """Starts compiling each segment that is new."""
    graph, examples = code.graph, dict(zip((*params, *inputs), signature))
    runs, static = list(_cut(graph, inputs)), static_tensors(graph)
    last_reader = {name: index for index, nodes in enumerate(runs) for node in nodes for name in node.inputs}
    steps = []
    for index, nodes in enumerate(runs):
        made = (name for node in nodes for name in node.outputs)
        needed = {name for name in made if last_reader.get(name, 0) > index or name in graph.outputs}
        segment = _Segment.of(code, nodes, needed, static)
        compiled, results = _compile(segment, tuple(examples[name] for name in segment.graph.inputs), device)
        examples.update(zip(segment.results, results))
        used = (*segment.graph.inputs, *segment.results)
        freed = tuple(name for name in used if last_reader.get(name, 0) <= index and name not in code.outputs)
        steps.append(_Step(segment, compiled, freed))
    return steps


def _cut(graph: Graph, inputs: Collection[str]) -> Iterator[list[Node]]:
    """The nodes in runs that each begin with a layer, or with the nodes just before it that prepare its weights."""
    activations = set(inputs)
    start = end = 0
    has_layer = False
    for index, node in enumerate(graph.nodes):
        if activations.isdisjoint(node.inputs):
            continue
        weight = graph.descriptors.get(node.input(1))
        has_weight = weight is not None and weight.ndim > 1 and node.inputs[1] not in activations
        if has_weight and not isinstance(node.op, Elementwise | Affine):
            if has_layer:
                yield list(graph.nodes[start:end])
                start = end
            has_layer = True
        activations.update(node.outputs)
        end = index + 1
    yield list(graph.nodes[start:])


@functools.lru_cache(maxsize=CACHED_SEGMENTS)
def _compile(segment: _Segment, signature: Signature, device: jax.Device) -> tuple[Future[Any], Signature]:
    """The compilation, which goes on in another thread, and the examples of the results."""
    sharding = make_single_device_sharding(device)
    # The evaluator turns 64-bit mode off again for each node that needs none.
    with jax.enable_x64(True), jax.default_device(device):
        arguments = [x if isinstance(x, Pinned) else jax.ShapeDtypeStruct(*x, sharding=sharding) for x in signature]
        traced = jax.jit(segment.run).trace(*arguments)
        lowered = traced.lower()
    options: dict[str, Any] = COMPILER_OPTIONS["cpu"] | quick_compiler_options()
    compiled = _compilers().submit(lowered.compile, None if is_miscompiled(traced.jaxpr.jaxpr) else options)
    return compiled, tuple(map(_example, lowered.out_info))


def _example(value: Any) -> Spec | Pinned:
    return value if isinstance(value, Pinned) else Spec(value.shape, value.dtype)


def _on_host(value: Array | Pinned) -> np.ndarray:
    return value.value if isinstance(value, Pinned) else np.asarray(value)


@functools.cache
def _compilers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), thread_name_prefix="jgraph-compile")
