"""ONNX Runtime's CPU provider."""

from dataclasses import replace

from jgraph.backends.integer import has_integer_kernels, lower_integer
from jgraph.formats import onnx
from jgraph.targets import Arithmetic
from jgraph.targets import onnxruntime as rules

ONNXRUNTIME = replace(
    rules.ONNXRUNTIME,
    arithmetic=Arithmetic(lambda graph, _: lower_integer(graph), lambda graph, _: has_integer_kernels(graph)),
    writers={".onnx": lambda graph, path, _, **options: onnx.write(graph, path, **options)},
)
ONNXRUNTIME_VNNI = replace(ONNXRUNTIME, name="onnxruntime-vnni", weights=replace(ONNXRUNTIME.weights, pair_bits=8))
