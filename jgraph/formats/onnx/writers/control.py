"""Writers of the ops that run subgraphs."""

from jgraph import ops
from jgraph.formats.attributes import changed_attributes
from jgraph.formats.onnx.emitter import OnnxEmitter
from jgraph.formats.onnx.writers.table import with_all_outputs, writes
from jgraph.ir import Node

# Before this opset the branches of an If had to give equal shapes, and Scan took no negative axes.
_CONTROL_OPSET = 11


@writes(ops.If)
def _if(e: OnnxEmitter, node: Node, op: ops.If) -> None:
    e.require(_CONTROL_OPSET)
    branches = {name: e.subgraph(getattr(op, name), node.inputs[1:]) for name in ("then_branch", "else_branch")}
    e.finish(with_all_outputs(e, node, len(op.then_branch.outputs)), "If", node.inputs[0], **branches)


@writes(ops.Scan, ops.Loop)
def _repeat(e: OnnxEmitter, node: Node, op: ops.Scan | ops.Loop) -> None:
    e.require(_CONTROL_OPSET)
    attributes = changed_attributes(op)
    own = len(node.inputs) - attributes.pop("num_captured", 0)
    attributes["body"] = e.subgraph(op.body, node.inputs[own:])
    # The first output of a Loop's body is its condition.
    results = op.body.outputs[1:] if isinstance(op, ops.Loop) else op.body.outputs
    e.finish(with_all_outputs(e, node, len(results)), op.name, *node.inputs[:own], **attributes)
