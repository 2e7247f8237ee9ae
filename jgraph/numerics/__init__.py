"""Quantization arithmetic as plain JAX functions, with no graph."""

from jgraph.numerics.affine import dequantize, fake_quant, quantize
from jgraph.numerics.extremes import min_max
from jgraph.numerics.formats import Format
from jgraph.numerics.parameters import Quantization, scale_and_zero_point

__all__ = ["Format", "Quantization", "dequantize", "fake_quant", "min_max", "quantize", "scale_and_zero_point"]
