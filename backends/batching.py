"""Runs a batch in parts: a share for each device, and on a CPU in chunks that stay in the cache."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from jgraph.backends.devices import BATCH_AXIS
from jgraph.backends.inputs import Pinned
from jgraph.backends.program import Code
from jgraph.backends.samples import batched_inputs, splits
from jgraph.ir import Graph
from jgraph.ir.inference import Example, Spec
from jgraph.numerics.arrays import Array

Batch = dict[str, Array]

# The most that a chunk's largest tensor should take.
CHUNK_BYTES = 10 * 2**20


def run_in_parts(code: Code, source: Graph, mesh: Mesh | None, params: Batch, inputs: Mapping[str, Any]) -> Batch:
    """`code.apply`, with the batch split wherever the source graph proves that this changes no result."""
    examples: dict[str, Example] = {
        name: value.value if isinstance(value, Pinned) else Spec(value.shape, source.descriptors[name].dtype)
        for name, value in inputs.items()
    }
    batched = batched_inputs(examples)
    if not batched:
        return code.apply(params, inputs)
    size, devices = examples[batched[0]].shape[0], mesh.size if mesh else 1
    share = -(-size // devices)
    count = -(-share // _chunk_size(code, source, examples, batched)) if code.platform == "cpu" else 1
    chunk = -(-share // max(count, 1))
    if chunk == size or not splits(source, examples, batched, (chunk, size)):
        return code.apply(params, inputs)

    def run(params: Batch, others: Batch, batch: Batch) -> Batch:
        return _map_chunks(lambda part: code.apply(params, {**others, **part}), batch, count)

    if mesh:
        whole, split = PartitionSpec(), PartitionSpec(BATCH_AXIS)
        run = jax.shard_map(run, mesh=mesh, in_specs=(whole, whole, split), out_specs=split, check_vma=False)
    others = {name: value for name, value in inputs.items() if name not in batched}
    outputs = run(params, others, {name: _pad(inputs[name], devices * count * chunk) for name in batched})
    return {name: value[:size] for name, value in outputs.items()}


def _chunk_size(code: Code, source: Graph, examples: Mapping[str, Example], batched: list[str]) -> int:
    declared, given = source.descriptors[batched[0]], examples[batched[0]]
    growth = math.prod(given.shape[1:]) / max(declared.size, 1)
    largest = max((code.graph.descriptors[node.output].size for node in code.graph.nodes), default=0)
    return max(int(CHUNK_BYTES / max(4 * largest * growth, 1)), 1)


def _map_chunks(function: Callable[[Batch], Batch], batch: Batch, count: int) -> Batch:
    if count == 1:
        return function(batch)
    chunks = {name: value.reshape(count, len(value) // count, *value.shape[1:]) for name, value in batch.items()}
    results = jax.lax.map(function, chunks)
    return {name: value.reshape(count * value.shape[1], *value.shape[2:]) for name, value in results.items()}


def _pad(value: Array, size: int) -> Array:
    """Repeats the last sample, because zeros could give NaN, which would spread to the weights' gradients."""
    if len(value) == size:
        return value
    return jnp.concatenate([value, jnp.broadcast_to(value[-1:], (size - len(value), *value.shape[1:]))])
