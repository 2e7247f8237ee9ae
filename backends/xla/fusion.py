"""Steers which loops XLA fuses on a CPU.

Left alone, it recomputes a whole chain of residual sums for each reader, and it hands a reduction to a library
together with all the arithmetic round it, which runs slower there.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from jgraph import ops
from jgraph.ir import Graph
from jgraph.ir.range_rules import SameAsInput
from jgraph.numerics.arrays import Array
from jgraph.ops.base import Elementwise
from jgraph.ops.normalization import TrailingNorm
from jgraph.ops.quantization import Affine
from jgraph.ops.reductions import Reduce
from jgraph.passes.draft import Draft

REDUCING = (ops.GlobalAveragePool, ops.GlobalMaxPool, ops.Softmax, Reduce, TrailingNorm)


class Store(Elementwise):
    """Has a tensor written to memory, once."""

    ranges = SameAsInput()

    def __call__(self, x: Array) -> Array:
        return optimization_barrier(x) if isinstance(x, jax.Array) else x


@dataclass(frozen=True)
class StagedSoftmax(ops.Softmax):
    """A softmax that computes each exponential once."""

    def __call__(self, x: Array) -> Array:
        largest = optimization_barrier(jax.lax.stop_gradient(x).max(self.axis, keepdims=True))
        powers = optimization_barrier(jnp.exp(x - largest))
        return powers * optimization_barrier(1 / powers.sum(self.axis, keepdims=True))


def store_shared(graph: Graph) -> Graph:
    """The graph with a `Store` on what a reduction reads, and on what several ops read of which one needs it whole."""
    draft = Draft.of(graph)
    for node in graph.nodes:
        if node.op.reads_values and _is_worth_storing(graph, node.output):
            fused = draft.describe(f"{node.output}/fused", graph.descriptors[node.output])
            draft.append(replace(node, outputs=(fused, *node.outputs[1:])))
            draft.write(node.output, Store(), fused)
        else:
            draft.append(node)
    return draft.build(graph.outputs)


def _is_worth_storing(graph: Graph, tensor: str) -> bool:
    readers = [node.op for node in graph.consumers(tensor)]
    shared = len(readers) > 1 and not all(isinstance(op, Elementwise | Affine) for op in readers)
    return graph.descriptors[tensor].ndim > 1 and (shared or any(isinstance(op, REDUCING) for op in readers))
