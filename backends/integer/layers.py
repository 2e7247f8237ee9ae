"""Adds the nodes that compute a convolution or a matrix product from codes.

The result is `(sums + offset) * factor`. The sums are the raw products, and the offset takes the input's zero point out
of them and adds the bias. The factor is the input's scale times the weight's, over the result's if that has codes.
"""

from dataclasses import replace

import numpy as np

from jgraph import ops
from jgraph.backends.integer.products import ConvSums, MatMulSums, ZeroPointOffset, centred
from jgraph.backends.xla.kernels import recast
from jgraph.ir import Node, Op
from jgraph.numerics.parameters import spread
from jgraph.passes.draft import Draft
from jgraph.targets.fusion import Fusion


def add_layer(draft: Draft, node: Node, fusion: Fusion, x: str, weight: str, output: str, rescale: Op) -> None:
    """Writes a layer's codes or floats to `output`, from the codes of its two inputs."""
    layer = _Layer(draft, node)
    x_scale, x_zero_point = (layer.shaped(name, ()) for name in fusion.inputs[0].inputs[1:])
    weight, zero_point = layer.weight(weight, fusion.inputs[1])
    sums = draft.describe(f"{node.name}/sums", replace(draft.descriptors[node.output], dtype=np.dtype(np.int32)))
    ndim = draft.descriptors[weight].ndim
    if isinstance(op := node.op, ops.Conv):
        operands = (x, weight, x_zero_point, zero_point)
        draft.append(draft.wire(recast(op, ConvSums, ops.Conv), *operands, name=node.name, outputs=[sums]))
        summed = op.weight_order(ndim)[1:]
        channels: tuple[int, ...] = (-1, *[1] * (ndim - 2)) if op.channel_axis == 1 else (-1,)
    else:
        draft.append(draft.wire(MatMulSums(), x, weight, zero_point, name=node.name, outputs=[sums]))
        summed = (max(ndim - 2, 0),)
        channels = (-1,) if ndim > 1 else ()
    offset = layer.step(ZeroPointOffset(summed), weight, x_zero_point, zero_point)
    if fusion.bias:
        offset = layer.step(ops.Add(), offset, layer.shaped(fusion.bias.inputs[0], (-1,)))
    if isinstance(op, ops.Conv):
        offset = layer.shaped(offset, channels)
    elif ndim > 2 and draft.descriptors[x].ndim > 1:
        offset = layer.step(ops.Unsqueeze((-2,)), offset)
    factor = layer.step(ops.Mul(), x_scale, layer.shaped(fusion.inputs[1].inputs[1], channels))
    if fusion.output:
        scale, output_zero_point = (layer.shaped(name, ()) for name in fusion.output.inputs[1:])
        draft.write(output, rescale, sums, offset, layer.step(ops.Div(), factor, scale), output_zero_point)
    elif fusion.bias or not node.input(2):
        draft.write(output, rescale, sums, offset, factor)
    else:
        unbiased = draft.describe(f"{node.name}/product", draft.descriptors[output])
        bias = layer.shaped(node.inputs[2], channels) if isinstance(op, ops.Conv) else node.inputs[2]
        draft.write(output, ops.Add(), draft.write(unbiased, rescale, sums, offset, factor), bias)


class _Layer:
    """Adds a layer's small steps, or computes them now if their inputs are constants."""

    def __init__(self, draft: Draft, node: Node) -> None:
        self.draft = draft
        self.node = node

    def constant(self, value: np.ndarray, role: str) -> str:
        return self.draft.constant(value, self.draft.fresh(f"{self.node.name}/{role}"))

    def step(self, op: Op, *inputs: str | None) -> str:
        draft, names = self.draft, tuple(filter(None, inputs))
        if all(name in draft.constants for name in names):
            return self.constant(np.asarray(op(*(draft.constants[name] for name in names))), op.name.lower())
        return draft.add_step(self.node.name, op, *names)

    def shaped(self, tensor: str, shape: tuple[int, ...]) -> str:
        if self.draft.descriptors[tensor].shape == shape:
            return tensor
        return self.step(ops.Reshape(), tensor, self.constant(np.array(shape, np.int64), "shape"))

    def weight(self, codes: str, source: Node) -> tuple[str, str | None]:
        """The second input as the kernels take it, and its zero point unless that is taken out already."""
        assert isinstance(source.op, ops.Dequantize)
        constants, zero_point = self.draft.constants, self.draft.constants[source.inputs[2]]
        steps = None
        if codes in constants:
            steps = centred(constants[codes], spread(zero_point, constants[codes].shape, source.op.axis))
        weight = codes if steps is None else self.constant(steps, "weight")
        if self.node.op == ops.Gemm(transB=True):
            weight = self.step(ops.Transpose((1, 0)), weight)
        return weight, self.constant(zero_point.squeeze(), "zero_point") if steps is None else None
