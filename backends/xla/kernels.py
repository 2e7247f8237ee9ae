"""Chooses each node's kernel, by device and shape. All of these are differentiable; `freezing` has the others."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np

from jgraph import ops
from jgraph.backends.xla.convolution import (
    ConvKernel,
    DenseConv,
    DepthwiseConv,
    PatchConv,
    PhasedConvTranspose,
    ThinConv,
)
from jgraph.backends.xla.fusion import StagedSoftmax, TanhSilu, store_shared
from jgraph.backends.xla.slices import SlicedMaxPool
from jgraph.backends.xla.winograd import EXACT_TILES, MOST_EXACT_CHANNELS, WinogradSums, exact_weights, suits_winograd
from jgraph.ir import Graph, Node, Op
from jgraph.machine import cpu_has, has_slow_int8_products
from jgraph.numerics.arrays import Array
from jgraph.passes.draft import Draft

Kernel = TypeVar("Kernel", bound=Op)

# Kernels that write out every term of a sum take longer to compile with each.
MOST_TAPS = 81
MOST_THIN_TERMS = 32
MOST_POOLED = 25
LEAST_CONV_WIDTH = 3
# Below these, transforming the codes costs more than the products save.
LEAST_EXACT_WINOGRAD_CHANNELS = 64
LEAST_EXACT_WINOGRAD_SAVING = 1.5
# With more output channels than this, a matrix product is faster than `ThinConv` unless the CPU has AVX-512.
MOST_THIN_OUTPUTS = math.inf if cpu_has("AVX512F") else 16


def choose_kernels(graph: Graph, platform: str) -> Graph:
    """A channels-last graph with the ops that are fastest on this platform.

    A GPU keeps the plain ops wherever they work: with channels last they are what cuDNN and cuBLAS run best.
    """
    graph = replace(graph, nodes=tuple(replace(node, op=_portable_kernel(node.op)) for node in graph.nodes))
    if platform != "cpu":
        return graph
    draft = Draft.of(graph)
    for node in graph.nodes:
        op: Any = node.op
        if getattr(op, "transB", False) and node.inputs[1] in graph.constants:
            weight = draft.constant(graph.constants[node.inputs[1]].T, draft.fresh(f"{node.inputs[1]}/transposed"))
            draft.swap(node, replace(op, transB=False), node.inputs[0], weight, *node.inputs[2:])
        elif _suits_exact_winograd(graph, node):
            parts = exact_weights(graph.constants[node.inputs[1]])
            names = [draft.constant(part, draft.step(node.name, "winograd")) for part in parts]
            draft.swap(node, recast(op, WinogradSums, ops.Conv), *node.inputs[:3], *names)
        elif x := _silu_input(graph, node):
            draft.swap(node, TanhSilu(), x)
        else:
            draft.swap(node, _cpu_kernel(graph, node), *node.inputs)
    return store_shared(draft.build(graph.outputs))


def direct_kernel(op: ops.Conv, weight_shape: tuple[int, ...], on_codes: bool = False) -> ConvKernel:
    """The kernel that computes a channels-last convolution from its plain products, in float or int8."""
    terms = math.prod(weight_shape[:-1])
    if op.group > 1:
        return recast(op, DepthwiseConv if weight_shape[-2] == 1 else PatchConv, ops.Conv)
    is_thin = weight_shape[-2] < terms <= MOST_THIN_TERMS and weight_shape[-1] <= MOST_THIN_OUTPUTS
    return recast(op, ThinConv if is_thin and not on_codes else PatchConv, ops.Conv)


def recast(op: Op, kernel: type[Kernel], base: type[Op]) -> Kernel:
    """A kernel with the attributes that an op has as a `base`."""
    return kernel(**{field.name: getattr(op, field.name) for field in fields(base)})


@dataclass(frozen=True, kw_only=True)
class DirectConvInteger(ops.ConvInteger):
    """XLA's own convolution of integers is a slow loop on a CPU, and does not compile for a GPU."""

    def convolve(self, x: Array, weight: Array) -> Array:
        return direct_kernel(ops.Conv(**vars(self)), weight.shape).accumulate(x, weight)


def _portable_kernel(op: Op) -> Op:
    """A stand-in for an op whose plain form falls short on any device."""
    if type(op) is ops.ConvInteger:
        return DirectConvInteger(**vars(op))
    # JAX's own pool has no gradient if it is dilated.
    if type(op) is ops.MaxPool and max(op.dilations, default=1) > 1:
        return recast(op, SlicedMaxPool, ops.MaxPool)
    return op


def _suits_exact_winograd(graph: Graph, node: Node) -> bool:
    """Whether a node is integer mode's convolution of codes, with no zero point for its weights, and would gain."""
    weight = graph.constants.get(node.input(1))
    if not isinstance(node.op, ops.Conv) or weight is None or weight.dtype != np.int8 or node.input(3):
        return False
    if not has_slow_int8_products() or not suits_winograd(node.op, weight.shape, LEAST_EXACT_WINOGRAD_CHANNELS):
        return False
    saving = EXACT_TILES.saving(graph.descriptors[node.output].shape[1:3])
    return weight.shape[2] <= MOST_EXACT_CHANNELS and saving >= LEAST_EXACT_WINOGRAD_SAVING


def _silu_input(graph: Graph, node: Node) -> str | None:
    """`x`, if the node computes `x * sigmoid(x)` in float32 and nothing else reads or taps the sigmoid."""
    if type(node.op) not in (ops.Silu, ops.Mul) or graph.descriptors[node.output].dtype != np.float32:
        return None
    if type(node.op) is ops.Silu:
        return node.inputs[0]
    for x, gate in (node.inputs, node.inputs[::-1]):
        source = graph.producer(gate)
        if source and type(source.op) is ops.Sigmoid and source.inputs == (x,) and graph.sole_consumer(gate):
            return x
    return None


def _cpu_kernel(graph: Graph, node: Node) -> Op:
    op = node.op
    if type(op) is ops.Conv:
        weight = graph.descriptors[node.inputs[1]].shape
        taps = math.prod(weight[:-2])
        if taps == 1 or taps * weight[-2] <= MOST_THIN_TERMS or (op.group > 1 and taps <= MOST_TAPS):
            return direct_kernel(op, weight)
        # XLA's default convolution is up to 20 times slower on an image that is only a position or two wide.
        width = graph.descriptors[node.output].dims[-2]
        if taps <= MOST_TAPS and isinstance(width, int) and width < LEAST_CONV_WIDTH:
            return direct_kernel(op, weight)
        return recast(op, DenseConv, ops.Conv)
    if type(op) is ops.ConvTranspose and {op.group, *op.dilations} == {1}:
        return recast(op, PhasedConvTranspose, ops.ConvTranspose)
    if type(op) is ops.MaxPool and math.prod(op.kernel_shape) <= MOST_POOLED:
        return recast(op, SlicedMaxPool, ops.MaxPool)
    if type(op) is ops.Softmax:
        return StagedSoftmax(op.axis)
    return op
