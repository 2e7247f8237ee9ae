"""Reads the nodes of one ONNX graph, subgraph or function into a builder."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto, TensorProto, helper

from jgraph.errors import FileError, GraphError, ShapeError, UnsupportedError
from jgraph.formats import limits
from jgraph.formats.attributes import attribute_types, make_op
from jgraph.formats.files import MALFORMED
from jgraph.formats.onnx.ordering import needed_nodes, reads
from jgraph.formats.onnx.tensors import to_array
from jgraph.ir import Descriptor, GraphBuilder, Node, Op
from jgraph.ir.builder import Operand
from jgraph.ir.inference import infer_node
from jgraph.ir.subgraphs import SubgraphBuilder
from jgraph.passes.fold_constants import fold_node

Reader = Callable[["Source"], None]
# An op and its inputs after the first.
Step = tuple[Op, *tuple[Operand, ...]]

# Attributes that change nothing at inference, or that repeat what the weights say.
_IGNORED = frozenset({"consumed_inputs", "kernel_shape", "momentum", "sorted", "stash_type", "storage_order"})


@dataclass
class Model:
    """What all scopes of a model share. `arrays` holds the initializers that are already decoded."""

    path: Path | None
    find_reader: Callable[[NodeProto], Reader]
    arrays: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        decoded = sum(value.nbytes for value in self.arrays.values())
        self.foldable_bytes = limits.FOLDING_ALLOWANCE_BYTES + limits.FOLDING_GROWTH * decoded

    def array(self, tensor: TensorProto) -> np.ndarray:
        value = to_array(tensor, self.path)
        self.foldable_bytes += limits.FOLDING_GROWTH * value.nbytes
        return value


@dataclass
class Scope:
    """ONNX's names, and the builder's tensors that they stand for.

    Attributes:
        parent: The scope around a subgraph.
        attributes: The attributes of the call, inside a function.
        prefix: What goes before the names inside a function.
        tensors: The tensor that each name stands for, or the tensors of a sequence.
        renamed: The name that a tensor will get, where that is not its own.
    """

    model: Model
    builder: GraphBuilder
    opsets: Mapping[str, int]
    parent: "Scope | None" = None
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    prefix: str = ""
    depth: int = 0
    initializers: Mapping[str, TensorProto] = field(default_factory=dict)
    tensors: dict[str, Any] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)
    shared: dict[object, str] = field(default_factory=dict)
    _node_names: set[str] = field(default_factory=set)

    def read(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Any]:
        """Adds the nodes that these outputs need, and returns the outputs' tensors."""
        limits.check_nesting(self.depth)
        nodes = needed_nodes(nodes, outputs)
        self.used.update(outputs, *map(reads, nodes))
        if not self.prefix:
            self.builder.reserve(name for node in nodes for name in (node.name, *node.output))
            self.builder.reserve(self.initializers)
        for node in nodes:
            name = self._name(node)
            try:
                source = Source(self, node, name)
                self.model.find_reader(node)(source)
            except MALFORMED as error:
                raise FileError(f"node {name!r} ({node.op_type}) is malformed: {error}.") from error
            if unknown := source.attributes.keys() - _IGNORED:
                raise source.unsupported(f"has the unknown attribute {min(unknown)!r}")
        return [self.tensor(name) for name in outputs]

    def tensor(self, name: str) -> Any:
        """What an ONNX name stands for. Initializers are decoded, and outer tensors captured, on first use."""
        if name in self.tensors or not name:
            return self.tensors.get(name, "")
        if name in self.initializers:
            arrays = {} if self.depth else self.model.arrays
            if name not in arrays:
                arrays[name] = self.model.array(self.initializers[name])
            self.tensors[name] = self.builder.constant(arrays[name], self.new_name(name))
        elif self.parent and self.parent.builder is self.builder:
            return self.parent.tensor(name)
        elif self.parent and isinstance(self.builder, SubgraphBuilder):
            outer, capture = self.parent.tensor(name), self.builder.capture
            self.tensors[name] = capture(outer) if isinstance(outer, str) else [*map(capture, outer)]
        else:
            raise GraphError(f"the model reads the tensor {name!r}, which nothing in it writes.")
        return self.tensors[name]

    def new_name(self, name: str) -> str:
        """The builder's name for a tensor that this scope is about to define."""
        return self.renamed.get(name) or (self.builder.fresh(self.prefix + name) if self.prefix else name)

    def add(self, node: Node) -> None:
        """Adds a node, or its outputs as constants if they can be computed now."""
        builder = self.builder
        try:
            folded = self._may_fold(node) and fold_node(builder, node)
        except ShapeError:
            folded = False  # The builder raises the error again, unless this is a branch that may never run.
        if not folded:
            builder.append(node)
        for name in node.outputs:
            if name in builder.descriptors:
                limits.check_tensor(name, builder.descriptors[name])
        self.model.foldable_bytes -= sum(builder.constants[name].nbytes for name in node.outputs) if folded else 0

    def _may_fold(self, node: Node) -> bool:
        if not node.op.reads_values or not all(name in self.builder.constants for name in node.inputs if name):
            return not node.op.reads_values
        results = infer_node(node, self.builder.examples)
        return sum(result.size * result.dtype.itemsize for result in results) <= self.model.foldable_bytes

    def _name(self, node: NodeProto) -> str:
        if node.name and not self.prefix and node.name not in self._node_names:
            self._node_names.add(node.name)
            return str(node.name)
        layers = [name.removesuffix(".weight") for name in node.input[1:2] if name.endswith(".weight")]
        return self.builder.fresh(self.prefix + (node.name or next(iter(layers), "") or node.op_type.lower()))


