"""Reads the forms in which runtimes want quantized layers back into jgraph's own: codes, Dequantize and a float op."""

from jgraph.formats.onnx.runtime_forms.layers import from_runtime
from jgraph.formats.onnx.runtime_forms.weights import plain_nodes

__all__ = ["from_runtime", "plain_nodes"]
