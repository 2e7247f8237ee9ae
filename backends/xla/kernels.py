"""Chooses each node's kernel, by device and shape. All of these are differentiable; `freezing` has the others."""

import math
from dataclasses import fields
from typing import TypeVar

from jgraph import ops
from jgraph.backends.xla.convolution import ConvKernel, DepthwiseConv, PatchConv, StridedConv, ThinConv
from jgraph.backends.xla.fusion import StagedSoftmax, store_shared
from jgraph.backends.xla.slices import SlicedMaxPool
from jgraph.backends.xla.transposed import PhasedConvTranspose
from jgraph.ir import Graph, Node, Op
from jgraph.passes.draft import Draft

Kernel = TypeVar("Kernel", bound=Op)

# Kernels that spell out every term of a sum take longer to compile with each.
MOST_TAPS, MOST_THIN_TERMS, MOST_POOLED = 81, 32, 25


def choose_kernels(graph: Graph, platform: str) -> Graph:
    """A channels-last graph with the ops that are fastest on this platform.

    A GPU keeps the plain ops: with channels last they are what cuDNN and cuBLAS run best.
    """
    if platform != "cpu":
        return graph
    draft = Draft.of(graph)
    for node in graph.nodes:
        if node.op == ops.Gemm(transB=True) and node.inputs[1] in graph.constants:
            weight = draft.constant(graph.constants[node.inputs[1]].T, draft.fresh(f"{node.inputs[1]}/transposed"))
            draft.swap(node, ops.Gemm(), node.inputs[0], weight, *node.inputs[2:])
        else:
            draft.swap(node, _cpu_kernel(graph, node), *node.inputs)
    return store_shared(draft.build(graph.outputs))


def direct_kernel(op: ops.Conv, weight_shape: tuple[int, ...]) -> ConvKernel:
    """The kernel that computes a channels-last convolution from its plain products, in float or int8."""
    terms = math.prod(weight_shape[:-1])
    if op.group > 1:
        return recast(op, DepthwiseConv if weight_shape[-2] == 1 else PatchConv, ops.Conv)
    return recast(op, ThinConv if weight_shape[-2] < terms <= MOST_THIN_TERMS else PatchConv, ops.Conv)


def recast(op: Op, kernel: type[Kernel], base: type[Op]) -> Kernel:
    """A kernel with the attributes that an op has as a `base`."""
    return kernel(**{field.name: getattr(op, field.name) for field in fields(base)})


def _cpu_kernel(graph: Graph, node: Node) -> Op:
    op = node.op
    if type(op) is ops.Conv:
        weight = graph.descriptors[node.inputs[1]].shape
        taps = math.prod(weight[:-2])
        if taps == 1 or taps * weight[-2] <= MOST_THIN_TERMS or (op.group > 1 and taps <= MOST_TAPS):
            return direct_kernel(op, weight)
        if max(op.strides, default=1) > 1:
            return recast(op, StridedConv, ops.Conv)
    if type(op) is ops.ConvTranspose and {op.group, *op.dilations} == {1}:
        return recast(op, PhasedConvTranspose, ops.ConvTranspose)
    # JAX's own pool has no gradient if it is dilated.
    if type(op) is ops.MaxPool and (math.prod(op.kernel_shape) <= MOST_POOLED or max(op.dilations, default=1) > 1):
        return recast(op, SlicedMaxPool, ops.MaxPool)
    if type(op) is ops.Softmax:
        return StagedSoftmax(op.axis)
    return op
