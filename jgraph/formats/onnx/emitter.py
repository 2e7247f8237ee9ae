"""Collects the nodes and initializers of one ONNX graph or subgraph."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, TensorProto, helper

from jgraph.errors import UnsupportedError
from jgraph.formats.onnx.ordering import reads
from jgraph.formats.onnx.tensors import fill, value_info
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.ir.builder import Operand


@dataclass
class Emitter:
    """Writes `graph` into `proto`.

    Attributes:
        namer: Knows every name in the model. ONNX lets no subgraph use one again.
        names: ONNX's name for each tensor and node of a subgraph.
    """

    graph: Graph
    proto: GraphProto
    opset: int
    write_node: Callable[["Emitter", Node], None]
    external: tuple[BinaryIO, str] | None
    namer: GraphBuilder = field(default_factory=GraphBuilder)
    names: dict[str, str] = field(default_factory=dict)

    def emit_graph(self) -> None:
        graph = self.graph
        self.namer.reserve((*graph.descriptors, *(node.name for node in graph.nodes)))
        self.proto.name = graph.name or "graph"
        for node in graph.nodes:
            self.write_node(self, node)
        # Writers may replace a constant with their own, and ONNX Runtime warns of one that is unused.
        used = {name for node in self.proto.node for name in reads(node)} | {self.name(name) for name in graph.outputs}
        for name, value in graph.constants.items():
            if self.name(name) in used:
                fill(self.proto.initializer.add(), self.name(name), value, self.external)

    def name(self, name: str) -> str:
        return self.names.get(name, name)

    def add(self, node: Node, op_type: str, *inputs: Operand, **attributes: Any) -> str:
        """Writes a step on the way to a node's outputs, and returns its output."""
        name = self.namer.fresh(f"{self.name(node.name)}/{op_type.lower()}")
        self._emit(name, op_type, inputs, [name], attributes)
        return name

    def finish(self, node: Node, op_type: str, *inputs: Operand, **attributes: Any) -> None:
        """Writes the step that has the node's name and outputs."""
        name = self.namer.fresh(node.name) if self.names else node.name
        self._emit(name, op_type, inputs, [self.name(output) for output in node.outputs], attributes)

    def like(self, node: Node, value: float, tensor: str) -> Operand:
        """A scalar of a tensor's dtype."""
        if tensor in self.graph.descriptors:
            return np.array(value).astype(self.graph.descriptors[tensor].dtype)
        return self.add(node, "CastLike", np.array(value), tensor)

    def subgraph(self, body: Graph, captured: Sequence[str]) -> GraphProto:
        """A body whose last inputs are these tensors, which ONNX's subgraphs take from the graph around them."""
        own = body.inputs[: len(body.inputs) - len(captured)]
        defined = (*own, *body.constants, *(name for node in body.nodes for name in node.outputs))
        names = {name: self.namer.fresh(name) for name in defined}
        names.update(zip(body.inputs[len(own) :], map(self.name, captured)))
        inner = Emitter(body, GraphProto(), self.opset, self.write_node, self.external, self.namer, names)
        # Each output must be a tensor of its own that a node in the subgraph writes.
        copies = [
            None if body.producer(name) and name not in body.outputs[:index] else self.namer.fresh(name)
            for index, name in enumerate(body.outputs)
        ]
        inner.emit_graph()
        for name in own:
            inner.proto.input.append(inner._value_info(names[name], name))
        for name, copy in zip(body.outputs, copies):
            if copy:
                inner.proto.node.append(helper.make_node("Identity", [names[name]], [copy], copy))
            inner.proto.output.append(inner._value_info(copy or names[name], name))
        return inner.proto

    def _value_info(self, name: str, tensor: str) -> onnx.ValueInfoProto:
        if tensor not in self.graph.descriptors:
            return helper.make_empty_tensor_value_info(name)
        # Shapes may differ from the example's, but ONNX Runtime must be told that a loop's counter is a scalar.
        descriptor = self.graph.descriptors[tensor]
        return value_info(name, descriptor, with_shape=tensor in self.graph.inputs and not descriptor.ndim)

    def _emit(
        self, name: str, op_type: str, inputs: Sequence[Operand], outputs: list[str], attributes: dict[str, Any]
    ) -> None:
        schema = onnx.defs.get_schema(op_type, self.opset)
        inputs = [self._legal(name, op_type, index, value) for index, value in enumerate(inputs)]
        names = [self._operand(value, f"{name}/input{index}") for index, value in enumerate(inputs)]
        while len(names) > schema.min_input and not names[-1]:
            names.pop()
        outputs += [self.namer.fresh(f"{name}/unused") for _ in range(len(outputs), schema.min_output)]
        proto = self.proto.node.add(name=name, op_type=op_type, input=names, output=outputs)
        kinds = schema.attributes if attributes else {}
        for key, value in sorted(attributes.items()):
            if value is not None and value != ():
                kind = int(kinds[key].type)  # type: ignore[call-overload]
                value = {AttributeProto.FLOAT: float, AttributeProto.INT: int}.get(kind, lambda same: same)(value)
                proto.attribute.append(helper.make_attribute(key, value, attr_type=kind))

    def _legal(self, name: str, op_type: str, index: int, value: Operand) -> Operand:
        """An input in a type that ONNX allows there. Only indices and sizes are converted, to int64."""
        if not isinstance(value, str) or value not in self.graph.descriptors:
            return value
        dtype, allowed = self.graph.descriptors[value].dtype, _allowed_types(op_type, self.opset, index)
        code = helper.np_dtype_to_tensor_dtype(dtype)
        if code in allowed:
            return value
        if dtype.kind not in "iu" or not allowed <= {TensorProto.INT32, TensorProto.INT64}:
            raise UnsupportedError(f"cannot export node {name!r}: ONNX's {op_type} takes no {dtype.name}. Cast first.")
        if value in self.graph.constants:
            return self.graph.constants[value].astype(np.int64)
        cast = self.namer.fresh(f"{name}/cast")
        self._emit(cast, "Cast", [value], [cast], {"to": TensorProto.INT64})
        return cast

    def _operand(self, value: Operand, name: str) -> str:
        if value is None or isinstance(value, str):
            return self.name(value or "")
        name = self.namer.fresh(name)
        fill(self.proto.initializer.add(), name, np.asarray(value), self.external)
        return name


@functools.cache
def _allowed_types(op_type: str, opset: int, index: int) -> frozenset[int]:
    formals = onnx.defs.get_schema(op_type, opset).inputs
    names = formals[min(index, len(formals) - 1)].types
    return frozenset(code for name, code in TensorProto.DataType.items() if f"tensor({name.lower()})" in names)
