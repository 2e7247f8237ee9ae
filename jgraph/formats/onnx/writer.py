"""A graph as an ONNX model."""

import json
from collections.abc import Iterator
from dataclasses import replace
from operator import gt
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto, helper

from jgraph.errors import UnsupportedError
from jgraph.formats.files import check_writable, replacing
from jgraph.formats.onnx.emitter import Emitter
from jgraph.formats.onnx.reader import REPORT_KEY
from jgraph.formats.onnx.runtime_forms import define_folded, for_runtime
from jgraph.formats.onnx.tensors import value_info
from jgraph.formats.onnx.writers import can_write, write_node
from jgraph.ir import Graph, Op
from jgraph.ops.pooling import Pool
from jgraph.passes.layout import to_layout

# The first opset with 4- and 16-bit codes and blocks of scales. A few ops and dtypes need a later one.
OPSET = 21
_LATER_OPSETS = {"RMSNormalization": 23, "float4_e2m1fn": 23, "int2": 25, "uint2": 25, "CumProd": 26}

# Protobuf holds at most 2 GiB, and the nodes need room too.
LARGEST_EMBEDDED_BYTES = 2**31 - 2**26


def write(graph: Graph, path: Path) -> None:
    """Writes an ONNX file. Weights that are too large for it go beside it, into a file with ".data" added."""
    graph = _prepare(graph)
    with replacing(path) as temporary:
        if sum(part.nbytes for part in _with_subgraphs(graph)) <= LARGEST_EMBEDDED_BYTES:
            temporary.write_bytes(_to_model(graph, None).SerializeToString())
            return
        data_path = path.with_name(path.name + ".data")
        check_writable(data_path)
        with replacing(data_path) as temporary_data, temporary_data.open("wb") as file:
            temporary.write_bytes(_to_model(graph, (file, data_path.name)).SerializeToString())


def to_model(graph: Graph) -> ModelProto:
    """The ONNX model of a graph, with its weights inside."""
    return _to_model(_prepare(graph), None)


def _prepare(graph: Graph) -> Graph:
    nodes = [node for part in _with_subgraphs(graph) for node in part.nodes]
    if refused := {node.op.name: node for node in reversed(nodes) if not can_write(node.op)}:
        listed = ", ".join(map(str, reversed(refused.values())))
        raise UnsupportedError(f"ONNX has no form for {listed}. Cut the graph before, or use only jgraph's own ops.")
    report = graph.report
    if any(getattr(node.op, "layout", None) == "channels_last" for node in nodes):
        graph = to_layout(graph, "channels_first")
    return replace(for_runtime(graph), report=report)


def _to_model(graph: Graph, external: tuple[BinaryIO, str] | None) -> ModelProto:
    parts = list(_with_subgraphs(graph))
    dtypes = {descriptor.dtype for part in parts for descriptor in part.descriptors.values()}
    needs = [_opset_for(node.op) for part in parts for node in part.nodes]
    opset = max([OPSET, *needs, *(_LATER_OPSETS.get(dtype.name, 0) for dtype in dtypes)])
    model = ModelProto(producer_name="jgraph", opset_import=[helper.make_opsetid("", opset)])
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)
    model.graph.input.extend(value_info(name, graph.descriptors[name]) for name in graph.inputs)
    model.graph.output.extend(value_info(name, graph.descriptors[name]) for name in dict.fromkeys(graph.outputs))
    Emitter(graph, model.graph, opset, write_node, external).emit_graph()
    define_folded(model, graph)
    report = {REPORT_KEY: json.dumps(graph.report.to_dict())} if graph.report else {}
    helper.set_model_props(model, dict(sorted({**graph.metadata, **report}.items())))
    return model


def _opset_for(op: Op) -> int:
    # Before opset 22, ONNX's shape inference counts a last window that would start past the input.
    if isinstance(op, Pool) and op.ceil_mode and (any(op.pads) or any(map(gt, op.strides, op.kernel_shape))):
        return 22
    return _LATER_OPSETS.get(op.name, OPSET)


def _with_subgraphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph.nodes:
        for subgraph in node.op.subgraphs:
            yield from _with_subgraphs(subgraph)
