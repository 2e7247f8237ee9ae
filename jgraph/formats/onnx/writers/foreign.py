"""Writers of what a graph carries from its ONNX source."""

from collections.abc import Callable

import onnx
from onnx import GraphProto, ModelProto, helper

from jgraph import ops
from jgraph.errors import UnsupportedError
from jgraph.formats.onnx.emitter import OnnxEmitter
from jgraph.formats.onnx.opsets import schema_at
from jgraph.formats.onnx.ordering import all_nodes, subgraphs
from jgraph.formats.onnx.writers.table import writes
from jgraph.ir import Node
from jgraph.ir.descriptor import UNNAMED


@writes(ops.InputDefault)
def _input_default(e: OnnxEmitter, node: Node, op: ops.InputDefault) -> None:
    value = e.graph.constants[node.inputs[0]]
    dims = op.dims and [None if dim == UNNAMED else dim for dim in op.dims]
    e.proto.input.append(
        helper.make_tensor_value_info(op.input_name, helper.np_dtype_to_tensor_dtype(value.dtype), dims)
    )
    e.arrays[op.input_name] = value
    if node.output in e.graph.outputs and node.output != op.input_name:
        e.finish(node, "Identity", op.input_name)
    else:
        e.names[node.output] = op.input_name


@writes(ops.Foreign)
def _foreign(e: OnnxEmitter, node: Node, op: ops.Foreign) -> None:
    model = _in_opset(e, node, op.to_model())
    graph = model.graph
    for entry in model.opset_import:
        if entry.domain:
            e.export.domains[entry.domain] = entry.version
    ends = zip((*graph.input, *graph.output), (*node.inputs, *node.outputs))
    names = {"": "", **{value.name: e.name(tensor) for value, tensor in ends}}

    def renamed(name: str) -> str:
        if name not in names:
            names[name] = e.fresh(name)
        return names[name]

    _rename(graph, renamed)
    for proto in graph.node:
        is_main = not set(proto.output).isdisjoint(map(e.name, node.outputs))
        proto.name = e.node_name(node) if is_main else e.fresh(f"{node.name}/{proto.op_type.lower()}")
    e.proto.node.extend(graph.node)
    e.proto.initializer.extend(graph.initializer)


def _in_opset(e: OnnxEmitter, node: Node, model: ModelProto) -> ModelProto:
    """The model itself if its standard ops are the same in the file's opset, and otherwise ONNX's conversion of it."""
    own = next((entry.version for entry in model.opset_import if not entry.domain), e.opset)
    standard = {proto.op_type for proto in all_nodes(model.graph.node) if not proto.domain}
    if all(schema_at(op_type, own) == schema_at(op_type, e.opset) for op_type in standard):
        return model
    e.require(own)
    try:
        return onnx.version_converter.convert_version(model, e.opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(
            f"{node} is carried over from opset {own}, and ONNX cannot convert it to the opset {e.opset} that this "
            f"file needs. Export the source in opset {e.opset}."
        ) from error


def _rename(graph: GraphProto, renamed: Callable[[str], str]) -> None:
    for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        value.name = renamed(value.name)
    for node in graph.node:
        node.input[:] = [renamed(name) for name in node.input]
        node.output[:] = [renamed(name) for name in node.output]
        for inner in subgraphs(node):
            _rename(inner, renamed)
