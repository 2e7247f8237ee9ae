"""ONNX, in and out."""

from jgraph.formats.onnx.reader import from_model, read
from jgraph.formats.onnx.writer import to_model, write

__all__ = ["from_model", "read", "to_model", "write"]
