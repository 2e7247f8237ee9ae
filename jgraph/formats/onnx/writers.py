"""How each op is spelled in ONNX. Most need no writer of their own: see `_write_regular`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from jgraph import ops
from jgraph.errors import UnsupportedError
from jgraph.formats.attributes import changed_attributes
from jgraph.formats.onnx.emitter import Emitter
from jgraph.ir import Node, Op
from jgraph.numerics.arrays import is_float

# Takes the emitter, the node and the node's op.
Writer = Callable[[Emitter, Node, Any], None]

_WRITERS: dict[type[Op], Writer] = {}
ONNX_NAMES = {
    "ArgMaxPool": "MaxPool",
    "Quantize": "QuantizeLinear",
    "Dequantize": "DequantizeLinear",
    "DynamicQuantize": "DynamicQuantizeLinear",
}


def can_write(op: Op) -> bool:
    return getattr(ops, type(op).__name__, None) is type(op)


def write_node(e: Emitter, node: Node) -> None:
    if getattr(node.op, "layout", None) == "channels_last":
        raise UnsupportedError(f"ONNX has no form for {node} with channels last.")
    _WRITERS.get(type(node.op), _write_regular)(e, node, node.op)


def _write_regular(e: Emitter, node: Node, op: Op, **attributes: Any) -> None:
    """Writes an op with ONNX's inputs, and with ONNX's attributes and their defaults."""
    e.finish(node, ONNX_NAMES.get(op.name, op.name), *node.inputs, **changed_attributes(op) | attributes)


def _writes(*op_types: type[Op]) -> Callable[[Writer], Writer]:
    def register(writer: Writer) -> Writer:
        _WRITERS.update(dict.fromkeys(op_types, writer))
        return writer

    return register


def _integers(values: object) -> np.ndarray:
    return np.array(values, np.int64)


@_writes(ops.Conv, ops.ConvInteger, ops.ConvTranspose, ops.MaxPool, ops.ArgMaxPool, ops.AveragePool, ops.LpPool)
def _windowed(e: Emitter, node: Node, op: Any) -> None:
    x, weight = (e.graph.descriptors.get(node.input(index)) for index in (0, 1))
    kernel = getattr(op, "kernel_shape", None) or (weight and weight.shape[2:])
    if op.auto_pad != "NOTSET":
        op = replace(op, pads=())
    # ONNX Runtime cannot work out the padding of a dilated window.
    if op.auto_pad.startswith("SAME") and max(op.dilations, default=1) > 1 and not isinstance(op, ops.ConvTranspose):
        if x is None or any(dim and stride > 1 for dim, stride in zip(x.dynamic[2:], op.strides)):
            raise UnsupportedError(f"ONNX Runtime cannot pad {node}, which is strided and dilated, at varying sizes.")
        before, after = zip(*op.window(x.shape, kernel).padding)
        op = replace(op, auto_pad="NOTSET", pads=before + after)
    if isinstance(op, ops.ArgMaxPool):
        node = replace(node, outputs=(e.namer.fresh(f"{node.name}/unused"), node.output))
    _write_regular(e, node, op, kernel_shape=kernel)


@_writes(ops.Squeeze, ops.Unsqueeze)
def _squeeze(e: Emitter, node: Node, op: ops.Squeeze | ops.Unsqueeze) -> None:
    e.finish(node, "Identity" if op.axes == () else op.name, node.inputs[0], _integers(op.axes) if op.axes else None)


@_writes(*(getattr(ops, name) for name in ops.__all__ if name.startswith("Reduce")))
def _reduce(e: Emitter, node: Node, op: ops.ReduceSum) -> None:
    axes = _integers(op.axes) if op.axes else None
    e.finish(node, op.name, node.inputs[0], axes, keepdims=op.keepdims, noop_with_empty_axes=op.axes == () or None)


@_writes(ops.CumSum, ops.CumProd)
def _cumulative(e: Emitter, node: Node, op: ops.CumSum) -> None:
    e.finish(node, op.name, node.inputs[0], _integers(op.axis), exclusive=op.exclusive, reverse=op.reverse)


@_writes(ops.DFT)
def _dft(e: Emitter, node: Node, op: ops.DFT) -> None:
    e.finish(node, "DFT", node.inputs[0], node.input(1), _integers(op.axis), inverse=op.inverse, onesided=op.onesided)


@_writes(ops.Clip)
def _clip(e: Emitter, node: Node, op: ops.Clip) -> None:
    x = node.inputs[0]
    e.finish(node, "Clip", x, *(None if bound is None else e.like(node, bound, x) for bound in (op.min, op.max)))


@_writes(ops.Cast)
def _cast(e: Emitter, node: Node, op: ops.Cast) -> None:
    saturate = 0 if op.to.startswith("float8") else None
    e.finish(node, "Cast", *node.inputs, to=helper.np_dtype_to_tensor_dtype(np.dtype(op.to)), saturate=saturate)


@_writes(ops.Split)
def _split(e: Emitter, node: Node, op: ops.Split) -> None:
    x, sizes = node.inputs[0], e.graph.constants.get(node.input(1))
    node = _with_all_outputs(e, node, op.num_outputs if sizes is None else len(sizes))
    if sizes is None or -1 not in sizes:
        e.finish(node, "Split", *node.inputs, axis=op.axis, num_outputs=None if node.input(1) else op.num_outputs)
        return
    rest, descriptor = (sizes == -1).astype(np.int64), e.graph.descriptors.get(x)
    offsets = sizes - rest * sizes.sum()
    if descriptor and not descriptor.dynamic[op.axis]:
        e.finish(node, "Split", x, offsets + rest * descriptor.shape[op.axis], axis=op.axis)
    else:
        length = e.add(node, "Gather", e.add(node, "Shape", x), _integers(op.axis))
        e.finish(node, "Split", x, e.add(node, "Add", e.add(node, "Mul", length, rest), offsets), axis=op.axis)


@_writes(ops.SpaceToDepth)
def _space_to_depth(e: Emitter, node: Node, op: ops.SpaceToDepth) -> None:
    if op.mode == "DCR":
        _write_regular(e, node, op)
        return
    order = np.arange(e.graph.descriptor(node.output).shape[1]).reshape(op.blocksize**2, -1).T.reshape(-1)
    e.finish(node, "Gather", e.add(node, "SpaceToDepth", *node.inputs, blocksize=op.blocksize), order, axis=1)


@_writes(ops.Mod)
def _mod(e: Emitter, node: Node, op: ops.Mod) -> None:
    descriptor, (a, b) = e.graph.descriptors.get(node.output), node.inputs
    if op.fmod or descriptor is None or not is_float(descriptor.dtype):
        _write_regular(e, node, op)
        return
    # For floats there is only the remainder with the dividend's sign. Where that is the wrong one, add the divisor.
    remainder = e.add(node, "Mod", a, b, fmod=1)
    signs = e.add(node, "Mul", e.add(node, "Sign", remainder), e.add(node, "Sign", b))
    e.finish(node, "Where", e.add(node, "Less", signs, e.like(node, 0, a)), e.add(node, "Add", remainder, b), remainder)


@_writes(ops.Pad)
def _pad(e: Emitter, node: Node, op: ops.Pad) -> None:
    # ONNX allows axes of int32, but its own shape inference does not.
    axes = e.graph.constants.get(node.input(3))
    e.finish(node, "Pad", *map(node.input, range(3)), node.input(3) if axes is None else _integers(axes), mode=op.mode)


@_writes(ops.Silu)
def _silu(e: Emitter, node: Node, op: ops.Silu) -> None:
    e.finish(node, "Mul", *node.inputs, e.add(node, "Sigmoid", *node.inputs))


@_writes(ops.Print)
def _print(e: Emitter, node: Node, op: ops.Print) -> None:
    e.finish(node, "Identity", *node.inputs)


@_writes(ops.FakeQuant)
def _fake_quant(e: Emitter, node: Node, op: ops.FakeQuant) -> None:
    codes = e.add(node, "QuantizeLinear", *node.inputs, **changed_attributes(op))
    e.finish(node, "DequantizeLinear", codes, *node.inputs[1:], **changed_attributes(op))


@_writes(ops.MinMax)
def _min_max(e: Emitter, node: Node, op: ops.MinMax) -> None:
    # A new last axis, which the pair then lies along.
    x = e.add(node, "Unsqueeze", node.inputs[0], _integers([-1]))

    def reduced(op_type: str, tensor: str) -> str:
        return e.add(node, op_type, tensor, _integers(range(-1 - op.axes, -1)), keepdims=0, noop_with_empty_axes=1)

    extremes = reduced("ReduceMin", x), reduced("ReduceMax", x)
    if not is_float(e.graph.descriptor(node.output).dtype):
        e.finish(node, "Concat", *extremes, axis=-1)
        return
    flags = reduced("ReduceMax", e.add(node, "Cast", e.add(node, "IsNaN", x), to=TensorProto.UINT8))
    has_nan = e.add(node, "Cast", flags, to=TensorProto.BOOL)
    e.finish(node, "Where", has_nan, e.like(node, np.nan, node.output), e.add(node, "Concat", *extremes, axis=-1))


@_writes(ops.If)
def _if(e: Emitter, node: Node, op: ops.If) -> None:
    branches = {name: e.subgraph(getattr(op, name), node.inputs[1:]) for name in ("then_branch", "else_branch")}
    e.finish(_with_all_outputs(e, node, len(op.then_branch.outputs)), "If", node.inputs[0], **branches)


@_writes(ops.Scan, ops.Loop)
def _repeat(e: Emitter, node: Node, op: ops.Scan | ops.Loop) -> None:
    attributes = changed_attributes(op)
    own = len(node.inputs) - attributes.pop("num_captured", 0)
    attributes["body"] = e.subgraph(op.body, node.inputs[own:])
    node = _with_all_outputs(e, node, len(op.body.outputs) - isinstance(op, ops.Loop))
    e.finish(node, op.name, *node.inputs[:own], **attributes)


def _with_all_outputs(e: Emitter, node: Node, count: int) -> Node:
    unused = [e.namer.fresh(f"{node.name}/unused") for _ in range(len(node.outputs), count)]
    return replace(node, outputs=(*node.outputs, *unused))
