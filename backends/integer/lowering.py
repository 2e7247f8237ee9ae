"""Turns a graph of Dequantize, op and Quantize into one that computes on codes, as a runtime does.

The lowering keeps every float node, and computes codes beside it wherever it can. Whichever of the two nothing reads
is dropped in the end. So codes pass through reshapes and pools, and a float reader still gets its values.

A chain of elementwise ops from one tensor of 8-bit codes to another, such as a SiLU, has only 256 possible results.
It becomes one table, computed on the host.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jgraph import ops
from jgraph.backends.integer.layers import add_layer
from jgraph.backends.integer.rounding import ExactDequantize, ExactDynamicQuantize, ExactQuantize, Rescale
from jgraph.backends.integer.tables import Grid, Lookup, PairLookup, all_codes, correctly_rounded
from jgraph.errors import UnsupportedError
from jgraph.ir import Graph, Node, Op
from jgraph.ir.range_rules import Clamped
from jgraph.ops.base import Elementwise
from jgraph.passes.draft import Draft
from jgraph.targets import Target
from jgraph.targets.fusion import Fusion, code_bounds, code_type, is_per_tensor, keeps_order, same_parameters
from jgraph.targets.fusion import fusions as find_fusions

# Computes a result's codes on the host, from two inputs' codes and the grids of all three.
PairKernel = Callable[[np.ndarray, np.ndarray, Sequence[Grid]], np.ndarray]

_BYTE_TYPES = ("uint8", "int8")


class Coded(NamedTuple):
    """A float tensor's codes, with the Dequantize that they came through or the Quantize that they are bound for."""

    codes: str
    affine: Node


class Tabled(NamedTuple):
    """A tensor whose every value is the table's entry for the code at the same place in `root`."""

    root: str
    table: np.ndarray


