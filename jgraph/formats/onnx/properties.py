"""What an ONNX model says beside its graph: its metadata, doc strings and version, and jgraph's report."""

import base64
import json
import lzma
from dataclasses import replace
from typing import Any

from onnx import ModelProto, helper

from jgraph.errors import FileError
from jgraph.formats.onnx.defaults import LISTED_WEIGHTS_KEY
from jgraph.formats.onnx.opsets import NEWEST_OPSET, OLDEST_OPSET
from jgraph.ir import Graph
from jgraph.ir.report import Report

PRODUCER = "jgraph"
REPORT_KEY = "jgraph.report"
# The keys of `graph.metadata` that stand for fields of the model.
OPSET_KEY = "onnx.opset"
_DOC_KEY, _GRAPH_DOC_KEY, _DOMAIN_KEY, _VERSION_KEY = (
    f"onnx.{name}" for name in ("doc_string", "graph.doc_string", "domain", "model_version")
)
# No later opset has an op that jgraph could write where the source had older ones.
_LAST_OPSET_THAT_MATTERS = 22

# The entries of the report that stay plain JSON. The rest have a row for each layer or tensor, and are compressed.
_SUMMARY = ("recipe", "target", "sqnr", "steps", "warnings", "check")
_TABLES_KEY = "tables"
_LARGEST_TABLES_BYTES = 2**28
# Text has no alignment for the coder to learn.
_COMPRESSION = {"id": lzma.FILTER_LZMA2, "dict_size": 2**22, "pb": 0}


def with_properties(graph: Graph, model: ModelProto, opset: int | None) -> Graph:
    """The graph with a model's properties as its metadata and report."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    fields = {
        _DOC_KEY: model.doc_string,
        _GRAPH_DOC_KEY: model.graph.doc_string,
        _DOMAIN_KEY: model.domain,
        _VERSION_KEY: str(model.model_version or ""),
    }
    for key, value in fields.items():
        if value:
            metadata[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
    if opset and opset <= _LAST_OPSET_THAT_MATTERS and model.producer_name != PRODUCER:
        metadata[OPSET_KEY] = str(opset)
    # Protobuf gives bytes for text that is not UTF-8.
    dims = (dim for name in (*graph.inputs, *graph.outputs) for dim in graph.descriptors[name].dynamic)
    for text in (graph.name, *graph.descriptors, *dims, *metadata, *metadata.values()):
        if isinstance(text, bytes):
            raise FileError(f"the model is damaged: {text[:80]!r} is not UTF-8 text.")
    report = metadata.pop(REPORT_KEY, None)
    return replace(graph, metadata=metadata, report=_decode_report(report) if report else None)


def set_properties(model: ModelProto, graph: Graph) -> None:
    """Gives a model the graph's metadata and report."""
    metadata = dict(graph.metadata)
    if faulty := [key for key, value in metadata.items() if not isinstance(key, str) or not isinstance(value, str)]:
        raise FileError(f"ONNX's metadata holds only text, which the entry {faulty[0]!r} is not.")
    metadata.pop(OPSET_KEY, None)
    metadata.pop(LISTED_WEIGHTS_KEY, None)
    if _DOC_KEY in metadata:
        model.doc_string = metadata.pop(_DOC_KEY)
    if _GRAPH_DOC_KEY in metadata:
        model.graph.doc_string = metadata.pop(_GRAPH_DOC_KEY)
    if _DOMAIN_KEY in metadata:
        model.domain = metadata.pop(_DOMAIN_KEY)
    if metadata.get(_VERSION_KEY, "").removeprefix("-").isdecimal():
        model.model_version = int(metadata.pop(_VERSION_KEY))
    if graph.report:
        metadata[REPORT_KEY] = _encode_report(graph.report)
    helper.set_model_props(model, dict(sorted(metadata.items())))


def source_opset(graph: Graph) -> int:
    """The opset of the model that a graph came from, or the newest if nothing limits it."""
    text = graph.metadata.get(OPSET_KEY, "")
    return min(max(int(text), OLDEST_OPSET), NEWEST_OPSET) if text.isdecimal() else NEWEST_OPSET


def _encode_report(report: Report) -> str:
    """JSON, in which the tables are one compressed entry. They are stored by column, which compresses better."""
    details = report.to_dict()
    summary = {name: details.pop(name) for name in _SUMMARY}
    tables = {name: rows for name, rows in details.items() if isinstance(rows, tuple | list) and rows}
    columns = {name: {key: [row[key] for row in rows] for key in rows[0]} for name, rows in tables.items()}
    rest = {name: value for name, value in details.items() if name not in tables}
    packed = lzma.compress(_compact([columns, rest]).encode(), filters=[_COMPRESSION])
    return _compact({**summary, _TABLES_KEY: base64.b85encode(packed).decode()})


def _decode_report(text: str) -> Report:
    stored = json.loads(text)
    if _TABLES_KEY in stored:
        try:
            unpacker = lzma.LZMADecompressor(memlimit=_LARGEST_TABLES_BYTES)
            tables = unpacker.decompress(base64.b85decode(stored.pop(_TABLES_KEY)), _LARGEST_TABLES_BYTES)
        except lzma.LZMAError as error:
            raise FileError(f"the model's report is damaged: {error}.") from error
        by_name, rest = json.loads(tables)
        stored.update(rest)
        for name, columns in by_name.items():
            stored[name] = [dict(zip(columns, row)) for row in zip(*columns.values(), strict=True)]
    return Report.from_dict(stored)


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
