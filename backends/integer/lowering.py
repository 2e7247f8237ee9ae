"""Replaces what the target fuses with kernels on codes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jgraph import ops
from jgraph.backends.integer import tables
from jgraph.backends.integer.float_ops import in_runtime_order
from jgraph.backends.integer.layers import add_layer
from jgraph.backends.integer.optimizer import as_optimized, is_folded, quantizes_activations
from jgraph.backends.integer.reductions import CodeAveragePool, CodeGlobalAveragePool, CodeSoftmax
from jgraph.backends.integer.rounding import ExactDequantize, ExactDynamicQuantize, ExactQuantize
from jgraph.backends.integer.tables import Grid, Lookup, PairLookup, all_codes
from jgraph.backends.xla.kernels import recast
from jgraph.ir import Graph, Node, Op
from jgraph.ir.range_rules import Clamped
from jgraph.ops.base import Elementwise
from jgraph.passes.draft import Draft
from jgraph.targets.fusion import Fusion, code_bounds, code_type, is_per_tensor, same_parameters
from jgraph.targets.onnxruntime import ONNXRUNTIME

_POOLS: dict[type[Op], type[Op]] = {ops.AveragePool: CodeAveragePool, ops.GlobalAveragePool: CodeGlobalAveragePool}


def has_integer_kernels(graph: Graph) -> bool:
    """Whether the target runs any of a graph in integer arithmetic, so that integer mode is what it ships."""
    return bool(as_optimized(graph)[1]) or any(quantizes_activations(graph, node) for node in graph.nodes)


def lower_integer(graph: Graph) -> Graph:
    """A graph that computes what the target does. Its spatial kernels run only once their channels are last."""
    graph, plan = as_optimized(graph)
    lowering = _Lowering(graph, ordered=bool(plan))
    for node in graph.nodes:
        lowering.add(node, plan.get(node.name))
    return lowering.draft.build(graph.outputs)


class Coded(NamedTuple):
    """A float tensor's codes, with the Dequantize that they came through or the Quantize that they are bound for."""

    codes: str
    affine: Node


class Tabled(NamedTuple):
    """A tensor whose every value is the table's entry for the code at the same place in `root`."""

    root: str
    table: np.ndarray