class Lowering:
    """One graph's lowering. A backend overrides the first methods to put in its runtime's arithmetic.

    The spatial kernels of the result run only once their channels are last, which `backends.lower` sees to.

    Attributes:
        rescale: The op that turns a layer's integer sums into codes or floats. It takes the inputs of `Rescale`.
        fusions: The nodes that get integer kernels, by name. By default, all that the target fuses.
        draft: The graph that is being built.
    """

    rescale: Op = Rescale()

    def __init__(self, graph: Graph, target: Target, fusions: Mapping[str, Fusion] | None = None) -> None:
        self.graph = graph
        self.target = target
        self.fusions = find_fusions(graph, target) if fusions is None else fusions
        self.draft = Draft.of(graph)
        self.coded: dict[str, Coded] = {}
        self.tabled: dict[str, Tabled] = {}

    def add_kernel(self, node: Node, fusion: Fusion, inputs: Sequence[str], output: str) -> None:
        """Adds the nodes that write `output` from the codes `inputs`. It holds codes if the fusion has an output."""
        if self.target.kernels[node.op.name].weighted:
            add_layer(self.draft, node, fusion, inputs[0], inputs[1], output, self.rescale)
            return
        assert fusion.output is not None
        grid = self.grid(fusion.output)
        if isinstance(node.op, ops.Concat):
            parts = [self.declare_codes(name, fusion.output) for name in node.inputs]
            for name, part in zip(node.inputs, parts):
                self._look_up(self._table(name), grid, part)
            self.write(node, node.op, output, *parts)
        elif tabled := self._computed(node):
            self._look_up(tabled, grid, output)
        else:
            raise UnsupportedError(f"the arithmetic of {self.target.name} has no kernel for {node}.")

    def quantize_op(self, op: ops.Quantize) -> Op:
        """The op that quantizes floats. By default it divides by the scale and rounds ties to even, as ONNX says."""
        return ExactQuantize(op.axis, op.block_size)

    def float_op(self, node: Node) -> Op:
        """The op that computes a node which stays in float."""
        return node.op

    def tabulate(self, op: Op, *inputs: np.ndarray) -> np.ndarray:
        """An elementwise float op's results on the host, for a table."""
        return correctly_rounded(op, *inputs)

    def quantize_table(self, values: np.ndarray, grid: Grid) -> np.ndarray:
        """The codes of a table's values, rounded as `quantize_op` rounds."""
        return grid.quantize(values)

    def run(self) -> Graph:
        """The lowered graph."""
        for node in self.graph.nodes:
            self.add(node)
        return self.draft.build(self.graph.outputs)

    def add(self, node: Node) -> None:
        """Lowers the next node."""
        op, draft, fusion = node.op, self.draft, self.fusions.get(node.name)
        if node.output not in self.graph.descriptors:
            draft.append(node)  # It lies in a branch that does not fit the example shapes.
        elif fusion and not all(source.inputs[0] in self.graph.constants for source in fusion.inputs):
            self._fuse(node, fusion)
        elif isinstance(op, ops.Quantize):
            self._quantize(node, op)
        elif isinstance(op, ops.Dequantize):
            is_constant = node.inputs[0] in self.graph.constants
            draft.swap(node, op if is_constant else ExactDequantize(op.axis, op.block_size), *node.inputs)
            self.coded[node.output] = Coded(node.inputs[0], node)
        elif isinstance(op, ops.DynamicQuantize):
            draft.swap(node, ExactDynamicQuantize(), *node.inputs)
        elif not op.reads_values and node.input(0) in self.coded:
            draft.swap(node, op, self.coded[node.inputs[0]].codes, *node.inputs[1:])
        else:
            draft.swap(node, self.float_op(node), *node.inputs)
            self._follow(node)

    def add_pair_table(
        self, node: Node, kernel: PairKernel, inputs: Sequence[str], grids: Sequence[Grid], output: str
    ) -> None:
        """Adds a kernel of two tensors of 8-bit codes as a table of all its results."""
        first, second = map(self._code_table, inputs)
        if first.root == second.root:
            self.write_table(Tabled(first.root, kernel(first.table, second.table, grids)), output)
            return
        a = all_codes(grids[0].zero_point.dtype)[:, None]
        b = all_codes(grids[1].zero_point.dtype)
        tables = [kernel(a, b, grids)]
        if len({self.graph.descriptors[name].dims for name in node.inputs}) > 1:
            tables.append(kernel(b, a, [grids[1], grids[0], grids[2]]))
        self.write(node, PairLookup(), output, *inputs, *(table.reshape(-1) for table in tables))

    def write_table(self, tabled: Tabled, output: str) -> None:
        """Adds the look-up that writes the codes `output`."""
        draft, (root, table) = self.draft, tabled
        self.tabled[output] = tabled
        if table.dtype == draft.descriptors[root].dtype and np.array_equal(table, all_codes(table.dtype)):
            draft.write(output, ops.Identity(), root)
        else:
            draft.write(output, Lookup(), root, draft.constant(table, draft.fresh(f"{output}/table")))

    def write(self, node: Node, op: Op, output: str, *inputs: str | np.ndarray) -> None:
        """Adds an op under a node's name. Arrays among its inputs become constants."""
        self.draft.append(self.draft.wire(op, *inputs, name=node.name, outputs=[output]))

    def declare_codes(self, tensor: str, affine: Node) -> str:
        """A new name for a float tensor's codes, in the type of this Quantize or Dequantize."""
        dtype = self.graph.descriptors[affine.inputs[2]].dtype
        return self.draft.describe(f"{tensor}/codes", replace(self.graph.descriptors[tensor], dtype=dtype))

    def grid(self, affine: Node) -> Grid:
        """The single scale and zero point of a Quantize or Dequantize."""
        return Grid(*(self.graph.constants[name].reshape(()) for name in affine.inputs[1:]))

    def _fuse(self, node: Node, fusion: Fusion) -> None:
        inputs = [self.coded[name].codes for name in node.inputs[: len(fusion.inputs)]]
        output = node.output
        if fusion.output:
            output = self.declare_codes(node.output, fusion.output)
            self.draft.append(node)
            self.coded[node.output] = Coded(output, fusion.output)
        self.add_kernel(node, fusion, inputs, output)

    def _quantize(self, node: Node, op: ops.Quantize) -> None:
        coded = self.coded.get(node.inputs[0])
        if coded and same_parameters(self.graph, coded.affine, node):
            self.draft.swap(node, ops.Identity(), coded.codes)
            if coded.codes in self.tabled:
                self.tabled[node.output] = self.tabled[coded.codes]
        elif self._has_byte_grid(node) and (tabled := self._table(node.inputs[0])):
            self._look_up(tabled, self.grid(node), node.output)
        else:
            self.draft.swap(node, self.quantize_op(op), *node.inputs)

    def _follow(self, node: Node) -> None:
        """Does to the codes what a float node does to their values, where that is exact."""
        op, coded = node.op, self.coded.get(node.input(0))
        if coded and op.name in self.target.movers and is_per_tensor(self.graph, coded.affine):
            is_integer = code_type(self.graph, coded.affine) in self.target.code_types
            if not isinstance(op, ops.MaxPool) or (is_integer and keeps_order(self.graph, coded.affine)):
                self._move(node, op, coded)
        elif coded and isinstance(coded.affine.op, ops.Quantize) and isinstance(op.ranges, Clamped):
            bounds = code_bounds(self.graph, node, coded.affine)
            self._move(node, ops.Clip(*bounds) if bounds else ops.Identity(), coded)
        elif tabled := self._computed(node):
            self.tabled[node.output] = tabled

    def _move(self, node: Node, op: Op, coded: Coded) -> None:
        outputs = tuple(self.declare_codes(name, coded.affine) for name in node.outputs)
        self.draft.append(Node(self.draft.fresh(f"{node.name}/codes"), op, (coded.codes, *node.inputs[1:]), outputs))
        self.coded.update({name: Coded(codes, coded.affine) for name, codes in zip(node.outputs, outputs)})

    def _computed(self, node: Node) -> Tabled | None:
        """An elementwise node's table, if its inputs are scalars and tables of one tensor."""
        constants = self.graph.constants
        if not isinstance(node.op, Elementwise) or isinstance(node.op, ops.Print | ops.Cast):
            return None
        scalars = {name for name in node.inputs if name in constants and constants[name].size == 1}
        found = {name: tabled for name in node.inputs if name not in scalars and (tabled := self._table(name))}
        roots = {tabled.root for tabled in found.values()}
        if len(roots) != 1 or {*found, *scalars} != {*node.inputs}:
            return None
        root, result = roots.pop(), self.graph.descriptors[node.output]
        if result.dtype != np.float32 or result.ndim != self.draft.descriptors[root].ndim:
            return None
        inputs = (found[name].table if name in found else constants[name].reshape(()) for name in node.inputs)
        return Tabled(root, self.tabulate(node.op, *inputs))

    def _table(self, tensor: str) -> Tabled | None:
        """A float tensor's values as a table, if they follow from one tensor of codes."""
        coded = self.coded.get(tensor)
        if coded is None or not self._has_byte_grid(coded.affine):
            return self.tabled.get(tensor)
        root, table = self._code_table(coded.codes)
        return Tabled(root, self.grid(coded.affine).dequantize(table))

    def _code_table(self, codes: str) -> Tabled:
        return self.tabled.get(codes) or Tabled(codes, all_codes(self.draft.descriptors[codes].dtype))

    def _look_up(self, tabled: Tabled | None, grid: Grid, output: str) -> None:
        assert tabled is not None
        self.write_table(Tabled(tabled.root, self.quantize_table(tabled.table, grid)), output)

    def _has_byte_grid(self, affine: Node) -> bool:
        scale, zero_point = (self.graph.constants.get(name) for name in affine.inputs[1:])
        if scale is None or zero_point is None:
            return False
        return scale.size == 1 and scale.dtype == np.float32 and zero_point.dtype.name in _BYTE_TYPES
