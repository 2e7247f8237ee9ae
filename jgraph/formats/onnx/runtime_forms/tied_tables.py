"""Reads back an embedding table that jgraph stored in blocks for MatMulNBits, as one int8 weight with two readers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

# MatMulNBits takes unsigned codes, and by default this zero point.
ZERO_POINT = 128


def with_plain_tables(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """The nodes with a Gather and a MatMul of each dequantized table. Those that this leaves unused stay."""
    producers = {name: node for node in nodes for name in node.output}

    def source(name: str, *op_types: str) -> NodeProto | None:
        """The first of a chain of ops, which are given from the last back and linked by their first inputs."""
        node = None
        for op_type in op_types:
            node = producers.get(name)
            if node is None or node.op_type != op_type:
                return None
            name = node.input[0]
        return node

    products = (node for node in nodes if node.op_type == "MatMulNBits")
    scales = {node.input[1]: expand.input[0] for node in products if (expand := source(node.input[2], "Expand"))}
    plain = [step for blocks, scale in scales.items() for step in _dequantized(blocks, scale)]
    for node in nodes:
        gather = source(node.input[0], "Sub", "Cast", "Reshape", "Gather") if node.op_type == "Mul" else None
        if gather and gather.input[0] in scales:
            inputs = [f"{gather.input[0]}/values", gather.input[1]]
            plain.append(helper.make_node("Gather", inputs, node.output, node.name))
        elif node.op_type == "MatMulNBits" and node.input[1] in scales:
            inputs = [node.input[0], f"{node.input[1]}/transposed"]
            plain.append(helper.make_node("MatMul", inputs, node.output, node.name))
        else:
            plain.append(node)
    return plain


def _dequantized(blocks: str, scale: str) -> list[NodeProto]:
    """Nodes for a table's values and their transpose. The reader folds those before the DequantizeLinear."""

    def step(name: str, op_type: str, *inputs: str, **attributes: Any) -> NodeProto:
        inputs = tuple(each if each in (blocks, scale) else f"{blocks}/{each}" for each in inputs)
        return helper.make_node(op_type, inputs, [f"{blocks}/{name}"], f"{blocks}/{name}", **attributes)

    return [
        step("zero_point", "Constant", value=numpy_helper.from_array(np.array(ZERO_POINT, np.int16))),
        step("rows", "Flatten", blocks),
        step("wide", "Cast", "rows", to=TensorProto.INT16),
        step("steps", "Sub", "wide", "zero_point"),
        step("codes", "Cast", "steps", to=TensorProto.INT8),
        step("scale", "Squeeze", scale),
        step("values", "DequantizeLinear", "codes", "scale", axis=0),
        step("transposed", "Transpose", "values", perm=(1, 0)),
    ]
