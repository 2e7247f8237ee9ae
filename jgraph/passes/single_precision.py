"""Makes a half- or double-precision graph compute its layers in float32, which is what quantizers take.

The graph's inputs and outputs keep their dtypes. So does float64 arithmetic before the first layer and after the last:
that is where an offset such as a timestamp's epoch is removed or added, and float32 would round away what is left.
"""

from dataclasses import replace

import numpy as np

from jgraph import ops
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.ir.range_rules import Clamped, SameAsInput
from jgraph.numerics.arrays import is_float

FLOAT32 = np.dtype(np.float32)


def to_single_precision(graph: Graph) -> Graph:
    """The graph with its layers in float32; the graph itself if it has no other float type."""
    if not any(_is_other_float(found.dtype) for found in graph.descriptors.values()):
        return graph
    return _Conversion(graph).build()


class _Conversion:
    """Copies the nodes, and casts a tensor wherever a reader needs it in another dtype than it was computed in."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.builder = GraphBuilder.succeeding(graph)
        self.builder.reserve([*graph.descriptors, *(node.name for node in graph.nodes)])
        # For each source tensor, its name in each dtype. The first is the one that it is computed in.
        self.versions: dict[str, dict[np.dtype, str]] = {}

    def build(self) -> Graph:
        graph, in_double = self.graph, _double_precision_nodes(self.graph)
        for name in graph.inputs:
            self.versions[name] = {graph.descriptors[name].dtype: self.builder.input(name, graph.descriptors[name])}
        for node in graph.nodes:
            # A subgraph keeps the dtypes that it declares, and so does an op that jgraph cannot look into.
            self._copy(node, as_declared=node.name in in_double or bool(node.op.subgraphs) or node.op.runs_on_host)
        return self.builder.build([self._read(name, graph.descriptors[name].dtype) for name in graph.outputs])

    def _copy(self, node: Node, as_declared: bool) -> None:
        def computed(tensor: str) -> np.dtype:
            declared = self.graph.descriptors[tensor].dtype
            return FLOAT32 if _is_other_float(declared) and not as_declared else declared

        inputs = tuple(name and self._read(name, computed(name)) for name in node.inputs)
        op = ops.Cast(computed(node.output).name) if isinstance(node.op, ops.Cast) else node.op
        outputs = tuple(self._name(name, computed(name)) for name in node.outputs)
        self.builder.append(replace(node, op=op, inputs=inputs, outputs=outputs))
        for name, output in zip(node.outputs, outputs):
            self.versions[name] = {self.builder.descriptors[output].dtype: output}

    def _read(self, tensor: str, dtype: np.dtype) -> str:
        versions = self.versions.setdefault(tensor, {})
        if dtype not in versions:
            name = self._name(tensor, dtype)
            if tensor in self.graph.constants:
                self.builder.constant(self.graph.constants[tensor], name, dtype)
            else:
                self.builder.add_step(tensor, ops.Cast(dtype.name), next(iter(versions.values())), output=name)
            versions[dtype] = name
        return versions[dtype]

    def _name(self, tensor: str, dtype: np.dtype) -> str:
        """A tensor's first version takes its name, but an output's name goes to the one in its declared dtype."""
        if tensor in self.graph.outputs:
            keeps_name = dtype == self.graph.descriptors[tensor].dtype
        else:
            keeps_name = not self.versions.get(tensor)
        return tensor if keeps_name and tensor not in self.builder else self.builder.fresh(f"{tensor}/{dtype.name}")


def _double_precision_nodes(graph: Graph) -> set[str]:
    """The float64 nodes that do not lie between layers with weights. Without such layers, all is to be quantized."""
    fixed = set(graph.constants)
    layers: set[str] = set()
    after_layer: set[str] = set()
    for node in graph.nodes:
        if fixed.issuperset(filter(None, node.inputs)):
            fixed.update(node.outputs)
        elif any(node.inputs[index] in fixed for index, _ in graph.weight_inputs(node)):
            layers.add(node.name)
        if node.name in layers or not after_layer.isdisjoint(node.inputs):
            after_layer.update(node.outputs)
    before_layer: set[str] = set()
    for node in reversed(graph.nodes):
        if node.name in layers or not before_layer.isdisjoint(node.outputs):
            before_layer.update(node.inputs)
    single: set[str] = set()
    double: set[str] = set()
    for node in graph.nodes if layers else ():
        is_between = not after_layer.isdisjoint(node.inputs) and not before_layer.isdisjoint(node.outputs)
        # Moving or clamping float32 values loses nothing, and lets a last ReLU stay with its layer.
        is_exact = isinstance(node.op.ranges, SameAsInput | Clamped) and node.input(0) in single
        dtypes = {graph.descriptors[name].dtype for name in (*node.inputs, *node.outputs) if name}
        if node.name in layers or is_between or is_exact or np.dtype(np.float64) not in dtypes:
            single.update(node.outputs)
        else:
            double.add(node.name)
    return double


def _is_other_float(dtype: np.dtype) -> bool:
    return is_float(dtype) and dtype != FLOAT32
