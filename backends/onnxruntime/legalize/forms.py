"""The forms in which ONNX Runtime runs a quantized graph on the kernels that `jgraph.targets.fusion` names."""

import functools
from dataclasses import replace

import numpy as np

from jgraph import ops
from jgraph.backends.onnxruntime.kernels import FUSING, NARROW_WEIGHT_TYPES
from jgraph.backends.onnxruntime.legalize.guards import Copy, guarded_inputs, keeps_dequantize
from jgraph.backends.onnxruntime.legalize.unsigned import is_lone_pair, signed_activations, to_unsigned
from jgraph.formats.onnx.provenance import QDQ, foreign_form
from jgraph.formats.onnx.runtime_forms.folded import FoldedDequantize
from jgraph.ir import Graph, GraphBuilder, Node, Op
from jgraph.ir.builder import Operand
from jgraph.ir.range_rules import Clamped
from jgraph.passes.pairs import to_pairs
from jgraph.passes.rewrite import rewrite
from jgraph.targets.fusion import Fusion, code_bounds, dequantizer, fusions, way_to


def for_runtime(graph: Graph) -> Graph:
    """The same function, in the forms that ONNX Runtime's optimizer handles well."""
    graph = to_pairs(graph)
    if foreign_form(graph) == QDQ or not any(isinstance(node.op, ops.Dequantize) for node in graph.nodes):
        return graph
    # On Arm nothing converts int8, and its softmax kernel wraps around where it should saturate.
    fragile = any(isinstance(node.op, ops.Softmax) or not node.op.reads_values for node in graph.nodes)
    if fragile or not all(is_lone_pair(graph, codes) for codes in signed_activations(graph)):
        graph = to_unsigned(graph)
    return rewrite(graph, _Speller(graph).spell)


class _Speller:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.plan = graph, fusions(graph, FUSING)
        self.guarded = guarded_inputs(graph, self.plan)
        self.measured = {node.inputs[0] for node in graph.nodes if not node.op.reads_values}
        operands = (source for fusion in self.plan.values() for source in (*fusion.inputs, fusion.bias))
        self.fused = {source.name for source in operands if source}
        kept = (node for node in graph.nodes if node.name not in self.plan and keeps_dequantize(graph, node))
        sources = (dequantizer(graph, name, FUSING) for node in kept for name in node.inputs)
        self.standard = self.fused | {source.name for source in sources if source}

    def spell(self, builder: GraphBuilder, node: Node) -> Node:
        node = replace(node, inputs=tuple(self._input(builder, node, name) for name in node.inputs))
        if node.name in self.plan:
            return self._kernel(builder, node, self.plan[node.name])
        if self._is_weight(node):
            if node.name in self.fused:
                codes, scale, zero_point = node.inputs
                node = replace(node, inputs=(_widened(builder, codes), scale, _widened(builder, zero_point)))
            elif node.name not in self.standard:
                node = replace(node, op=FoldedDequantize(**vars(node.op)))
        elif isinstance(node.op, ops.Gather) and self._is_weight(table := self.graph.producer(node.inputs[0])):
            assert table is not None
            return _gather_codes(builder, node, table) or builder.append(node)
        return builder.append(node)

    def _is_weight(self, node: Node | None) -> bool:
        constants = self.graph.constants
        if node is None or not isinstance(node.op, ops.Dequantize) or not constants.keys() >= {*node.inputs}:
            return False
        return constants[node.inputs[0]].ndim > 0 and constants[node.inputs[1]].dtype == np.float32

    def _input(self, builder: GraphBuilder, node: Node, name: str) -> str:
        if (node.name, name) in self.guarded:
            return builder.add(Copy(), name, name=builder.fresh(f"{name}/copy"))
        source = self.graph.producer(name)
        is_float_layer = isinstance(node.op, ops.Gemm | ops.MatMul) and node.name not in self.plan
        is_standard = source and source.name in self.standard and self._is_weight(source)
        if source and is_standard and is_float_layer and not keeps_dequantize(self.graph, node):
            # Another layer needs the standard op, which this one would fuse into MatMulNBits.
            return _step(builder, source, FoldedDequantize(**vars(source.op)), *source.inputs)
        return name

    def _kernel(self, builder: GraphBuilder, node: Node, fusion: Fusion) -> Node:
        if fusion.dynamic and isinstance(node.op, ops.Conv):
            return _integer_convolution(builder, node, fusion)
        if FUSING.kernels[node.op.name].weighted and node.input(2) and fusion.bias is None:
            # The runtime would leave this layer in float, or quantize its bias.
            return _finish(builder, node, ops.Add(), _main(builder, node, node.op, *node.inputs[:2]), node.inputs[2])
        if fusion.output is None or self._leads_straight_to(node, fusion.output):
            return builder.append(node)
        # Rounding here as well as later changes nothing, and gives the kernel its Quantize.
        parameters = fusion.output.inputs[1:]
        codes = _step(builder, node, ops.Quantize(), _main(builder, node, node.op, *node.inputs), *parameters)
        return _finish(builder, node, ops.Dequantize(), codes, *parameters)

    def _leads_straight_to(self, node: Node, end: Node) -> bool:
        """Whether only a Quantize reads a result, at once or after one clamp that its saturation makes needless."""
        way = way_to(self.graph, node.output, end)
        needless = (isinstance(step.op.ranges, Clamped) and not code_bounds(self.graph, step, end) for step in way)
        return len(way) <= 1 and all(needless) and self.measured.isdisjoint(step.output for step in (node, *way))