class _Lowering:
    """Keeps every float node, and computes codes beside it. Whichever of the two nothing reads is dropped in the end.

    A chain of elementwise ops from one tensor of codes to another, such as a SiLU, becomes a single lookup.
    """

    def __init__(self, graph: Graph, ordered: bool) -> None:
        self.graph, self.draft, self.ordered = graph, Draft.of(graph), ordered
        self.coded: dict[str, Coded] = {}
        self.tabled: dict[str, Tabled] = {}

    def add(self, node: Node, fusion: Fusion | None) -> None:
        op, draft = node.op, self.draft
        if fusion and not all(source.inputs[0] in self.graph.constants for source in fusion.inputs):
            self._fuse(node, fusion)
        elif isinstance(op, ops.Quantize):
            self._quantize(node)
        elif isinstance(op, ops.Dequantize):
            constant = node.inputs[0] in self.graph.constants
            draft.swap(node, op if constant else ExactDequantize(**vars(op)), *node.inputs)
            self.coded[node.output] = Coded(node.inputs[0], node)
        elif isinstance(op, ops.DynamicQuantize):
            draft.swap(node, ExactDynamicQuantize(), *node.inputs)
        elif not op.reads_values and node.input(0) in self.coded:
            draft.swap(node, op, self.coded[node.inputs[0]].codes, *node.inputs[1:])
        else:
            ordered = self.ordered and not self.graph.constants.keys() >= {*node.inputs}
            packed = is_folded(self.graph, node.input(1))
            draft.swap(node, in_runtime_order(self.graph, node, packed) if ordered else op, *node.inputs)
            self._follow(node)

    def _fuse(self, node: Node, fusion: Fusion) -> None:
        inputs = [self.coded[name].codes for name in node.inputs[: len(fusion.inputs)]]
        output = self._declare(node.output, fusion.output) if fusion.output else node.output
        if fusion.output:
            self.draft.append(node)
            self.coded[node.output] = Coded(output, fusion.output)
        if ONNXRUNTIME.kernels[node.op.name].weighted:
            add_layer(self.draft, node, fusion, inputs[0], inputs[1], output)
            return
        assert fusion.output is not None
        op, grids = node.op, [self._grid(each) for each in (*fusion.inputs, fusion.output)]
        if isinstance(op, ops.Add | ops.Mul):
            self._combine(node, inputs, grids, output)
        elif isinstance(op, ops.Concat):
            parts = [self._declare(name, fusion.output) for name in node.inputs]
            for name, part in zip(node.inputs, parts):
                self._look_up(self._table(name), grids[-1], part)
            self._write(node, op, output, *parts)
        elif isinstance(op, ops.Softmax):
            kernel = CodeSoftmax(op.axis, float(grids[0].scale), float(grids[1].scale))
            self._write(node, kernel, output, inputs[0], grids[1].zero_point)
        elif type(op) in _POOLS:
            self._write(node, recast(op, _POOLS[type(op)], type(op)), output, inputs[0], *grids[0], *grids[1])
        else:
            self._look_up(self._computed(node), grids[1], output)

    def _combine(self, node: Node, inputs: list[str], grids: list[Grid], output: str) -> None:
        kernel = tables.add if isinstance(node.op, ops.Add) else tables.multiply
        first, second = map(self._code_table, inputs)
        if first.root == second.root:
            self._write_table(Tabled(first.root, kernel(first.table, second.table, grids)), output)
            return
        a, b = all_codes(grids[0].zero_point.dtype)[:, None], all_codes(grids[1].zero_point.dtype)
        results = [kernel(a, b, grids)]
        if len({self.graph.descriptors[name].dims for name in node.inputs}) > 1:
            results.append(kernel(b, a, [grids[1], grids[0], grids[2]]))
        self._write(node, PairLookup(), output, *inputs, *(table.reshape(-1) for table in results))

    def _quantize(self, node: Node) -> None:
        coded = self.coded.get(node.inputs[0])
        if coded and same_parameters(self.graph, coded.affine, node):
            self.draft.swap(node, ops.Identity(), coded.codes)
            if coded.codes in self.tabled:
                self.tabled[node.output] = self.tabled[coded.codes]
        elif self._has_grid(node) and (tabled := self._table(node.inputs[0])):
            self._look_up(tabled, self._grid(node), node.output)
        else:
            self.draft.swap(node, ExactQuantize(**vars(node.op)), *node.inputs)

    def _follow(self, node: Node) -> None:
        """Does to the codes what a float node does to their values, where that is exact."""
        op, coded = node.op, self.coded.get(node.input(0))
        if coded and op.name in ONNXRUNTIME.movers and is_per_tensor(self.graph, coded.affine):
            if code_type(self.graph, coded.affine) in ONNXRUNTIME.code_types or not isinstance(op, ops.MaxPool):
                self._move(node, op, coded)
        elif coded and isinstance(coded.affine.op, ops.Quantize) and isinstance(op.ranges, Clamped):
            bounds = code_bounds(self.graph, node, coded.affine)
            self._move(node, ops.Clip(*bounds) if bounds else ops.Identity(), coded)
        elif tabled := self._computed(node):
            self.tabled[node.output] = tabled

    def _move(self, node: Node, op: Op, coded: Coded) -> None:
        moved = self.draft.write(self._declare(node.output, coded.affine), op, coded.codes, *node.inputs[1:])
        self.coded[node.output] = Coded(moved, coded.affine)

    def _computed(self, node: Node) -> Tabled | None:
        """An elementwise node's table, if its inputs are scalars and tables of one tensor."""
        descriptors, constants = self.graph.descriptors, self.graph.constants
        if not isinstance(node.op, Elementwise) or isinstance(node.op, ops.Print | ops.Cast):
            return None
        scalars = {name for name in node.inputs if name in constants and constants[name].size == 1}
        found = {name: tabled for name in node.inputs if name not in scalars and (tabled := self._table(name))}
        roots = {tabled.root for tabled in found.values()}
        if len(roots) != 1 or {*found, *scalars} != {*node.inputs}:
            return None
        root, result = roots.pop(), descriptors[node.output]
        if result.dtype != np.float32 or result.ndim != self.draft.descriptors[root].ndim:
            return None
        inputs = (found[name].table if name in found else constants[name].reshape(()) for name in node.inputs)
        return Tabled(root, tables.in_float(node.op, *inputs))

    def _table(self, tensor: str) -> Tabled | None:
        coded = self.coded.get(tensor)
        if coded is None or not self._has_grid(coded.affine):
            return self.tabled.get(tensor)
        root, table = self._code_table(coded.codes)
        return Tabled(root, self._grid(coded.affine).dequantize(table))

    def _code_table(self, codes: str) -> Tabled:
        return self.tabled.get(codes) or Tabled(codes, all_codes(self.draft.descriptors[codes].dtype))

    def _look_up(self, tabled: Tabled | None, grid: Grid, output: str) -> None:
        assert tabled is not None
        self._write_table(Tabled(tabled.root, grid.quantize(tabled.table)), output)

    def _write_table(self, tabled: Tabled, output: str) -> None:
        draft, (root, table) = self.draft, tabled
        self.tabled[output] = tabled
        if table.dtype == draft.descriptors[root].dtype and np.array_equal(table, all_codes(table.dtype)):
            draft.write(output, ops.Identity(), root)
        else:
            draft.write(output, Lookup(), root, draft.constant(table, draft.fresh(f"{output}/table")))

    def _write(self, node: Node, op: Op, output: str, *inputs: str | np.ndarray) -> None:
        self.draft.append(self.draft.wire(op, *inputs, name=node.name, outputs=[output]))

    def _declare(self, tensor: str, affine: Node) -> str:
        dtype = self.graph.descriptors[affine.inputs[2]].dtype
        return self.draft.describe(f"{tensor}/codes", replace(self.graph.descriptors[tensor], dtype=dtype))

    def _has_grid(self, affine: Node) -> bool:
        scale, zero_point = (self.graph.constants.get(name) for name in affine.inputs[1:])
        if scale is None or zero_point is None:
            return False
        return scale.size == 1 and scale.dtype == np.float32 and zero_point.dtype.name in ONNXRUNTIME.code_types

    def _grid(self, affine: Node) -> Grid:
        return Grid(*(self.graph.constants[name].reshape(()) for name in affine.inputs[1:]))
