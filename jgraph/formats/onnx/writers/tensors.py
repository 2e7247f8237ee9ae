"""Writers of the ops that move, convert and reduce tensors."""

import numpy as np
from onnx import TensorProto, helper

from jgraph import ops
from jgraph.formats.onnx.emitter import OnnxEmitter
from jgraph.formats.onnx.opsets import DTYPE_OPSETS
from jgraph.formats.onnx.tensors import integers
from jgraph.formats.onnx.writers.table import with_all_outputs, write_regular, writes
from jgraph.ir import Node
from jgraph.ir.builder import Operand
from jgraph.numerics.arrays import is_float


@writes(ops.Squeeze, ops.Unsqueeze)
def _squeeze(e: OnnxEmitter, node: Node, op: ops.Squeeze | ops.Unsqueeze) -> None:
    e.finish(node, "Identity" if op.axes == () else op.name, node.inputs[0], integers(op.axes) if op.axes else None)


@writes(*(getattr(ops, name) for name in ops.__all__ if name.startswith("Reduce")))
def _reduce(e: OnnxEmitter, node: Node, op: ops.ReduceSum) -> None:
    axes = integers(op.axes) if op.axes else None
    e.finish(node, op.name, node.inputs[0], axes, keepdims=op.keepdims, noop_with_empty_axes=op.axes == () or None)


@writes(ops.CumSum, ops.CumProd)
def _cumulative(e: OnnxEmitter, node: Node, op: ops.CumSum) -> None:
    e.finish(node, op.name, node.inputs[0], integers(op.axis), exclusive=op.exclusive, reverse=op.reverse)


@writes(ops.DFT)
def _dft(e: OnnxEmitter, node: Node, op: ops.DFT) -> None:
    e.finish(node, "DFT", node.inputs[0], node.input(1), integers(op.axis), inverse=op.inverse, onesided=op.onesided)


@writes(ops.Cast)
def _cast(e: OnnxEmitter, node: Node, op: ops.Cast) -> None:
    e.require(DTYPE_OPSETS.get(op.to, 0))
    saturate = 0 if op.to.startswith("float8") else None
    e.finish(node, "Cast", *node.inputs, to=helper.np_dtype_to_tensor_dtype(np.dtype(op.to)), saturate=saturate)


@writes(ops.Split)
def _split(e: OnnxEmitter, node: Node, op: ops.Split) -> None:
    x, given = node.inputs[0], node.input(1)
    sizes = e.constant(given)
    node = with_all_outputs(e, node, op.num_outputs if sizes is None else len(sizes))
    if not given and e.opset >= 18:
        e.finish(node, "Split", x, axis=op.axis, num_outputs=op.num_outputs)
        return
    if given and (sizes is None or -1 not in sizes):
        e.finish(node, "Split", x, given, axis=op.axis)
        return
    descriptor = e.descriptor(x)
    if descriptor and not descriptor.dynamic[op.axis]:
        parts = op(np.broadcast_to(0, descriptor.shape), sizes)
        e.finish(node, "Split", x, integers([part.shape[op.axis] for part in parts]), axis=op.axis)
        return
    # One part takes what the others leave of a length that varies.
    length = e.add(node, "Gather", e.add(node, "Shape", x), integers(op.axis))
    if sizes is None:
        others = op.num_outputs - 1
        takes_rest = integers([0] * others + [1])
        chunk = e.add(node, "Div", e.add(node, "Add", length, integers(others)), integers(op.num_outputs))
        offsets: Operand = e.add(node, "Mul", chunk, integers([1] * others + [-others]))
    else:
        takes_rest = integers(sizes == -1)
        offsets = sizes - takes_rest * sizes.sum()
    e.finish(node, "Split", x, e.add(node, "Add", e.add(node, "Mul", length, takes_rest), offsets), axis=op.axis)


@writes(ops.Slice)
def _slice(e: OnnxEmitter, node: Node, op: ops.Slice) -> None:
    # Steps exist from opset 10 on.
    steps = e.constant(node.input(4))
    needs_no_steps = e.opset < 10 and steps is not None and (steps == 1).all()
    e.finish(node, "Slice", *(node.inputs[:4] if needs_no_steps else node.inputs))


@writes(ops.SpaceToDepth)
def _space_to_depth(e: OnnxEmitter, node: Node, op: ops.SpaceToDepth) -> None:
    if op.mode == "DCR":
        write_regular(e, node, op)
        return
    order = np.arange(e.graph.descriptor(node.output).shape[1]).reshape(op.blocksize**2, -1).T.reshape(-1)
    e.finish(node, "Gather", e.add(node, "SpaceToDepth", *node.inputs, blocksize=op.blocksize), order, axis=1)


@writes(ops.Mod)
def _mod(e: OnnxEmitter, node: Node, op: ops.Mod) -> None:
    descriptor, (a, b) = e.graph.descriptors.get(node.output), node.inputs
    if op.fmod or descriptor is None or not is_float(descriptor.dtype):
        write_regular(e, node, op)
        return
    # For floats there is only the remainder with the dividend's sign. Where that is the wrong one, add the divisor.
    e.require(13)
    remainder = e.add(node, "Mod", a, b, fmod=1)
    signs = e.add(node, "Mul", e.add(node, "Sign", remainder), e.add(node, "Sign", b))
    e.finish(node, "Where", e.add(node, "Less", signs, e.like(node, 0, a)), e.add(node, "Add", remainder, b), remainder)


@writes(ops.Pad)
def _pad(e: OnnxEmitter, node: Node, op: ops.Pad) -> None:
    # ONNX allows axes of int32, but its own shape inference does not.
    axes = e.graph.constants.get(node.input(3))
    e.finish(node, "Pad", *map(node.input, range(3)), node.input(3) if axes is None else integers(axes), mode=op.mode)


@writes(ops.Print)
def _print(e: OnnxEmitter, node: Node, op: ops.Print) -> None:
    e.finish(node, "Identity", *node.inputs)


@writes(ops.MinMax)
def _min_max(e: OnnxEmitter, node: Node, op: ops.MinMax) -> None:
    e.require(13)
    # A new last axis, which the pair then lies along.
    x = e.add(node, "Unsqueeze", node.inputs[0], integers([-1]))

    def reduced(op_type: str, tensor: str) -> str:
        if not op.axes:
            return tensor
        return e.add(node, op_type, tensor, integers(range(-1 - op.axes, -1)), keepdims=0)

    extremes = reduced("ReduceMin", x), reduced("ReduceMax", x)
    if not is_float(e.graph.descriptor(node.output).dtype):
        e.finish(node, "Concat", *extremes, axis=-1)
        return
    flags = reduced("ReduceMax", e.add(node, "Cast", e.add(node, "IsNaN", x), to=TensorProto.UINT8))
    has_nan = e.add(node, "Cast", flags, to=TensorProto.BOOL)
    e.finish(node, "Where", has_nan, e.like(node, np.nan, node.output), e.add(node, "Concat", *extremes, axis=-1))
