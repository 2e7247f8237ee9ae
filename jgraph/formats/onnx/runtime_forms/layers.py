"""Brings dynamic layers and table look-ups back to codes -> Dequantize -> op."""

from dataclasses import replace

import numpy as np
from onnx import ModelProto

from jgraph import ops
from jgraph.formats.onnx.ordering import all_nodes
from jgraph.formats.onnx.properties import PRODUCER
from jgraph.formats.onnx.provenance import (
    FORM_KEY,
    INT8_ACCURACY_LEVEL,
    OPERATORS,
    QDQ,
    ROUNDS_INPUTS_KEY,
    foreign_form,
)
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.numerics.formats import INTEGER_TYPES
from jgraph.ops.quantization import Affine
from jgraph.passes.nested import all_graphs, map_graphs
from jgraph.passes.rewrite import Rule, rewrite

_OPERATOR_PREFIXES = (
    "QLinear",
    "QGemm",
    "ConvInteger",
    "MatMulInteger",
    "MatMulNBits",
    "DynamicQuantizeMatMul",
    "DynamicQuantizeLSTM",
)


def from_runtime(graph: Graph, model: ModelProto) -> Graph:
    """The graph that was read from a model, with its layers in jgraph's form and another tool's form noted."""
    parts = list(all_graphs(graph))
    kinds = {type(node.op) for part in parts for node in part.nodes}
    tables = (part.constants.get(x.inputs[0]) for part in parts for x in part.nodes if isinstance(x.op, ops.Gather))
    has_own_table = model.producer_name == PRODUCER and any(x is not None and x.itemsize <= 2 for x in tables)
    if not has_own_table and not any(issubclass(kind, Affine | ops.DynamicQuantize) for kind in kinds):
        return graph
    rules: list[Rule] = [_scaled_sums] if kinds & {ops.ConvInteger, ops.MatMulInteger} else []
    if model.producer_name != PRODUCER:
        graph = replace(graph, metadata={**graph.metadata, **_provenance(model)})
    elif foreign_form(graph) != QDQ:
        if ops.Gather in kinds:
            rules += [_gathered_codes, _scaled_rows]
        if kinds >= {ops.Gemm, ops.Transpose}:
            rules.append(_transposing_gemm)
    return map_graphs(graph, lambda part: rewrite(part, *rules)) if rules else graph


def _provenance(model: ModelProto) -> dict[str, str]:
    """The metadata that says how another tool wrote its layers."""
    nodes = list(all_nodes(model.graph.node))
    notes = {FORM_KEY: OPERATORS if any(node.op_type.startswith(_OPERATOR_PREFIXES) for node in nodes) else QDQ}
    levels = (each.i for node in nodes for each in node.attribute if each.name == "accuracy_level")
    if INT8_ACCURACY_LEVEL in levels:
        notes[ROUNDS_INPUTS_KEY] = "int8"
    return notes


def _transposing_gemm(builder: GraphBuilder, node: Node) -> Node | None:
    """A Gemm transposes its weight itself."""
    transpose = _source(builder, node.input(1), ops.Transpose)
    if node.op != ops.Gemm() or transpose is None or transpose.op != ops.Transpose((1, 0)):
        return None
    if _source(builder, transpose.inputs[0], ops.Dequantize) is None:
        return None
    inputs = (node.inputs[0], transpose.inputs[0], *node.inputs[2:])
    return builder.append(replace(node, op=ops.Gemm(transB=True), inputs=inputs))


def _source(builder: GraphBuilder, tensor: str, *kinds: type) -> Node | None:
    node = builder.producer(tensor)
    return node if node and isinstance(node.op, kinds) else None


