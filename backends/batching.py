"""Runs a batch in parts: a share for each device, and on a CPU in chunks that stay in the cache."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jgraph.backends.devices import BATCH_AXIS
from jgraph.backends.inputs import Pinned
from jgraph.backends.samples import batched_inputs, splits
from jgraph.backends.streams import in_streams
from jgraph.ir import Graph
from jgraph.ir.inference import Example, Spec
from jgraph.numerics.arrays import Array, namespace

Batch = dict[str, Any]
# Each input's name, and its shape or its pinned value.
Signature = tuple[tuple[str, tuple[int, ...] | Pinned], ...]

# A chunk is as small as it can be, to stay in the cache, while its layers write this many values, and this many for
# each weight. Fewer would not pay for starting it and for reading the weights again.
LEAST_VALUES, VALUES_PER_WEIGHT = 2**21, 1.6


@dataclass(frozen=True)
class Split:
    """The `size` samples of the `batched` inputs, padded to `count` chunks of `chunk` each."""

    batched: tuple[str, ...]
    size: int
    count: int
    chunk: int


def signature(inputs: Mapping[str, Any]) -> Signature:
    """All that `plan_split` needs to know of a batch."""
    return tuple((name, value if isinstance(value, Pinned) else value.shape) for name, value in inputs.items())


def plan_split(graph: Graph, inputs: Signature, platform: str, devices: int = 1, streams: int = 1) -> Split | None:
    """How to split a batch among devices or streams, or None if that would not help or might change a result."""
    examples: dict[str, Example] = {
        name: given.value if isinstance(given, Pinned) else Spec(given, graph.descriptors[name].dtype)
        for name, given in inputs
    }
    batched = tuple(batched_inputs(examples))
    size = examples[batched[0]].shape[0] if batched else 0
    if size < 2:
        return None
    count = devices
    if platform == "cpu":
        values, weights = _sizes(graph, batched[0], examples[batched[0]].shape)
        workers = max(devices, min(streams, size * values // LEAST_VALUES))
        wanted = 2 ** max(round(math.log2(max(LEAST_VALUES, VALUES_PER_WEIGHT * weights) / values)), 0)
        count = workers * math.ceil(size / workers / wanted)
    chunk = math.ceil(size / count)
    if chunk == size or not splits(graph, examples, batched, (chunk, size)):
        return None
    return Split(batched, size, devices * math.ceil(size / chunk / devices), chunk)


def run_traced(
    function: Callable[[Any, Batch], Batch], params: Any, inputs: Batch, split: Split, mesh: Mesh | None
) -> Batch:
    """The chunks as a loop inside the program, of which each of a mesh's devices runs its share."""

    def run(params: Any, others: Batch, chunks: Batch) -> Batch:
        if len(chunks[split.batched[0]]) > 1:
            return jax.lax.map(lambda chunk: function(params, others | chunk), chunks)
        outputs = function(params, others | {name: value[0] for name, value in chunks.items()})
        return {name: value[None] for name, value in outputs.items()}

    if mesh:
        whole, shared = PartitionSpec(), PartitionSpec(BATCH_AXIS)
        run = jax.shard_map(run, mesh=mesh, in_specs=(whole, whole, shared), out_specs=shared, check_vma=False)
    total = split.count * split.chunk
    chunks = {
        name: _pad(inputs[name], total).reshape(split.count, split.chunk, *inputs[name].shape[1:])
        for name in split.batched
    }
    outputs = run(params, {name: value for name, value in inputs.items() if name not in chunks}, chunks)
    return {name: value.reshape(total, *value.shape[2:])[: split.size] for name, value in outputs.items()}


def run_streamed(function: Callable[[Batch], Batch], inputs: Batch, split: Split) -> dict[str, np.ndarray]:
    """The chunks as calls of their own, side by side on the CPU's cores."""
    arrays = {name: np.asarray(inputs[name]) for name in split.batched}

    def run(start: int) -> Batch:
        chunk = {name: _pad(value[start : start + split.chunk], split.chunk) for name, value in arrays.items()}
        return function(inputs | chunk)

    parts = in_streams(run, range(0, split.size, split.chunk))
    return {name: np.concatenate([part[name] for part in parts])[: split.size] for name in parts[0]}


def _sizes(graph: Graph, name: str, shape: tuple[int, ...]) -> tuple[int, int]:
    """About how many values the layers write for a sample of an input of this shape, and how many weights they read."""
    layers = [node for node in graph.nodes if node.op.weight_axis(1, 2) is not None] or graph.nodes
    written = sum(graph.descriptors[node.output].size for node in layers)
    growth = math.prod(shape[1:]) / max(graph.descriptors[name].size, 1)
    given = graph.descriptors.keys() - {name for node in graph.nodes for name in node.outputs} - set(graph.inputs)
    return max(int(written * growth), 1), sum(graph.descriptors[name].size for name in given)


def _pad(value: Array, size: int) -> Array:
    """Repeats the last sample, because zeros could give NaN, which would spread to the weights' gradients."""
    if len(value) == size:
        return value
    xp = namespace(value)
    return xp.concatenate([value, xp.broadcast_to(value[-1:], (size - len(value), *value.shape[1:]))])
