"""Replaces what ONNX Runtime fuses with kernels on codes, and its float ops with ones that round as its own do."""

from collections.abc import Sequence

import numpy as np

from jgraph import ops
from jgraph.backends.integer import Lowering
from jgraph.backends.integer.rounding import fused
from jgraph.backends.integer.tables import Grid, correctly_rounded
from jgraph.backends.onnxruntime.arithmetic.float_ops import Stepwise, in_runtime_order, is_stepwise
from jgraph.backends.onnxruntime.arithmetic.optimizer import as_optimized, is_folded
from jgraph.backends.onnxruntime.arithmetic.reductions import CodeAveragePool, CodeGlobalAveragePool, CodeSoftmax
from jgraph.backends.onnxruntime.legalize.layers import to_kernel_layers
from jgraph.backends.onnxruntime.weight_only import rounding_layers
from jgraph.backends.xla.kernels import recast
from jgraph.errors import UnsupportedError
from jgraph.ir import Graph, Node, Op
from jgraph.passes.nested import all_graphs, fits_examples, map_graphs
from jgraph.passes.standard_formats import refuse_dynamic_formats, to_standard_formats
from jgraph.targets import Target
from jgraph.targets.fusion import Fusion

_POOLS: dict[type[Op], type[Op]] = {ops.AveragePool: CodeAveragePool, ops.GlobalAveragePool: CodeGlobalAveragePool}


def has_integer_kernels(graph: Graph, target: Target) -> bool:
    """Whether the runtime runs any of a graph in integer arithmetic."""
    try:
        parts = [refuse_dynamic_formats(part) for part in all_graphs(to_standard_formats(graph))]
    except UnsupportedError:
        return False
    return any(
        as_optimized(part)[1] or rounding_layers(to_kernel_layers(part)) for part in parts if fits_examples(part)
    )


def lower(graph: Graph, target: Target) -> Graph:
    """A graph that computes what the runtime does from this graph's file."""

    def lower_part(part: Graph) -> Graph:
        optimized, fusions = as_optimized(part)
        return _OnnxRuntimeLowering(optimized, target, fusions).run()

    return map_graphs(to_standard_formats(graph), lower_part)


class _OnnxRuntimeLowering(Lowering):
    def add_kernel(self, node: Node, fusion: Fusion, inputs: Sequence[str], output: str) -> None:
        op = node.op
        if not isinstance(op, ops.Add | ops.Mul | ops.Softmax | ops.AveragePool | ops.GlobalAveragePool):
            super().add_kernel(node, fusion, inputs, output)
            return
        assert fusion.output is not None
        grids = [self.grid(each) for each in (*fusion.inputs, fusion.output)]
        if isinstance(op, ops.Add | ops.Mul):
            self.add_pair_table(node, _add if isinstance(op, ops.Add) else _multiply, inputs, grids, output)
        elif isinstance(op, ops.Softmax):
            kernel = CodeSoftmax(op.axis, float(grids[0].scale), float(grids[1].scale))
            self.write(node, kernel, output, inputs[0], grids[1].zero_point)
        else:
            self.write(node, recast(op, _POOLS[type(op)], type(op)), output, inputs[0], *grids[0], *grids[1])

    def float_op(self, node: Node) -> Op:
        # Without integer kernels no code can flip, so float rounding does not matter and XLA's fast ops stay.
        if not self.fusions or self.graph.constants.keys() >= {*node.inputs}:
            return node.op
        return in_runtime_order(self.graph, node, is_folded(self.graph, node.input(1)))

    def tabulate(self, op: Op, *inputs: np.ndarray) -> np.ndarray:
        if not is_stepwise(op):
            return correctly_rounded(op, *inputs)
        with np.errstate(all="ignore"):
            return np.asarray(Stepwise(op)(*inputs))


def _add(a: np.ndarray, b: np.ndarray, grids: Sequence[Grid]) -> np.ndarray:
    """QLinearAdd."""
    (a_scale, a_zero), (b_scale, b_zero), (scale, zero) = _as_floats(grids)
    a_ratio, b_ratio = a_scale / scale, b_scale / scale
    fixed = zero - fused(a_zero, a_ratio, b_ratio * b_zero)
    return grids[2].saturate(fused(a, a_ratio, fused(b, b_ratio, fixed)))


def _multiply(a: np.ndarray, b: np.ndarray, grids: Sequence[Grid]) -> np.ndarray:
    """QLinearMul."""
    (a_scale, a_zero), (b_scale, b_zero), (scale, zero) = _as_floats(grids)
    return grids[2].saturate((a - a_zero) * (b - b_zero) * (a_scale * b_scale / scale) + zero)


def _as_floats(grids: Sequence[Grid]) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(scale, zero_point.astype(np.float32)) for scale, zero_point in grids]
