"""Turns int8 activations into uint8 ones that stand for the same values, as x86's integer kernels need them."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jgraph import ops
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.passes.rewrite import rewrite
from jgraph.targets.fusion import is_per_tensor

# Ops whose kernels need every input in one type, constants too.
_JOINS = (ops.Add, ops.Mul, ops.Concat)


def to_unsigned(graph: Graph, wanted: Callable[[str], bool] = lambda codes: True) -> Graph:
    """The same function, with those `signed_activations` in uint8 that are wanted."""
    renamed = dict.fromkeys(filter(wanted, signed_activations(graph)), "")

    def shift(builder: GraphBuilder, name: str) -> str:
        value = (graph.constants[name].astype(np.int16) + 128).astype(np.uint8)
        return builder.constant(value, builder.fresh(f"{name}/unsigned"))

    def convert(builder: GraphBuilder, node: Node) -> Node | None:
        if node.output in renamed:
            renamed[node.output] = builder.fresh(f"{node.output}/unsigned")
            inputs = (*node.inputs[:2], shift(builder, node.inputs[2]))
            return builder.append(Node(node.name, node.op, inputs, (renamed[node.output],)))
        codes = node.input(0)
        if codes not in renamed:
            return None
        renamed[codes] = renamed[codes] or shift(builder, codes)
        rest = (node.inputs[1], shift(builder, node.inputs[2])) if node.op.reads_values else ()
        return builder.append(replace(node, inputs=(renamed[codes], *rest)))

    return rewrite(graph, convert) if renamed else graph


def signed_activations(graph: Graph) -> list[str]:
    """The int8 tensors that only Dequantizes read: what a Quantize writes, and constants that join such tensors."""

    def is_plain(node: Node, kind: type) -> bool:
        return isinstance(node.op, kind) and node.inputs[2] in graph.constants and is_per_tensor(graph, node)

    def is_convertible(codes: str) -> bool:
        readers = graph.consumers(codes)
        plain = all(is_plain(reader, ops.Dequantize) and codes not in reader.inputs[1:] for reader in readers)
        return plain and graph.descriptors[codes].dtype == np.int8 and codes not in graph.outputs

    written = [node.output for node in graph.nodes if is_plain(node, ops.Quantize) and is_convertible(node.output)]
    joined = [
        node.inputs[0]
        for node in graph.nodes
        if is_plain(node, ops.Dequantize) and node.inputs[0] in graph.constants and is_convertible(node.inputs[0])
        if any(isinstance(reader.op, _JOINS) for reader in graph.consumers(node.output))
    ]
    return written + joined if written else []


def is_lone_pair(graph: Graph, codes: str) -> bool:
    """Whether codes go from a Quantize through one Dequantize to one input. ONNX Runtime converts only those itself."""
    reader = graph.sole_consumer(codes)
    if reader is None or graph.producer(codes) is None:
        return False
    uses = sum(node.inputs.count(reader.output) for node in graph.consumers(reader.output))
    return uses + (reader.output in graph.outputs) == 1
