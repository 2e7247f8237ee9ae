"""Short names for the tensors that quantizing adds. In a small model their long ones can outweigh the weights."""

from collections.abc import Callable

import numpy as np

from jgraph import ops
from jgraph.ir import Graph, Node


def short_names(graph: Graph, fresh: Callable[[str], str]) -> dict[str, str]:
    """A name such as "s_12" for scales, zero points, activations' codes and dequantized weights.

    Most equal scales and zero points get one name, so they are stored once. The names that the float model has stay.
    """
    names: dict[str, str] = {}
    stored: dict[tuple[object, ...], str] = {}
    for node in filter(_is_quantizer, graph.nodes):
        for name, prefix in zip(node.inputs[1:], "sz"):
            value = graph.constants.get(name)
            if value is not None and name not in names and all(map(_is_quantizer, graph.consumers(name))):
                # A runtime may convert a weight to uint8 together with its zero point, and fail if that is shared.
                is_convertible = value.dtype == np.int8 and node.inputs[0] in graph.constants
                key = (name,) if is_convertible else (prefix, value.dtype, value.shape, value.tobytes())
                stored[key] = names[name] = stored.get(key) or fresh(prefix)
        if isinstance(node.op, ops.Quantize):
            names[node.output] = fresh("q")
            if node.inputs[0].endswith("/float") and graph.producer(node.inputs[0]):
                names[node.inputs[0]] = fresh("f")
        elif node.inputs[0] in graph.constants:
            names[node.output] = fresh("w")
    return {name: short for name, short in names.items() if name not in graph.outputs}


def _is_quantizer(node: Node) -> bool:
    return isinstance(node.op, ops.Quantize | ops.Dequantize)
