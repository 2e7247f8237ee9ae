"""Readers of the ops that run subgraphs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import GraphProto

from jgraph import ops
from jgraph.formats.onnx.readers.table import reads
from jgraph.formats.onnx.scope import OnnxNode, OnnxScope
from jgraph.ir import Descriptor, GraphBuilder, Op
from jgraph.ir.subgraphs import SubgraphBuilder, close


@reads("If")
def _if(n: OnnxNode) -> None:
    branches = [n.take("then_branch"), n.take("else_branch")]
    if (condition := n.constant(0)) is not None:
        _inline(n, branches[0] if condition.item() else branches[1])
        return
    graphs, captured = close([_read_body(n, branch, []) for branch in branches])
    n.finish(ops.If(*graphs), n.inputs[0], *captured)


@reads("Scan")
def _scan(n: OnnxNode) -> None:
    if n.opset < 9:
        raise n.unsupported("has the batch axis of opset 8")
    count = n.take("num_scan_inputs")
    axes = n.take("scan_input_axes", ())
    given = [n.builder.descriptors.get(name) for name in n.inputs]
    slices = [whole and _without_axis(whole, axis) for whole, axis in zip(given[-count:], axes or [0] * count)]
    (body,), captured = close([_read_body(n, n.take("body"), given[:-count] + slices)])
    op = n.op(ops.Scan, body=body, num_scan_inputs=count, num_captured=len(captured), scan_input_axes=axes)
    n.finish(op, *n.inputs, *captured)


@reads("Loop")
def _loop(n: OnnxNode) -> None:
    if not all(isinstance(tensor, str) for tensor in n.inputs):
        raise n.untraceable("has a sequence as its state")
    states = [n.builder.descriptors.get(name) for name in n.inputs[2:]]
    counter = Descriptor((), np.dtype(np.int64))
    condition = Descriptor((), np.dtype(bool))
    (body,), captured = close([_read_body(n, n.take("body"), [counter, condition, *states])])
    n.finish(ops.Loop(body, len(captured)), n.input(0), n.input(1), *n.inputs[2:], *captured)


@reads("Shape", "Size")
def _shape(n: OnnxNode) -> None:
    """The shape of a captured tensor is taken outside, so that a subgraph that computes sizes needs no data."""
    op = n.op(getattr(ops, n.node.op_type))
    x = n.inputs[0]
    if isinstance(n.builder, SubgraphBuilder) and n.builder.origin(x) and not n.builder.is_fixed(x):
        n.give(_add_outermost(n.builder, op, x, n.name))
    else:
        n.finish(op, x)


def _add_outermost(builder: GraphBuilder, op: Op, tensor: str, name: str) -> str:
    if isinstance(builder, SubgraphBuilder) and (origin := builder.origin(tensor)):
        return builder.capture(_add_outermost(builder.outer, op, origin, name))
    name = builder.fresh(name)
    return builder.add(op, tensor, name=name, output=name)


def _read_body(
    n: OnnxNode, graph: GraphProto, inputs: Sequence[Descriptor | None]
) -> tuple[SubgraphBuilder, list[str]]:
    builder = SubgraphBuilder(n.builder, graph.name or "body")
    scope = _inner_scope(n, graph, builder=builder)
    scope.tensors = {v.name: builder.parameter(v.name, kind) for v, kind in zip(graph.input, inputs, strict=True)}
    outputs = scope.read(graph.node, [value.name for value in graph.output])
    if not all(isinstance(tensor, str) for tensor in (*n.inputs, *outputs)):
        raise n.untraceable("passes a sequence to or from its subgraph")
    return builder, outputs


def _inline(n: OnnxNode, branch: GraphProto) -> None:
    scope = _inner_scope(n, branch, builder=n.builder, prefix=f"{n.name}/")
    outputs = [value.name for value in branch.output]
    scope.renamed = {inner: n.scope.new_name(outer) for inner, outer in zip(outputs, n.outputs, strict=True)}
    for index, tensor in enumerate(scope.read(branch.node, outputs)):
        n.give(tensor, index)


def _inner_scope(n: OnnxNode, graph: GraphProto, builder: GraphBuilder, prefix: str = "") -> OnnxScope:
    outer = n.scope
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    return OnnxScope(
        outer.loading, builder, outer.opsets, outer, outer.attributes, prefix, outer.depth + 1, initializers
    )


def _without_axis(whole: Descriptor, axis: int) -> Descriptor:
    kept = [index for index in range(whole.ndim) if index != axis % whole.ndim]
    return replace(whole, shape=tuple(whole.shape[i] for i in kept), dynamic=tuple(whole.dynamic[i] for i in kept))