class Source:
    """One ONNX node, as its reader sees it. The reader takes every attribute, and defines every output that is used."""

    def __init__(self, scope: Scope, node: NodeProto, name: str) -> None:
        self.scope, self.builder, self.node, self.name = scope, scope.builder, node, name
        self.opset = scope.opsets.get(domain_of(node), 1)
        self.inputs = [scope.tensor(name) for name in node.input]
        self.outputs = list(node.output)
        self.attributes: dict[str, AttributeProto] = {}
        for attribute in node.attribute:
            given = scope.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
            if given is not None:
                self.attributes[attribute.name] = given
        self._named = False

    def input(self, index: int) -> Any:
        return self.inputs[index] if index < len(self.inputs) else ""

    def take(self, name: str, default: Any = None) -> Any:
        """An attribute's value."""
        if name not in self.attributes:
            return default
        attribute = self.attributes.pop(name)
        value = helper.get_attribute_value(attribute)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode() for text in value]
        if attribute.type == AttributeProto.TENSOR:
            return self.scope.model.array(value)
        return value.decode() if isinstance(value, bytes) else value

    def op(self, op_type: type[Op], **given: Any) -> Op:
        """An op with the given attributes, and with the node's for the rest of its fields."""
        taken = {name: self.take(name) for name in attribute_types(op_type) if name in self.attributes}
        return make_op(op_type, taken | given)

    def constant(self, index: int) -> np.ndarray | None:
        """An input's values, if it is a constant."""
        return self.builder.constants.get(self.input(index))

    def known(self, index: int, meaning: str) -> np.ndarray:
        """The values of an input that jgraph keeps as an attribute, and that no real model varies."""
        value = self.builder.examples.get(self.input(index))
        if not isinstance(value, np.ndarray):
            raise self.unsupported(f"takes its {meaning} from the data")
        return value

    def descriptor(self, index: int) -> Descriptor:
        if self.inputs[index] not in self.builder.descriptors:
            raise self.unsupported("lies in a branch that does not fit the example shapes; pass shapes= that it fits")
        return self.builder.descriptors[self.inputs[index]]

    def uses(self, index: int) -> bool:
        """Whether anything reads this output."""
        return index < len(self.outputs) and self.outputs[index] in self.scope.used

    def add(self, op: Op, *inputs: Operand, main: bool = False) -> str:
        """Adds a step on the way to the outputs. The `main` one gets the node's name."""
        return self.add_all(op, *inputs, count=1, main=main)[0]

    def add_all(self, op: Op, *inputs: Operand, count: int, main: bool = False) -> list[str]:
        """`add` for an op with `count` outputs."""
        name = self._node_name(op, main)
        outputs = [self.builder.fresh(f"{name}:{index}") for index in range(count)]
        self.scope.add(self.builder.wire(op, *inputs, name=name, outputs=outputs))
        return outputs

    def finish(self, op: Op, *inputs: Operand, outputs: Iterable[int] | None = None) -> None:
        """Adds the step that writes the outputs at these positions, or all of them."""
        name = self._node_name(op, True)
        wanted = self.outputs if outputs is None else [self.outputs[index] for index in outputs]
        names = [self.scope.new_name(output) if output else self.builder.fresh(f"{name}/unused") for output in wanted]
        self.scope.add(self.builder.wire(op, *inputs, name=name, outputs=names))
        self.scope.tensors.update((output, tensor) for output, tensor in zip(wanted, names) if output)

    def chain(self, x: str, steps: Sequence[Step]) -> None:
        """Passes `x` through each step in turn to the first output. The step most like the node gets its name."""
        kind = self.node.op_type
        main = next((index for index, step in enumerate(steps) if step[0].name in kind), len(steps) - 1)
        for index, (op, *operands) in enumerate(steps[:-1]):
            x = self.add(op, x, *operands, main=index == main)
        if steps:
            self.finish(steps[-1][0], x, *steps[-1][1:], outputs=[0])
        else:
            self.give(x)

    def give(self, value: str | list[str] | np.ndarray, index: int = 0) -> None:
        """Makes an output a constant, a sequence of tensors, or another name for a tensor."""
        name = self.outputs[index]
        is_array = isinstance(value, np.ndarray)
        self.scope.tensors[name] = self.builder.constant(value, self.scope.new_name(name)) if is_array else value

    def expand(self, function: FunctionProto, defaults: Iterable[AttributeProto] = ()) -> None:
        """Reads a function's body in place of the node."""
        scope = self.scope
        wanted = {name: index for index, name in enumerate(function.output) if self.uses(index)}
        inner = Scope(
            scope.model,
            self.builder,
            {**scope.opsets, **opset_versions(function.opset_import)},
            attributes={attribute.name: attribute for attribute in defaults} | self.attributes,
            prefix=f"{self.name}/",
            depth=scope.depth + 1,
            tensors={name: self.input(index) for index, name in enumerate(function.input)},
            renamed={name: scope.new_name(self.outputs[index]) for name, index in wanted.items()},
        )
        for index, tensor in zip(wanted.values(), inner.read(function.node, list(wanted))):
            self.give(tensor, index)
        self.attributes = {}

    def unsupported(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"cannot load node {self.name!r} ({self.node.op_type}), which {reason}.")

    def _node_name(self, op: Op, main: bool) -> str:
        if main and not self._named:
            self._named = True
            return self.name
        return self.builder.fresh(f"{self.name}/{op.name.lower()}")


def domain_of(entry: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    """The domain, with "" for ONNX's own in both its spellings."""
    return "" if entry.domain == "ai.onnx" else entry.domain


def opset_versions(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in imports}
