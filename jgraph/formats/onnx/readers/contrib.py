"""Readers of ops outside the standard: early ONNX's experiments, and the fusions that ONNX Runtime saves."""

from collections.abc import Mapping, Sequence

import numpy as np

from jgraph import ops
from jgraph.formats.attributes import attribute_types, make_op
from jgraph.formats.onnx.readers.layers import read_gemm
from jgraph.formats.onnx.readers.quantized import MS
from jgraph.formats.onnx.readers.table import like_input, reads
from jgraph.formats.onnx.scope import OnnxNode, Step
from jgraph.formats.onnx.tensors import integers
from jgraph.ops.movement import NO_END

_FUSED_ACTIVATIONS = (
    "Clip",
    "Elu",
    "HardSigmoid",
    "HardSwish",
    "LeakyRelu",
    "Relu",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
)


@reads("Affine")
def _affine(n: OnnxNode) -> None:
    _scale_and_shift(n, n.take("alpha", 1.0), n.take("beta", 0.0))


@reads("ImageScaler")
def _image_scaler(n: OnnxNode) -> None:
    _scale_and_shift(n, n.take("scale", 1.0), np.reshape(n.take("bias", 0.0), (-1, 1, 1)))


@reads("Crop")
def _crop(n: OnnxNode) -> None:
    left, top, right, bottom = n.take("border")
    size = n.take("scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or NO_END, -right or NO_END]
    n.finish(ops.Slice(), n.inputs[0], integers([top, left]), integers(ends), integers([2, 3]))


@reads(MS + "FusedConv")
def _fused_conv(n: OnnxNode) -> None:
    """A convolution, plus the fourth input if there is one, and then an activation."""
    residual: list[Step] = [(ops.Add(), n.inputs[3])] if n.input(3) else []
    activation = _activation(n, n.take("activation_params", ()))
    n.chain(n.inputs[0], [(n.op(ops.Conv), *n.inputs[1:3]), *residual, *activation])


@reads(MS + "FusedGemm")
def _fused_gemm(n: OnnxNode) -> None:
    given = {name: n.take(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    read_gemm(n, _activation(n, {name: value for name, value in given.items() if value is not None}))


@reads(MS + "FusedMatMul")
def _fused_matmul(n: OnnxNode) -> None:
    """`alpha * a @ b`, where either may have its last two axes swapped."""
    if n.take("transBatchA") or n.take("transBatchB"):
        raise n.untraceable("transposes its batch axes")

    def operand(index: int, attribute: str) -> str:
        if not n.take(attribute) or (rank := n.descriptor(index).ndim) < 2:
            return n.inputs[index]
        return n.add(ops.Transpose((*range(rank - 2), rank - 1, rank - 2)), n.inputs[index])

    alpha = n.take("alpha", 1.0)
    scaling: list[Step] = [] if alpha == 1 else [(ops.Mul(), like_input(n, alpha))]
    n.chain(operand(0, "transA"), [(ops.MatMul(), operand(1, "transB")), *scaling])


def _activation(n: OnnxNode, parameters: Sequence[float] | Mapping[str, float]) -> list[Step]:
    """The step for a fused node's activation. Its parameters come by name, or in the order of the op's attributes."""
    name = n.take("activation")
    if not name:
        return []
    if name not in _FUSED_ACTIVATIONS:
        raise n.untraceable(f"has the activation {name}")
    op_type = getattr(ops, name)
    names = attribute_types(op_type)
    values = parameters if isinstance(parameters, Mapping) else dict(zip(names, parameters))
    return [(make_op(op_type, {key: value for key, value in values.items() if key in names}),)]


@reads(MS + "Gelu", MS + "BiasGelu", MS + "FastGelu")
def _gelu(n: OnnxNode) -> None:
    x = n.add(ops.Add(), *n.inputs) if n.input(1) else n.inputs[0]
    n.finish(ops.Gelu("tanh" if n.node.op_type == "FastGelu" else "none"), x)


@reads(MS + "QuickGelu")
def _quick_gelu(n: OnnxNode) -> None:
    x = n.inputs[0]
    alpha = n.take("alpha", 1.702)
    n.chain(x, [(ops.Silu(),)] if alpha == 1 else [(ops.Mul(), like_input(n, alpha)), (ops.Sigmoid(),), (ops.Mul(), x)])


@reads("SimplifiedLayerNormalization")
def _simplified_layer_normalization(n: OnnxNode) -> None:
    n.finish(n.op(ops.RMSNormalization), *n.inputs, outputs=[0])


@reads(MS + "SkipLayerNormalization", MS + "SkipSimplifiedLayerNormalization")
def _skip_layer_normalization(n: OnnxNode) -> None:
    op_type, end = (ops.RMSNormalization, 3) if "Simplified" in n.node.op_type else (ops.LayerNormalization, 4)
    x = n.add(ops.Add(), n.inputs[0], n.inputs[end]) if n.input(end) else n.inputs[0]
    total = n.add(ops.Add(), x, n.inputs[1])
    n.finish(n.op(op_type, epsilon=n.take("epsilon", 1e-12)), total, *n.inputs[2:end], outputs=[0])
    if n.uses(3):
        n.give(total, 3)


def _scale_and_shift(n: OnnxNode, scale: object, shift: object) -> None:
    steps: list[Step] = [(ops.Mul(), like_input(n, scale)), (ops.Add(), like_input(n, shift))]
    n.chain(n.inputs[0], steps)
