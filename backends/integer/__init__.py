"""Integer mode: ONNX Runtime's own arithmetic on x86, bit for bit, on any device."""

from jgraph.backends.integer.lowering import has_integer_kernels, lower_integer

__all__ = ["has_integer_kernels", "lower_integer"]
