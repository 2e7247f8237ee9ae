"""Readers of ops outside the standard: early ONNX's experiments, and the fusions that ONNX Runtime saves."""

import numpy as np

from jgraph import ops
from jgraph.formats.onnx.readers.quantized import MS
from jgraph.formats.onnx.readers.table import integers, like_input, reads
from jgraph.formats.onnx.scope import Source, Step

_TO_THE_END = np.iinfo(np.int64).max


@reads("Affine")
def _affine(n: Source) -> None:
    _scale_and_shift(n, n.take("alpha", 1.0), n.take("beta", 0.0))


@reads("ImageScaler")
def _image_scaler(n: Source) -> None:
    _scale_and_shift(n, n.take("scale", 1.0), np.reshape(n.take("bias", 0.0), (-1, 1, 1)))


@reads("Crop")
def _crop(n: Source) -> None:
    left, top, right, bottom = n.take("border")
    size = n.take("scale")
    ends = [top + size[0], left + size[1]] if size else [-bottom or _TO_THE_END, -right or _TO_THE_END]
    n.finish(ops.Slice(), n.inputs[0], integers([top, left]), integers(ends), integers([2, 3]))


@reads(MS + "Gelu", MS + "BiasGelu", MS + "FastGelu")
def _gelu(n: Source) -> None:
    x = n.add(ops.Add(), *n.inputs) if n.input(1) else n.inputs[0]
    n.finish(ops.Gelu("tanh" if n.node.op_type == "FastGelu" else "none"), x)


@reads(MS + "QuickGelu")
def _quick_gelu(n: Source) -> None:
    x, alpha = n.inputs[0], n.take("alpha", 1.702)
    n.chain(x, [(ops.Silu(),)] if alpha == 1 else [(ops.Mul(), like_input(n, alpha)), (ops.Sigmoid(),), (ops.Mul(), x)])


@reads("SimplifiedLayerNormalization")
def _simplified_layer_normalization(n: Source) -> None:
    n.finish(n.op(ops.RMSNormalization), *n.inputs, outputs=[0])


@reads(MS + "SkipLayerNormalization", MS + "SkipSimplifiedLayerNormalization")
def _skip_layer_normalization(n: Source) -> None:
    op_type, end = (ops.RMSNormalization, 3) if "Simplified" in n.node.op_type else (ops.LayerNormalization, 4)
    x = n.add(ops.Add(), n.inputs[0], n.inputs[end]) if n.input(end) else n.inputs[0]
    total = n.add(ops.Add(), x, n.inputs[1])
    n.finish(n.op(op_type, epsilon=n.take("epsilon", 1e-12)), total, *n.inputs[2:end], outputs=[0])
    if n.uses(3):
        n.give(total, 3)


def _scale_and_shift(n: Source, scale: object, shift: object) -> None:
    steps: list[Step] = [(ops.Mul(), like_input(n, scale)), (ops.Add(), like_input(n, shift))]
    n.chain(n.inputs[0], steps)
