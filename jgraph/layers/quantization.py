"""Layers between real values and codes: `real = (code - zero_point) * scale`."""

from dataclasses import dataclass

from numpy.typing import ArrayLike, DTypeLike

from jgraph import ops
from jgraph.frontends.layer import Layer, LayerContext, affine_parameters
from jgraph.numerics import Quantization
from jgraph.numerics.arrays import is_float


@dataclass(eq=False)
class Quantize(Layer):
    """Real values to codes of `dtype`, or codes to other codes.

    A vector of scales lies along `axis`, by default that of the channels.
    """

    scale: ArrayLike
    zero_point: ArrayLike = 0
    dtype: DTypeLike = "uint8"
    axis: int | None = None

    def add(self, site: LayerContext) -> tuple[str, ...]:
        x = site.x
        if not is_float(site.descriptor.dtype):
            known = _attached(site)
            x = site.step(ops.Dequantize(known.axis), x, known.scale, known.zero_point)
        wanted = self.parameters(site)
        return site.finish(ops.Quantize(wanted.axis), x, wanted.scale, wanted.zero_point)

    def parameters(self, site: LayerContext) -> Quantization:
        axis = site.channel_axis if self.axis is None else self.axis
        return affine_parameters(self.scale, self.zero_point, self.dtype, axis)


class FakeQuant(Quantize):
    """`Quantize` and `Dequantize` in one, with a straight-through gradient."""

    def add(self, site: LayerContext) -> tuple[str, ...]:
        wanted = self.parameters(site)
        return site.finish(ops.FakeQuant(wanted.axis), site.x, wanted.scale, wanted.zero_point)


@dataclass(eq=False)
class Dequantize(Layer):
    """Codes to float32, by the scale and zero point that they were made with unless others are given."""

    scale: ArrayLike | None = None
    zero_point: ArrayLike = 0
    axis: int | None = None

    def add(self, site: LayerContext) -> tuple[str, ...]:
        dtype = site.descriptor.dtype
        if is_float(dtype):
            raise TypeError("it needs codes, and these values are not quantized")
        if self.scale is None:
            known = _attached(site)
        else:
            known = Quantize(self.scale, self.zero_point, dtype, self.axis).parameters(site)
        return site.finish(ops.Dequantize(known.axis), site.x, known.scale, known.zero_point)


def _attached(site: LayerContext) -> Quantization:
    if site.descriptor.quantization is None:
        raise ValueError("the scale of these codes is not known; give it to their Input, or to a Dequantize")
    return site.descriptor.quantization
