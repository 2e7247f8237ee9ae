"""Inputs that have default values: ONNX's initializers that are listed as inputs too.

Some exporters list every weight that way, and before IR version 4 all had to. Those are weights to jgraph, which it
folds and quantizes. A float graph remembers them, and lists them again when it is saved. In any other model a listed
initializer is a real input, such as a threshold or a first state, and stays one through `ops.InputDefault`.
"""

import json
from collections import Counter
from dataclasses import replace

from onnx import ModelProto

from jgraph.formats.onnx.opsets import FREE_INITIALIZERS_IR_VERSION
from jgraph.formats.onnx.ordering import all_nodes
from jgraph.formats.onnx.tensors import declared_dims
from jgraph.ir import Graph

# The key in `graph.metadata` of the weights that the source listed as inputs.
LISTED_WEIGHTS_KEY = "onnx.listed_weights"

# Which input of each layer is its weight.
_WEIGHT_INPUTS = {
    **dict.fromkeys(
        ("Conv", "ConvTranspose", "Gemm", "MatMul", "RNN", "GRU", "LSTM", "ConvInteger", "MatMulInteger"), 1
    ),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), 3),
    "DequantizeLinear": 0,
}


def inputs_with_defaults(model: ModelProto) -> dict[str, tuple[int | str, ...] | None]:
    """The declared sizes of each real input that has a default, by its name."""
    listed = _listed(model)
    if not listed or _lists_weights(model, listed):
        return {}
    return {value.name: declared_dims(value) for value in model.graph.input if value.name in listed}


def with_listed_weights(graph: Graph, model: ModelProto) -> Graph:
    """The graph with a note of the listed weights whose values were not folded into anything else."""
    listed = _listed(model)
    if not listed or not _lists_weights(model, listed):
        return graph
    before = Counter(name for node in all_nodes(model.graph.node) for name in node.input)
    after = Counter(name for node in graph.nodes for name in node.inputs)
    kept = [name for name in listed if name in graph.constants and before[name] == after[name]]
    return replace(graph, metadata={**graph.metadata, LISTED_WEIGHTS_KEY: json.dumps(kept)})


def listed_weights(graph: Graph) -> list[str]:
    """The weights that a file of this graph lists as inputs. Quantizing changes them all, so then there are none."""
    return [] if graph.report else json.loads(graph.metadata.get(LISTED_WEIGHTS_KEY, "[]"))


def _listed(model: ModelProto) -> dict[str, None]:
    if model.ir_version < FREE_INITIALIZERS_IR_VERSION:
        return {}
    initializers = {tensor.name for tensor in model.graph.initializer}
    return dict.fromkeys(value.name for value in model.graph.input if value.name in initializers)


def _lists_weights(model: ModelProto, listed: dict[str, None]) -> bool:
    transposed = {
        node.output[0]
        for node in model.graph.node
        if node.op_type == "Transpose" and not listed.keys().isdisjoint(node.input)
    }
    layers = (node for node in all_nodes(model.graph.node) if node.op_type in _WEIGHT_INPUTS)
    weights = (name for node in layers for name in node.input[_WEIGHT_INPUTS[node.op_type] :][:1])
    return any(name in listed or name in transposed for name in weights)
