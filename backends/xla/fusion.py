"""Steers which loops XLA fuses on a CPU.

Left alone, it recomputes a whole chain of residual sums for each reader, and it hands a reduction to a library
together with all the arithmetic around it, which runs slower there.
"""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier

from jgraph import ops
from jgraph.ir import Graph, Op
from jgraph.ir.range_rules import SameAsInput
from jgraph.numerics.arrays import Array
from jgraph.ops.base import Elementwise
from jgraph.ops.normalization import TrailingNorm
from jgraph.ops.quantization import Affine
from jgraph.ops.reductions import Reduce
from jgraph.passes.draft import Draft

REDUCING = (ops.GlobalAveragePool, ops.GlobalMaxPool, ops.Softmax, Reduce, TrailingNorm)
# A shared tensor that takes more ops than this is stored. That keeps a chain of residual blocks linear in its depth.
MOST_REPEATED_OPS = 6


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


class TanhSilu(ops.Silu):
    """`x * sigmoid(x)` by way of tanh, which XLA computes in two thirds of the time."""

    def __call__(self, x: Array) -> Array:
        half = x * 0.5
        return half + half * jnp.tanh(half)


def store_shared(graph: Graph) -> Graph:
    """The graph with a `Store` on each tensor that XLA would otherwise compute slowly, or many times over."""
    draft = Draft.of(graph)
    # For each tensor, how many ops XLA would repeat inside each loop that reads it.
    repeated: dict[str, int] = {}
    for node in graph.nodes:
        if _fuses_into_readers(node.op):
            count = 1 + sum(repeated.get(name, 0) for name in set(node.inputs))
            repeated.update(dict.fromkeys(node.outputs, count))
        if node.op.reads_values and _is_worth_storing(graph, node.output, repeated.get(node.output, 0)):
            fused = draft.describe(f"{node.output}/fused", graph.descriptors[node.output])
            draft.append(replace(node, outputs=(fused, *node.outputs[1:])))
            draft.write(node.output, Store(), fused)
            repeated[node.output] = 0
        else:
            draft.append(node)
    return draft.build(graph.outputs)


def _fuses_into_readers(op: Op) -> bool:
    is_cheap = isinstance(op, Elementwise | Affine | ops.BatchNormalization | ops.Concat | ops.Pad)
    return not isinstance(op, Store) and (is_cheap or isinstance(op.ranges, SameAsInput))


def _is_worth_storing(graph: Graph, tensor: str, repeated_ops: int) -> bool:
    readers = [node.op for node in graph.consumers(tensor)]
    if len(readers) > 1 and repeated_ops > MOST_REPEATED_OPS:
        return True
    if graph.descriptors[tensor].ndim < 2:
        return False
    # Elementwise readers mostly end up in one loop, which computes the tensor once anyway.
    is_read_by_several_loops = len(readers) > 1 and not all(isinstance(op, Elementwise | Affine) for op in readers)
    return is_read_by_several_loops or any(isinstance(op, REDUCING) for op in readers)