def _widened(builder: GraphBuilder, codes: str) -> str:
    """The runtime folds this cast as it loads the model, and then finds the 8 bits that its kernels take."""
    dtype = builder.descriptors[codes].dtype.name
    if dtype not in NARROW_WEIGHT_TYPES:
        return codes
    wide = "uint8" if dtype.startswith("u") else "int8"
    return builder.add(ops.Cast(wide), codes, name=builder.fresh(f"{codes}/{wide}"))


def _gather_codes(builder: GraphBuilder, node: Node, table: Node) -> Node | None:
    """Dequantizes only the rows of a table that are looked up."""
    assert isinstance(table.op, ops.Dequantize) and isinstance(node.op, ops.Gather)
    codes, scale, zero_point = (builder.constants[name] for name in table.inputs)
    axis, block_size = table.op.axis % codes.ndim, table.op.block_size
    if codes.ndim != 2 or node.op.axis % 2 or "int" not in codes.dtype.name or (block_size and axis == 0):
        return None

    def rows(name: str, role: str) -> str:
        return builder.add(node.op, _widened(builder, name), node.inputs[1], name=builder.fresh(f"{node.name}/{role}"))

    if scale.size == 1 or (axis == 1 and not block_size):
        parameters = [table.inputs[1], _widened(builder, table.inputs[2])]
    elif block_size:
        parameters = [rows(table.inputs[1], "scale"), rows(table.inputs[2], "zero_point")]
    else:
        # A row is one block.
        block_size = codes.shape[1]
        columns = (builder.constant(x[:, None], builder.fresh(f"{table.name}/column")) for x in (scale, zero_point))
        parameters = list(map(rows, columns, ("scale", "zero_point")))
    gathered = _main(builder, node, node.op, _widened(builder, table.inputs[0]), node.inputs[1])
    op = ops.Dequantize(builder.descriptors[gathered].ndim - 1, block_size)
    if scale.size == 1:
        return _finish(builder, node, op, gathered, *parameters)
    # No integer kernel may take these for an activation, which has one scale.
    values = _step(builder, node, op, gathered, *parameters)
    return _finish(builder, node, Copy(), values)


def _integer_convolution(builder: GraphBuilder, node: Node, fusion: Fusion) -> Node:
    """The runtime fuses no Conv without a Quantize after it. Its ConvInteger is fast, and exact, for uint8 weights."""
    source, weight = fusion.inputs
    step = functools.partial(_step, builder, node)
    x = source.inputs[0]
    if source.output != node.inputs[0]:
        x = step(ops.Quantize(), node.inputs[0], *source.inputs[1:])
    codes, scale, zero_point = weight.inputs
    shift = np.int16(0 if builder.descriptors[codes].dtype.name.startswith("u") else 128)
    unsigned = step(ops.Cast("uint8"), step(ops.Add(), step(ops.Cast("int16"), codes), shift))
    middle = np.uint8(int(builder.constants[zero_point].flat[0]) + shift)
    sums = _main(builder, node, ops.ConvInteger(**vars(node.op)), x, unsigned, source.inputs[2], middle)
    along_channels = np.array([-1] + [1] * (builder.descriptors[sums].ndim - 2))
    factors = step(ops.Mul(), source.inputs[1], builder.constants[scale].reshape(along_channels))
    terms = step(ops.Cast("float32"), sums), factors
    if not node.input(2):
        return _finish(builder, node, ops.Mul(), *terms)
    bias = step(ops.Reshape(), node.inputs[2], along_channels)
    return _finish(builder, node, ops.Add(), step(ops.Mul(), *terms), bias)


def _main(builder: GraphBuilder, node: Node, op: Op, *inputs: Operand) -> str:
    """Adds the step that keeps a node's name, though others follow it."""
    return builder.add(op, *inputs, name=node.name, output=builder.fresh(f"{node.name}/result"))


def _step(builder: GraphBuilder, node: Node, op: Op, *inputs: Operand) -> str:
    """Adds a step on the way to a node's output."""
    return builder.add(op, *inputs, name=builder.fresh(f"{node.name}/{op.name.lower()}"))


def _finish(builder: GraphBuilder, node: Node, op: Op, *inputs: Operand) -> Node:
    """Adds the step that writes a node's output."""
    return builder.add_node(op, *inputs, name=builder.fresh(f"{node.name}/{op.name.lower()}"), outputs=node.outputs)
