"""ONNX Runtime's own arithmetic on x86, bit for bit, on any device."""

from jgraph.backends.onnxruntime.arithmetic.lowering import has_integer_kernels, lower
from jgraph.targets import Arithmetic

ARITHMETIC = Arithmetic(lower, has_integer_kernels)
