"""Finds the quantized weights in jgraph's own files, before the reader would fold their forms into plain constants."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from jgraph.formats.onnx.properties import PRODUCER
from jgraph.formats.onnx.runtime_forms.tied_tables import with_plain_tables
from jgraph.formats.onnx.tensors import to_dtype
from jgraph.numerics.formats import FLOAT_TYPES, INTEGER_TYPES

# Files of jgraph's first release have DequantizeLinear as a function in this domain.
_FORMER_DOMAIN = "jgraph"
_WIDER: dict[int, int] = {
    TensorProto.INT2: TensorProto.INT8,
    TensorProto.INT4: TensorProto.INT8,
    TensorProto.UINT2: TensorProto.UINT8,
    TensorProto.UINT4: TensorProto.UINT8,
}

Shape = tuple[int, ...]


def plain_nodes(model: ModelProto) -> Sequence[NodeProto]:
    """A model's nodes. In jgraph's own files, each weight is again a DequantizeLinear of its stored codes.

    Nodes that this leaves unused stay in the list.
    """
    if model.producer_name != PRODUCER:
        return model.graph.node
    return with_plain_tables(_Weights(model.graph, {}).plain())


class _Weights:
    """One graph's nodes, and the initializers that it can see."""

    def __init__(self, graph: GraphProto, outer: Mapping[str, TensorProto]) -> None:
        self.nodes = graph.node
        self.stored = {**outer, **{tensor.name: tensor for tensor in graph.initializer}}
        self.producers = {name: node for node in graph.node for name in node.output}

    def plain(self) -> list[NodeProto]:
        nodes = []
        for node in self.nodes:
            *steps, last = self._unfolded(node) or [self._copy(node)]
            nodes += [*steps, *(self._untransposed(last) or [last])]
        return nodes

    def _copy(self, node: NodeProto) -> NodeProto:
        """The node in the standard domain, reading narrow codes as they are stored, and with plain subgraphs."""
        copy = NodeProto()
        copy.CopyFrom(node)
        if node.domain == _FORMER_DOMAIN:
            copy.domain = ""
        copy.input[:] = map(self._as_stored, node.input)
        for attribute in copy.attribute:
            if attribute.type == AttributeProto.GRAPH:
                inner = _Weights(attribute.g, self.stored).plain()
                del attribute.g.node[:]
                attribute.g.node.extend(inner)
        return copy

    def _as_stored(self, name: str) -> str:
        """The constant that a tensor only widens to 8 bits or copies, or else the tensor."""
        transpose = self._written_by(name, "Transpose")
        source = transpose and self._initializer(transpose.input[0])
        if transpose and source and _permutation(transpose) == list(range(len(source.dims))):
            return str(transpose.input[0])
        cast = self._written_by(name, "Cast")
        codes = cast and self._initializer(cast.input[0])
        if cast and codes and _attribute(cast, "to") == _WIDER.get(codes.data_type):
            return str(cast.input[0])
        return name

    def _unfolded(self, node: NodeProto) -> list[NodeProto] | None:
        """(Cast(codes) - Cast(zero point)) * scale is a DequantizeLinear. Gathers repeat the blocks' parameters."""
        if node.op_type != "Mul" or len(node.input) != 2:
            return None
        subtraction = self._written_by(node.input[0], "Sub")
        codes = self._cast_source(subtraction.input[0] if subtraction else node.input[0])
        gather = self._written_by(node.input[1], "Gather")
        parameters = [gather.input[0] if gather else node.input[1]]
        shape, scale_shape = self._shape(codes), self._shape(parameters[0])
        if shape is None or scale_shape is None:
            return None
        if subtraction:
            repeated = self._written_by(subtraction.input[1], "Gather")
            parameters.append(self._cast_source(repeated.input[0] if repeated else subtraction.input[1]))
            if self._shape(parameters[1]) != scale_shape:
                return None
        attributes = self._blocks(gather, shape, scale_shape) if gather else _along_axis(shape, scale_shape)
        if attributes is None:
            return None
        steps: list[NodeProto] = []
        if not gather and len(scale_shape) > 1:
            steps = [helper.make_node("Squeeze", [name], [f"{node.output[0]}/{name}"]) for name in parameters]
            parameters = [step.output[0] for step in steps]
        dequantize = helper.make_node("DequantizeLinear", [codes, *parameters], node.output, node.name)
        dequantize.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        return [*steps, dequantize]

    def _cast_source(self, name: str) -> str:
        """The stored codes that a tensor holds as float32, or "" if it does not."""
        cast = self._written_by(name, "Cast")
        if not cast or _attribute(cast, "to") != TensorProto.FLOAT:
            return ""
        widening = self._written_by(cast.input[0], "Cast")
        types: tuple[str, ...]
        if widening and _attribute(widening, "to") == TensorProto.INT32:
            source, types = widening.input[0], INTEGER_TYPES
        else:
            source, types = cast.input[0], INTEGER_TYPES + FLOAT_TYPES
        codes = self._initializer(source)
        return source if codes and to_dtype(codes.data_type).name in types else ""

    def _blocks(self, gather: NodeProto, shape: Shape, scale_shape: Shape) -> dict[str, int] | None:
        """DequantizeLinear's attributes, if a Gather repeats each scale for one block of codes."""
        axis, indices = _attribute(gather, "axis"), self.stored.get(gather.input[1])
        if indices is None or indices.data_location == TensorProto.EXTERNAL:
            return None
        blocks = numpy_helper.to_array(indices)
        block_size = max(int(np.count_nonzero(blocks == 0)), 1)
        repeated = (*scale_shape[:axis], *blocks.shape, *scale_shape[axis + 1 :])
        if repeated != shape or not np.array_equal(blocks, np.arange(blocks.size) // block_size):
            return None
        return {"axis": axis, "block_size": block_size}

    def _shape(self, name: str) -> Shape | None:
        """The shape of a tensor that is an initializer, as it is stored or transposed."""
        tensor = self._initializer(name)
        if tensor is None:
            return None
        return tuple(tensor.dims) if name in self.stored else tuple(reversed(tensor.dims))

    def _untransposed(self, node: NodeProto) -> list[NodeProto] | None:
        """DequantizeLinear of transposed codes is the Transpose of their values, which keeps tied weights one array."""
        if node.op_type != "DequantizeLinear" or not self._transposed_source(node.input[0]):
            return None
        block_size = _attribute(node, "block_size")
        if block_size and not all(map(self._transposed_source, node.input)):
            return None
        inputs = [self._transposed_source(name) or name for name in node.input]
        values = f"{node.output[0]}/untransposed"
        axis = 1 - _attribute(node, "axis", 1) % 2
        return [
            helper.make_node("DequantizeLinear", inputs, [values], values, axis=axis, block_size=block_size),
            helper.make_node("Transpose", [values], node.output, node.name, perm=(1, 0)),
        ]

    def _initializer(self, name: str) -> TensorProto | None:
        """The initializer that a tensor is, as it is stored or transposed."""
        return self.stored.get(self._transposed_source(name) or name)

    def _transposed_source(self, name: str) -> str | None:
        node = self._written_by(name, "Transpose")
        is_matrix = node and node.input[0] in self.stored and len(self.stored[node.input[0]].dims) == 2
        return node.input[0] if node and is_matrix and _permutation(node) == [1, 0] else None

    def _written_by(self, name: str, op_type: str) -> NodeProto | None:
        node = self.producers.get(name)
        return node if node and node.op_type == op_type and node.input else None


def _along_axis(shape: Shape, scale_shape: Shape) -> dict[str, int] | None:
    """DequantizeLinear's attributes, if scales of this shape broadcast along one axis of the codes."""
    axis = len(shape) - len(scale_shape)
    if axis < 0 or math.prod(scale_shape[1:]) != 1:
        return None
    if math.prod(scale_shape) == 1:
        return {}
    return {"axis": axis} if scale_shape[0] == shape[axis] else None


def _permutation(transpose: NodeProto) -> list[int]:
    return [axis for attribute in transpose.attribute for axis in attribute.ints]


def _attribute(node: NodeProto, name: str, default: int = 0) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)
