"""Wraps a node that jgraph cannot trace in a model of its own, which `ops.Foreign` carries through unchanged."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnx import NodeProto, TensorProto, TypeProto, helper

from jgraph import ops
from jgraph.errors import UnsupportedError
from jgraph.formats.onnx.opsets import USUAL_OPSET, ir_version_for
from jgraph.formats.onnx.ordering import all_nodes, domain_of, subgraphs
from jgraph.formats.onnx.tensors import value_info
from jgraph.ir import Graph, GraphBuilder


def foreign_op(
    node: NodeProto,
    inputs: Mapping[str, str],
    builder: GraphBuilder,
    texts: Iterable[TensorProto],
    declared: Mapping[str, TypeProto],
    opsets: Mapping[str, int],
) -> ops.Foreign:
    """The op for a node.

    Args:
        node: The node, with all its attributes in place.
        inputs: The builder's tensor for each name that the node or its subgraphs read.
        builder: What has those tensors.
        texts: The initializers of strings that it reads besides, which a graph cannot hold.
        declared: The types that the source states, by name.
        opsets: The version of each domain.
    """
    if any(tensor.data_location == TensorProto.EXTERNAL for tensor in _tensors([node])):
        raise UnsupportedError(f"node {node.name!r} ({node.op_type}) cannot be carried, as it holds external data.")
    graph = helper.make_graph(
        [node],
        "carried",
        [helper.make_value_info(name, type_of(builder, tensor)) for name, tensor in inputs.items()],
        [helper.make_value_info(name, declared.get(name, TypeProto())) for name in node.output if name],
        list(texts),
    )
    for inner in all_nodes(graph.node):
        inner.domain = domain_of(inner)
    domains = sorted({inner.domain for inner in all_nodes(graph.node)} | ({""} & opsets.keys()))
    versions = {"": USUAL_OPSET, **opsets}
    imports = [helper.make_opsetid(domain, versions.get(domain, 1)) for domain in domains]
    model = helper.make_model(graph, opset_imports=imports)
    model.ir_version = ir_version_for(imports)
    # What is no tensor has no descriptor that could say its type, so the model must.
    inferred = ops.Foreign.of(model).inferred_types([builder.examples[tensor] for tensor in inputs.values()])
    for output, kind in zip(model.graph.output, inferred):
        if not output.type.WhichOneof("value") and _is_container(kind):
            output.type.CopyFrom(kind)
    return ops.Foreign.of(model)


def _is_container(kind: TypeProto) -> bool:
    """Whether a type is a sequence, a map or an optional."""
    return kind.WhichOneof("value") not in ("tensor_type", None)


def type_of(graph: Graph | GraphBuilder, tensor: str) -> TypeProto:
    """A tensor's type in ONNX. Only the carried node that writes a sequence or a map knows its type."""
    source = graph.producer(tensor)
    if source and isinstance(source.op, ops.Foreign):
        kind = source.op.to_model().graph.output[source.outputs.index(tensor)].type
        if _is_container(kind):
            return kind
    return value_info(tensor, graph.descriptors[tensor]).type


def _tensors(nodes: Sequence[NodeProto]) -> Iterator[TensorProto]:
    for node in all_nodes(nodes):
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors, attribute.sparse_tensor.values)
        for graph in subgraphs(node):
            yield from graph.initializer
