"""Rewrites a quantized graph so that ONNX Runtime runs it on its fast kernels, and changes none of its values."""

from jgraph.backends.onnxruntime.legalize.forms import for_runtime

PASSES = (for_runtime,)
