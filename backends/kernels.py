"""Chooses each node's kernel, by device and shape."""

import math
from dataclasses import fields
from typing import TypeVar

from jgraph import ops
from jgraph.backends.convolution import ConvKernel, DepthwiseConv, PatchConv, SlicedMaxPool
from jgraph.ir import Graph, Node, Op
from jgraph.passes.draft import Draft

Kernel = TypeVar("Kernel", bound=Op)

# Each tap is an op of its own to compile.
MOST_TAPS = 81


def choose_kernels(graph: Graph, platform: str, exact: bool = False) -> Graph:
    """A channels-last graph with the ops that are fastest on this platform. `exact` rules out reordered arithmetic."""
    draft = Draft.of(graph)
    for node in graph.nodes:
        if platform != "cpu" or not _choose_for_cpu(draft, node):
            draft.append(node)
    return draft.build(graph.outputs)


def direct_kernel(op: ops.Conv, weight_shape: tuple[int, ...]) -> ConvKernel:
    """The kernel that computes a channels-last convolution from its plain products, in float or int8."""
    return recast(op, DepthwiseConv if op.group > 1 and weight_shape[-2] == 1 else PatchConv, ops.Conv)


def recast(op: Op, kernel: type[Kernel], base: type[Op]) -> Kernel:
    """A kernel with the attributes that an op has as a `base`."""
    return kernel(**{field.name: getattr(op, field.name) for field in fields(base)})


def _choose_for_cpu(draft: Draft, node: Node) -> Node | None:
    op = node.op
    if type(op) is ops.Conv:
        weight = draft.descriptors[node.inputs[1]].shape
        taps = math.prod(weight[:-2])
        if taps == 1 or (op.group > 1 and taps <= MOST_TAPS):
            return draft.swap(node, direct_kernel(op, weight), *node.inputs)
    if type(op) is ops.MaxPool and math.prod(op.kernel_shape) <= 25:
        return draft.swap(node, recast(op, SlicedMaxPool, ops.MaxPool), *node.inputs)
    return None
