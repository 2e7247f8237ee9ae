"""Quantization arithmetic as plain JAX functions, with no graph."""

from jgraph.numerics.affine import dequantize, fake_quant, quantize
from jgraph.numerics.extremes import min_max
from jgraph.numerics.formats import Format
from jgraph.numerics.grids import round_scale
from jgraph.numerics.parameters import Quantization, fit_parameters, scale_and_zero_point

__all__ = [
    "Format",
    "Quantization",
    "dequantize",
    "fake_quant",
    "fit_parameters",
    "min_max",
    "quantize",
    "round_scale",
    "scale_and_zero_point",
]
