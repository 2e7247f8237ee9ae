"""The op set. Names, attributes and input order are ONNX's unless an op says otherwise."""

from jgraph.ops.linear import Conv, Gemm, MatMul
from jgraph.ops.quantization import Dequantize, DynamicQuantize, FakeQuant, MinMax, Quantize
