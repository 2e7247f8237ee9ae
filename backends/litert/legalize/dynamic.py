"""Decides which layers run on hybrid kernels, which have integer weights and quantize their float input as they run."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jgraph import ops
from jgraph.backends.litert.legalize.codes import rewrite_where, stored_weight
from jgraph.backends.litert.legalize.groups import weight_format
from jgraph.formats.tflite.operators import LAYERS, is_fully_connected
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.ops.quantization import DynamicFakeQuant
from jgraph.targets import DYNAMIC, Kernel

# The kernel for weights in blocks takes int4 codes, in whole blocks of a multiple of this length.
BLOCK_MULTIPLE = 32


def use_hybrid_kernels(graph: Graph, kernels: Mapping[str, Kernel]) -> Graph:
    """Gives a DynamicQuantize and its Dequantize to exactly the layers that a hybrid kernel runs.

    Those are the layers whose input is quantized at run time, and those with weights in blocks, which have no other
    kernel. A layer that no hybrid kernel takes gets its input in float.
    """

    def is_hybrid(node: Node) -> bool:
        kernel, found = kernels.get(node.op.name), weight_format(graph, node)
        if not kernel or not found or kernel.refuses(graph, node) or not kernel.signature(DYNAMIC, *found):
            return False
        if isinstance(node.op, ops.Conv):
            # XNNPACK has no hybrid kernel for groups, and its float one is faster than LiteRT's hybrid one.
            return node.op.group == 1 and _float_input(graph, node) is not None
        if found[1] == "block":
            return is_fully_connected(graph, node) and _has_whole_blocks(graph, node)
        return is_fully_connected(graph, node) and _float_input(graph, node) is not None

    def matches(node: Node) -> bool:
        return isinstance(node.op, LAYERS) and (_float_input(graph, node) is not None or is_hybrid(node))

    def rewire(builder: GraphBuilder, node: Node) -> Node:
        x, weight = _float_input(graph, node) or node.inputs[0], node.inputs[1]
        if is_hybrid(node):
            quantized = builder.add_node(ops.DynamicQuantize(), x, name=builder.fresh(f"{node.name}/quantize"))
            x = builder.add_step(node.name, ops.Dequantize(), *quantized.outputs)
            weight = _as_the_kernel_stores_it(builder, node)
        return builder.append(replace(node, inputs=(x, weight, *node.inputs[2:])))

    return rewrite_where(graph, matches, rewire)


def _float_input(graph: Graph, node: Node) -> str | None:
    """The tensor that is quantized at run time to be a layer's input, if one is."""
    source = graph.producer(node.inputs[0])
    if source and isinstance(source.op, ops.Dequantize):
        source = graph.producer(source.inputs[0])
    return source.inputs[0] if source and isinstance(source.op, ops.DynamicQuantize | DynamicFakeQuant) else None


def _has_whole_blocks(graph: Graph, node: Node) -> bool:
    source = stored_weight(graph, node.inputs[1])
    assert source and isinstance(source.op, ops.Dequantize)
    codes, scale, _ = (graph.constants[name] for name in source.inputs)
    size, limits = source.op.block_size, np.finfo(np.float16)
    fits_half = abs(scale).max() <= limits.max and np.median(abs(scale)) >= limits.smallest_normal
    whole = size % BLOCK_MULTIPLE == 0 and codes.shape[source.op.axis] % size == 0
    return codes.dtype.name == "int4" and whole and bool(fits_half) and bool((scale > 0).all())


def _as_the_kernel_stores_it(builder: GraphBuilder, node: Node) -> str:
    """A layer's weight with float16 scales for blocks, and otherwise with a scale for each channel."""
    source = stored_weight(builder, node.inputs[1])
    assert source and isinstance(source.op, ops.Dequantize)
    codes, scale, zero_point = (builder.constants[name] for name in source.inputs)
    op = source.op
    if op.block_size:
        scale = np.maximum(scale.astype(np.float16), np.finfo(np.float16).smallest_subnormal).astype(np.float32)
    elif scale.size == 1:
        op = replace(op, axis=node.op.weight_axis(1, codes.ndim) or 0)
        scale, zero_point = (np.full(codes.shape[op.axis], each.item(), each.dtype) for each in (scale, zero_point))
    else:
        return node.inputs[1]
    return builder.add_step(node.name, op, source.inputs[0], scale, zero_point)
