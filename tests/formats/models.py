"""Small ONNX models from ONNX's text syntax."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.ops.cases import real


def parse(text, opset=21, **initializers):
    """The model of `(inputs) => (outputs) { nodes }`, which functions may follow."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header} net {text}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in initializers.items())
    return model


def unary(nodes, shape, opset=21, **initializers):
    """A model from `x` of this shape to `y`, and an input for it."""
    text = f"(float{list(shape)} x) => (float[] y) {{ {nodes} }}"
    return parse(text, opset, **initializers), {"x": real(*shape)}


def dense():
    text = "(float[batch, 4] x) => (float[batch, 3] y) { [fc] h = Gemm(x, w, b) [act] y = Relu(h) }"
    return parse(text, w=real(4, 3), b=real(3))


def op_names(graph):
    return [node.op.name for node in graph.nodes]
