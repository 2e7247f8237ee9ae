"""Finds the channels that can be rescaled without changing the graph's function.

A channel starts at a layer that can scale its outputs, passes through ops that commute with a positive factor, and
ends at layers that can scale their inputs back. Channels that are added together must share one factor.
"""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from jgraph import ops
from jgraph.ir import Graph, Node
from jgraph.ops.movement import Reshaping
from jgraph.ops.normalization import TrailingNorm
from jgraph.ops.windows import Spatial
from jgraph.passes.fold_affine import output_channel_axis
from jgraph.quantization.placement.gates import is_gated

PINNED = 0
POOLS = (ops.MaxPool, ops.AveragePool, ops.GlobalAveragePool, ops.GlobalMaxPool)


@dataclass(frozen=True)
class Channels:
    """A tensor's channel axis, and for each channel a number that it shares with all that have the same factor."""

    axis: int
    ids: np.ndarray


class ChannelMap:
    """The rescalable channels of a graph. Those numbered `PINNED` must keep a factor of 1.

    Attributes:
        sources: The nodes that start channels.
        sinks: The layers that can take their input rescaled.
    """

    def __init__(self, graph: Graph, pinned: set[str], frozen: set[str]) -> None:
        """`pinned` names tensors, and `frozen` nodes, that must not change."""
        self.graph = graph
        self.tensors: dict[str, Channels] = {}
        self.sources: set[str] = set()
        self.sinks: set[str] = set()
        self._count = 1
        self._links = [np.zeros((2, 1), int)]
        self._uses = Counter(name for node in graph.nodes for name in node.inputs)
        for node in graph.nodes:
            if node.op.reads_values:
                passed = () if node.name in frozen else self._visit(node)
                for index, name in enumerate(node.inputs):
                    if index not in passed:
                        self._pin(name)
        for name in (*graph.outputs, *pinned):
            self._pin(name)
        first, second = np.concatenate(self._links, axis=1)
        links = coo_array((np.ones(len(first)), (first, second)), shape=(self._count, self._count))
        self.count, labels = connected_components(links, directed=False)
        self.tensors = {name: Channels(found.axis, labels[found.ids]) for name, found in self.tensors.items()}

    def families(self, names: list[str]) -> list[list[str]]:
        """These tensors, grouped so that those with a free channel in common are together."""
        if not names:
            return []
        ids = [self.tensors[name].ids[self.tensors[name].ids != PINNED] for name in names]
        owners = np.repeat(np.arange(len(names)), [len(part) for part in ids])
        size = len(names) + self.count
        links = coo_array((np.ones(len(owners)), (owners, len(names) + np.concatenate(ids))), shape=(size, size))
        found: dict[int, list[str]] = {}
        for name, label in zip(names, connected_components(links, directed=False)[1]):
            found.setdefault(label, []).append(name)
        return list(found.values())

    def _pin(self, tensor: str) -> None:
        if tensor in self.tensors:
            self._link(self.tensors[tensor].ids, PINNED)

    def _link(self, first: np.ndarray, second: np.ndarray | int) -> None:
        self._links.append(np.stack(np.broadcast_arrays(first, second)))

    def _start(self, node: Node, axis: int) -> None:
        size = self.graph.descriptors[node.output].shape[axis]
        self.tensors[node.output] = Channels(axis, np.arange(self._count, self._count + size))
        self._count += size
        self.sources.add(node.name)

    def _visit(self, node: Node) -> tuple[int, ...]:
        """Gives the node's output its channels, if it has any, and returns the inputs that may stay rescaled."""
        op, constants = node.op, self.graph.constants
        if node.output not in self.graph.descriptors or len(node.outputs) > 1:
            return ()
        output, first = self.graph.descriptors[node.output], self.tensors.get(node.input(0))
        parameters = [constants.get(name) for name in node.inputs[1:] if name]
        is_layer = isinstance(op, ops.Conv | ops.Gemm | ops.MatMul) and all(x is not None for x in parameters)
        if is_layer and self._uses[node.inputs[1]] == 1 and output.ndim > 1:
            weight, *bias = (constants[name] for name in node.inputs[1:])
            if (weight.ndim != 2 and not isinstance(op, ops.Conv)) or (bias and bias[0].ndim != 1):
                return ()
            axis = output_channel_axis(node, output.ndim)
            self._start(node, axis)
            self.sinks.add(node.name)
            return (0,) if first and first.axis == axis else ()
        if isinstance(op, TrailingNorm | ops.BatchNormalization) and output.ndim > 1:
            axis = output_channel_axis(node, output.ndim)
            if all(x is not None and x.shape == (output.shape[axis],) for x in parameters):
                self._start(node, axis)
            return ()
        if isinstance(op, ops.Add | ops.Sub | ops.Mul | ops.Concat):
            return self._combine(node)
        if first is None or (kept := self._kept_axis(node, first.axis)) is None:
            return ()
        self.tensors[node.output] = Channels(kept, first.ids)
        return (0,)

    def _kept_axis(self, node: Node, axis: int) -> int | None:
        """Where a node puts its input's channel axis, if it commutes with a positive factor for each channel."""
        op = node.op
        before, after = (self.graph.descriptors[name] for name in (node.inputs[0], node.output))
        if isinstance(op, ops.Relu | ops.LeakyRelu | ops.Identity) or is_gated(op):
            return axis
        if isinstance(op, ops.Clip):
            return axis if (op.min or 0) <= 0 <= (op.max or 0) else None
        if isinstance(op, ops.Transpose):
            return op.perm.index(axis)
        if isinstance(op, POOLS) and isinstance(op, Spatial):
            return axis if op.channel_axis % before.ndim == axis else None
        if isinstance(op, ops.ReduceMean | ops.ReduceSum | ops.ReduceMax) and op.axes is not None:
            reduced = [other % before.ndim for other in op.axes]
            dropped = [] if op.keepdims else reduced
            return None if axis in reduced else axis - sum(other < axis for other in dropped)
        if isinstance(op, Reshaping):
            # The channels survive if the same fixed sizes follow them.
            inner = math.prod(before.shape[axis + 1 :])
            for new in reversed(range(1, after.ndim)):
                is_fixed = not any(before.dynamic[axis:]) and not any(after.dynamic[new:])
                if is_fixed and after.shape[new] == before.shape[axis] and math.prod(after.shape[new + 1 :]) == inner:
                    return new
            return None
        keeps_channels = before.shape == after.shape or (
            before.ndim == after.ndim > axis and before.shape[axis] == after.shape[axis]
        )
        if isinstance(op, ops.PRelu) and keeps_channels:
            return axis
        if isinstance(op, ops.Resize) and keeps_channels and op.coordinate_transformation_mode != "tf_crop_and_resize":
            return axis
        pads = self.graph.constants.get(node.input(1))
        if isinstance(op, ops.Pad) and len(node.inputs) == 2 and pads is not None:
            return None if pads.reshape(2, -1)[:, axis].any() else axis
        return None

    def _combine(self, node: Node) -> tuple[int, ...]:
        output = self.graph.descriptors[node.output]
        operands = {
            index: found
            for index, name in enumerate(node.inputs)
            if (found := self.tensors.get(name)) and self.graph.descriptors[name].ndim == output.ndim
        }
        if not operands:
            return ()
        lead = max(operands, key=lambda index: self.graph.descriptors[node.inputs[index]].size)
        axis = operands[lead].axis
        operands = {index: found for index, found in operands.items() if found.axis == axis}
        if isinstance(node.op, ops.Concat) and node.op.axis % output.ndim == axis:
            sizes = [self.graph.descriptors[name].shape[axis] for name in node.inputs]
            parts = [operands[i].ids if i in operands else np.full(size, PINNED) for i, size in enumerate(sizes)]
            if output.dynamic[axis]:
                return ()
            self.tensors[node.output] = Channels(axis, np.concatenate(parts))
            return tuple(operands)
        ids = operands[lead].ids
        if len(ids) != output.shape[axis]:
            return ()
        if isinstance(node.op, ops.Mul):
            operands = {lead: operands[lead]}
        else:
            is_sum = not isinstance(node.op, ops.Concat)
            fits = [i in operands or (is_sum and name in self.graph.constants) for i, name in enumerate(node.inputs)]
            if not all(fits) or any(len(found.ids) != len(ids) for found in operands.values()):
                return ()
        for found in operands.values():
            self._link(ids, found.ids)
        self.tensors[node.output] = Channels(axis, ids)
        return tuple(operands)
