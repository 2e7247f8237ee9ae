"""Spells a quantized graph so that ONNX Runtime runs it fast and as written, and reads those spellings back."""

from jgraph.formats.onnx.runtime_forms.folded import define_folded
from jgraph.formats.onnx.runtime_forms.reading import from_runtime, plain_nodes
from jgraph.formats.onnx.runtime_forms.writing import for_runtime

__all__ = ["define_folded", "for_runtime", "from_runtime", "plain_nodes"]
