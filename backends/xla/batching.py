"""Runs a batch in parts: a share for each device, and on a CPU in chunks that stay in the cache."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jgraph.backends.devices import BATCH_AXIS
from jgraph.backends.xla.inputs import Pinned
from jgraph.backends.xla.samples import batched_inputs, splits
from jgraph.backends.xla.streams import in_streams
from jgraph.ir import Graph
from jgraph.ir.inference import Example, Spec
from jgraph.numerics.arrays import Array, keep_width, namespace

Batch = dict[str, Any]
# From parameters and inputs to outputs.
Function = Callable[[Batch, Batch], Batch]
# Each input's name, and its shape or its pinned value.
Signature = tuple[tuple[str, tuple[int, ...] | Pinned], ...]

# Small chunks stay in the cache. But a chunk's layers should write at least this many values, to repay starting it,
LEAST_VALUES = 2**21
# and at least this many for each weight, to repay reading all the weights again.
VALUES_PER_WEIGHT = 3
# The most values in a chunk's largest tensor. A program's scratch space holds about two of those, and from 32 MiB on
# the C library takes fresh pages from the system for each call.
MOST_VALUES = 3.4e6


@dataclass(frozen=True)
class Split:
    """The `size` samples of the `batched` inputs, padded so that each worker has `count` chunks of `chunk`."""

    batched: tuple[str, ...]
    size: int
    workers: int
    count: int
    chunk: int

    def chunks(self, inputs: Batch) -> Batch:
        """The batched inputs, with a new first axis that counts all workers' chunks."""
        count = self.workers * self.count
        padded = {name: _pad(inputs[name], count * self.chunk) for name in self.batched}
        return {name: value.reshape(count, self.chunk, *value.shape[1:]) for name, value in padded.items()}

    def joined(self, chunks: Batch) -> Batch:
        """Outputs in chunks as one batch, without the padding."""
        total = self.workers * self.count * self.chunk
        return {name: value.reshape(total, *value.shape[2:])[: self.size] for name, value in chunks.items()}

    def others(self, inputs: Batch) -> Batch:
        """The inputs that every chunk gets whole."""
        return {name: value for name, value in inputs.items() if name not in self.batched}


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
    workers = devices
    count = 1
    if platform == "cpu":
        values, largest, weights = _sizes(graph, batched[0], examples[batched[0]].shape)
        workers = max(devices, min(streams, size, size * values // LEAST_VALUES))
        count = math.ceil(size / workers / _best_chunk(values, largest, weights))
    chunk = math.ceil(size / workers / count)
    if chunk == size or not splits(graph, examples, batched, (chunk, size)):
        return None
    return Split(batched, size, max(devices, math.ceil(size / count / chunk)), count, chunk)


def run_chunks(function: Function, params: Batch, others: Batch, chunks: Batch) -> Batch:
    """One worker's chunks, one after another, as a loop inside the program."""
    if len(next(iter(chunks.values()))) > 1:
        return jax.lax.map(lambda chunk: function(params, others | chunk), chunks)
    outputs = function(params, others | {name: value[0] for name, value in chunks.items()})
    return {name: value[None] for name, value in outputs.items()}


def run_traced(function: Function, params: Batch, inputs: Batch, split: Split, mesh: Mesh | None) -> Batch:
    """The whole batch in one program, of which each of a mesh's devices runs its share."""
    run: Callable[..., Batch] = functools.partial(run_chunks, function)
    if mesh:
        whole, shared = PartitionSpec(), PartitionSpec(BATCH_AXIS)
        run = jax.shard_map(run, mesh=mesh, in_specs=(whole, whole, shared), out_specs=shared, check_vma=False)
    return split.joined(run(params, split.others(inputs), split.chunks(inputs)))


def run_streamed(run: Callable[[Batch, Batch], Batch], inputs: Batch, split: Split) -> Batch:
    """Each worker's share as a call of its own to a jitted `run_chunks`, side by side on the CPU's cores."""
    chunks = split.chunks({name: np.asarray(inputs[name]) for name in split.batched})
    others = split.others(inputs)
    starts = range(0, split.workers * split.count, split.count)
    shares = [{name: keep_width(x[start : start + split.count]) for name, x in chunks.items()} for start in starts]
    parts = in_streams(functools.partial(run, others), shares)
    return split.joined({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


def _best_chunk(values: int, largest: int, weights: int) -> int:
    """How many samples a chunk should have on a CPU, as a power of two. The arguments are those of `_sizes`."""
    worthwhile = max(LEAST_VALUES, VALUES_PER_WEIGHT * weights) / values
    fitting = MOST_VALUES / largest
    exponent = min(round(math.log2(worthwhile)), math.floor(math.log2(fitting)))
    return 2 ** max(exponent, 0)


def _sizes(graph: Graph, name: str, shape: tuple[int, ...]) -> tuple[int, int, int]:
    """About how many values the layers write for a sample of this input, in all and at most, and their weights."""
    layers = [node for node in graph.nodes if node.op.weight_axis(1, 2) is not None]
    growth = math.prod(shape[1:]) / max(graph.descriptors[name].size, 1)
    written = [
        math.ceil(graph.descriptors[tensor].size * growth) or 1 for tensor in (name, *(node.output for node in layers))
    ]
    return sum(written), max(written), sum(graph.descriptors[node.inputs[1]].size for node in layers)


def _pad(value: Array, size: int) -> Array:
    """Repeats the last sample, because zeros could give NaN, which would spread to the weights' gradients."""
    if len(value) == size:
        return value
    xp = namespace(value)
    return xp.concatenate([value, xp.broadcast_to(value[-1:], (size - len(value), *value.shape[1:]))])