def _scaled_sums(builder: GraphBuilder, node: Node) -> Node | None:
    """Cast(integer product) * (input scale * weight scale) is the product of the dequantized tensors."""
    if not isinstance(node.op, ops.Mul):
        return None
    cast, scales = _source(builder, node.inputs[0], ops.Cast), _source(builder, node.inputs[1], ops.Mul)
    product = cast and _source(builder, cast.inputs[0], ops.ConvInteger, ops.MatMulInteger)
    if not product or not scales or len(product.inputs) != 4 or not all(product.inputs):
        return None
    x, weight, x_zero_point, zero_point = product.inputs
    x_scale, scale = sorted(scales.inputs, key=builder.constants.__contains__)
    if not builder.constants.keys() >= {weight, scale, zero_point} or builder.descriptors[x_scale].shape != ():
        return None
    shape, steps = builder.descriptors[weight].shape, builder.constants[scale]
    is_conv = isinstance(product.op, ops.ConvInteger)
    per_channel = (shape[0], *[1] * (len(shape) - 2)) if is_conv else shape[-1:]
    fits = steps.shape in ((), (1,), (1,) * len(per_channel), per_channel) and (is_conv or len(shape) == 2)
    if not fits or steps.dtype != np.float32 or builder.descriptors[x_zero_point].shape != ():
        return None
    parameters = np.broadcast_arrays(steps.squeeze(), builder.constants[zero_point].squeeze())
    real_x = builder.add(ops.Dequantize(), x, x_scale, x_zero_point, name=builder.fresh(f"{product.name}/input"))
    real_weight = builder.add(
        ops.Dequantize(0 if is_conv else 1), weight, *parameters, name=builder.fresh(f"{product.name}/weight")
    )
    op = ops.Conv(**vars(product.op)) if is_conv else ops.MatMul()
    return builder.append(Node(product.name, op, (real_x, real_weight), node.outputs))


def _gathered_codes(builder: GraphBuilder, node: Node) -> Node | None:
    """Dequantize(rows of a table) is the rows of the dequantized table."""
    gather = _source(builder, node.input(0), ops.Gather)
    if not isinstance(node.op, ops.Dequantize) or gather is None or gather.op != ops.Gather():
        return None
    ndim, block_size = builder.descriptors[gather.output].ndim, node.op.block_size
    names = list(node.inputs[1:])
    if block_size:
        sources = [_source(builder, name, ops.Gather) for name in names]
        same_rows = (s for s in sources if s and (s.op, s.inputs[1]) == (gather.op, gather.inputs[1]))
        names = [source.inputs[0] for source in same_rows]
    arrays = [builder.constants[name] for name in (gather.inputs[0], *names) if name in builder.constants]
    if len(arrays) != 3 or arrays[0].ndim != 2 or node.op.axis != ndim - 1:
        return None
    codes, *parameters = arrays
    op = ops.Dequantize(1, block_size)
    if block_size == codes.shape[1]:
        op, parameters = ops.Dequantize(0), [value[:, 0] for value in parameters]
    table = builder.add(op, gather.inputs[0], *parameters, name=builder.fresh(f"{gather.name}/table"))
    return builder.append(Node(gather.name, gather.op, (table, gather.inputs[1]), node.outputs))


def _scaled_rows(builder: GraphBuilder, node: Node) -> Node | None:
    """(Cast(rows of codes) - rows of zero points) * rows of scales is the rows of the dequantized table."""
    if not isinstance(node.op, ops.Mul):
        return None
    subtraction = _source(builder, node.inputs[0], ops.Sub)
    cast = _source(builder, (subtraction or node).inputs[0], ops.Cast)
    gather = cast and _source(builder, cast.inputs[0], ops.Gather)
    if not gather or gather.op != ops.Gather():
        return None
    codes = builder.constants.get(gather.inputs[0])
    if codes is None or codes.ndim != 2 or codes.dtype.name not in INTEGER_TYPES:
        return None

    def column(tensor: str) -> np.ndarray | None:
        rows = _source(builder, tensor, ops.Gather)
        if rows is None or (rows.op, rows.inputs[1]) != (gather.op, gather.inputs[1]):
            return None
        value = builder.constants.get(rows.inputs[0])
        return value[:, 0] if value is not None and value.shape == (len(codes), 1) else None

    scale = column(node.inputs[1])
    zero_point = column(subtraction.inputs[1]) if subtraction else np.zeros(len(codes), np.float32)
    if scale is None or zero_point is None or not np.array_equal(zero_point.astype(codes.dtype), zero_point):
        return None
    table = builder.add_step(gather.name, ops.Dequantize(0), gather.inputs[0], scale, zero_point.astype(codes.dtype))
    return builder.append(Node(gather.name, gather.op, (table, gather.inputs[1]), node.outputs))
