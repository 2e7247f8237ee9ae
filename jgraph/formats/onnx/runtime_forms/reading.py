"""Brings the spellings of `writing`, and other tools' dynamic layers, back to codes -> Dequantize -> op."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto

from jgraph import ops
from jgraph.formats.onnx.provenance import FORM_KEY, OPERATORS, QDQ
from jgraph.formats.onnx.runtime_forms.folded import DOMAIN
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.ops.quantization import Affine
from jgraph.passes.rewrite import Rule, rewrite

_PRODUCER = "jgraph"
_WIDER = {
    TensorProto.INT2: TensorProto.INT8,
    TensorProto.INT4: TensorProto.INT8,
    TensorProto.UINT2: TensorProto.UINT8,
    TensorProto.UINT4: TensorProto.UINT8,
}
_OPERATOR_PREFIXES = (
    "QLinear",
    "QGemm",
    "ConvInteger",
    "MatMulInteger",
    "MatMulNBits",
    "DynamicQuantizeMatMul",
    "DynamicQuantizeLSTM",
)


def plain_nodes(model: ModelProto) -> Sequence[NodeProto]:
    """A model's nodes. In jgraph's own files, weights get back their standard DequantizeLinear and their 4 bits."""
    if model.producer_name != _PRODUCER:
        return model.graph.node
    wider = {tensor.name: _WIDER.get(tensor.data_type) for tensor in model.graph.initializer}
    narrow = {
        node.output[0]: node.input[0]
        for node in model.graph.node
        if node.op_type == "Cast" and [attribute.i for attribute in node.attribute] == [wider.get(node.input[0])]
        if node.name.startswith(f"{node.input[0]}/")
    }

    def plain(node: NodeProto) -> NodeProto:
        folded = (node.domain, node.op_type) == (DOMAIN, "DequantizeLinear")
        if not folded and narrow.keys().isdisjoint(node.input):
            return node
        copy = NodeProto()
        copy.CopyFrom(node)
        copy.domain = ""
        copy.input[:] = [narrow.get(name, name) for name in node.input]
        return copy

    return [plain(node) for node in model.graph.node]


def from_runtime(graph: Graph, model: ModelProto) -> Graph:
    """The graph that was read from a model, with its quantized layers in jgraph's form and their spelling noted."""
    kinds = {type(node.op) for node in graph.nodes}
    if not any(issubclass(kind, Affine | ops.DynamicQuantize) for kind in kinds):
        return graph
    rules: list[Rule] = [_scaled_sums] if kinds & {ops.ConvInteger, ops.MatMulInteger} else []
    if model.producer_name != _PRODUCER:
        fused = any(node.op_type.startswith(_OPERATOR_PREFIXES) for node in model.graph.node)
        graph = replace(graph, metadata={**graph.metadata, FORM_KEY: OPERATORS if fused else QDQ})
    elif ops.Gather in kinds and graph.metadata.get(FORM_KEY) != QDQ:
        rules.append(_gathered_codes)
    return rewrite(graph, *rules) if rules else graph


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
