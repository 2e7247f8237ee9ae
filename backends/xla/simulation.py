"""Turns Quantize and Dequantize into straight-through fake-quant, because a gradient through codes is silently zero."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import jax
import numpy as np

from jgraph import ops
from jgraph.ir import Graph, Node, Op
from jgraph.ir.range_rules import NotQuantized, SameAsInput
from jgraph.numerics import Format, fake_quant
from jgraph.numerics.affine import snap
from jgraph.numerics.arrays import Array
from jgraph.numerics.formats import INTEGER_TYPES
from jgraph.numerics.parameters import spread
from jgraph.ops.quantization import Affine, dynamic_parameters
from jgraph.passes.draft import Draft


@dataclass(frozen=True)
class Snap(Affine):
    """Fake-quant with its bounds as inputs, in steps from zero, so that one program serves every integer format."""

    float_type: str | None = None

    def __call__(self, x: Array, scale: Array, least: Array, greatest: Array) -> Array:
        scale, least, greatest = (spread(v, x.shape, self.axis, self.block_size) for v in (scale, least, greatest))
        return snap(x.astype(np.float32), scale, least, greatest, self.float_type).astype(x.dtype)

    def quantization(self, inputs: Array) -> None:
        return None


@dataclass(frozen=True)
class DynamicSnap(Op):
    """Fake-quant to uint8 over the range of the whole batch."""

    ranges = NotQuantized()

    def __call__(self, x: Array) -> Array:
        return fake_quant(x, *dynamic_parameters(jax.lax.stop_gradient(x)))


@dataclass(frozen=True)
class Grid:
    """The values that a scale and a zero point, given by name, can stand for."""

    scale: str
    zero_point: str
    axis: int = 1
    block_size: int = 0


def straight_through(graph: Graph, keep: Collection[str] = ()) -> Graph:
    """The graph with every Dequantize of computed codes reading real values. Tensors in `keep` are not bypassed."""
    return _Simulation(graph, keep).draft.build(graph.outputs)


class _Simulation:
    """Gives each tensor of codes a twin that holds the real values they stand for. Unused codes are then dropped."""

    def __init__(self, graph: Graph, keep: Collection[str]) -> None:
        self.graph, self.keep = graph, keep
        self.draft = Draft.of(graph)
        self.twins: dict[str, str] = {}
        self.grids: dict[str, Grid] = {}
        for node in graph.nodes:
            if isinstance(node.op, ops.Dequantize):
                self._dequantize(node)
            elif isinstance(node.op, ops.FakeQuant):
                self._snap(node.inputs[0], _grid(node), node.name, node.output)
            else:
                self.draft.append(node)
                self._follow(node)
            for name in node.outputs:
                if name in keep:
                    self.twins.pop(name, None)
                    self.grids.pop(name, None)

    def _follow(self, node: Node) -> None:
        op, draft = node.op, self.draft
        if isinstance(op, ops.Quantize) and not self._fixed(node.inputs):
            grid, twin = _grid(node), node.inputs[0]
            if not self._same(self.grids.get(twin), grid):
                twin = self._snap(twin, grid, draft.fresh(f"{node.name}/real"), self._declare_twin(node.output, twin))
            self.twins[node.output], self.grids[node.output] = twin, grid
        elif isinstance(op, ops.DynamicQuantize) and len(node.outputs) == 3:
            twin = self._declare_twin(node.output, node.inputs[0])
            self.twins[node.output] = draft.write(twin, DynamicSnap(), node.inputs[0])
            self.grids[node.output] = Grid(*node.outputs[1:])
        elif isinstance(op, ops.Clip | ops.Cast) and node.inputs[0] in self.twins:
            self._recode(node, op)
        elif isinstance(op, ops.Concat):
            self._move(node, node.inputs)
        elif isinstance(op.ranges, SameAsInput):
            self._move(node, node.inputs[:1])

    def _move(self, node: Node, moved: tuple[str, ...]) -> None:
        grid = self.grids.get(moved[0])
        if grid is None or not self._per_tensor(grid) or not all(self._same(self.grids.get(n), grid) for n in moved):
            return
        self.grids.update(dict.fromkeys(node.outputs, grid))
        if all(name in self.twins for name in moved):
            inputs = (*(self.twins[name] for name in moved), *node.inputs[len(moved) :])
            outputs = tuple(self._declare_twin(name, inputs[0]) for name in node.outputs)
            self.draft.append(Node(self.draft.fresh(f"{node.name}/real"), node.op, inputs, outputs))
            self.twins.update(zip(node.outputs, outputs))

    def _recode(self, node: Node, op: ops.Clip | ops.Cast) -> None:
        """Follows codes that are cut to fewer bits, or cast to a type that holds them all."""
        before, after = (self.graph.descriptors[name].dtype for name in (node.inputs[0], node.output))
        twin, grid = self.twins[node.inputs[0]], self.grids[node.inputs[0]]
        if before.name not in INTEGER_TYPES or after.name not in INTEGER_TYPES:
            return
        (least, greatest), (low, high) = Format.of(before).bounds, Format.of(after).bounds
        if isinstance(op, ops.Clip) and self._fixed((grid.zero_point,)):
            bounds = max(op.ranges.low, least), min(op.ranges.high, greatest)
            name, output = self.draft.fresh(f"{node.name}/real"), self._declare_twin(node.output, twin)
            self.twins[node.output], self.grids[node.output] = self._snap(twin, grid, name, output, bounds), grid
        elif isinstance(op, ops.Cast) and low <= least and greatest <= high:
            self.twins[node.output], self.grids[node.output] = twin, grid

    def _dequantize(self, node: Node) -> None:
        draft, codes, grid = self.draft, node.inputs[0], _grid(node)
        twin = self.twins.get(codes)
        if twin and self._same(self.grids[codes], grid):
            dtype = draft.descriptors[node.output].dtype
            draft.swap(node, ops.Identity() if draft.descriptors[twin].dtype == dtype else ops.Cast(dtype.name), twin)
        elif twin:
            written = self.grids[codes]
            op = Reinterpret(grid.axis, grid.block_size, (written.axis, written.block_size))
            draft.swap(node, op, twin, written.scale, written.zero_point, grid.scale, grid.zero_point)
        else:
            draft.append(node)
        self.grids[node.output] = grid

    def _snap(self, x: str, grid: Grid, name: str, output: str, bounds: tuple[float, float] | None = None) -> str:
        draft, scale = self.draft, grid.scale
        if not self._fixed((grid.zero_point,)):
            plain = ops.FakeQuant(grid.axis, grid.block_size)
            return draft.append(Node(name, plain, (x, scale, grid.zero_point), (output,))).output
        zero_point = self.graph.constants[grid.zero_point]
        format = Format.of(zero_point.dtype)
        # Every site has parameters of its own, so that the program does not depend on which are shared.
        if self._fixed((scale,)):
            scale = draft.constant(self.graph.constants[scale], draft.fresh(f"{output}/scale"))
        least, greatest = (
            draft.constant(np.float32(bound) - zero_point.astype(np.float32), draft.fresh(f"{output}/{role}"))
            for role, bound in zip(("least", "greatest"), bounds or format.bounds)
        )
        op = Snap(grid.axis, grid.block_size, format.dtype if format.is_float else None)
        return draft.append(Node(name, op, (x, scale, least, greatest), (output,))).output

    def _declare_twin(self, codes: str, like: str) -> str:
        dtype = self.draft.descriptors[like].dtype
        return self.draft.describe(
            f"{codes}/real", replace(self.draft.descriptors[codes], dtype=dtype, quantization=None)
        )

    def _fixed(self, names: tuple[str, ...]) -> bool:
        return all(name in self.graph.constants and name not in self.keep for name in names)

    def _per_tensor(self, grid: Grid) -> bool:
        return self.graph.descriptors[grid.scale].size == 1

    def _same(self, first: Grid | None, second: Grid) -> bool:
        if first is None:
            return False
        if not self._per_tensor(second) and (first.axis, first.block_size) != (second.axis, second.block_size):
            return False
        return self._equal(first.scale, second.scale) and self._equal(first.zero_point, second.zero_point)

    def _equal(self, first: str, second: str) -> bool:
        a, b = (None if name in self.keep else self.graph.constants.get(name) for name in (first, second))
        if a is None or b is None:
            return first == second
        return a.dtype == b.dtype and a.tobytes() == b.tobytes()


@dataclass(frozen=True)
class Reinterpret(Op):
    """Real values whose codes were written with one scale and zero point, read back with another."""

    axis: int
    block_size: int
    written: tuple[int, int]
    ranges = NotQuantized()

    def __call__(self, x: Array, old_scale: Array, old_zero_point: Array, scale: Array, zero_point: Array) -> Array:
        old = [spread(value.astype(np.float32), x.shape, *self.written) for value in (old_scale, old_zero_point)]
        new = [spread(value.astype(np.float32), x.shape, self.axis, self.block_size) for value in (scale, zero_point)]
        return ((x / old[0] + old[1] - new[1]) * new[0]).astype(scale.dtype)


def _grid(node: Node) -> Grid:
    assert isinstance(node.op, Affine)
    return Grid(node.inputs[1], node.inputs[2], node.op.axis, node.op.block_size)
