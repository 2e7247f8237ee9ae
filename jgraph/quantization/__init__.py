"""Recipes, ranges and the quantizer."""

from jgraph.quantization.calibration import calibrate
from jgraph.quantization.quantizer import quantize
from jgraph.quantization.ranges import Ranges
from jgraph.quantization.recipe import PRESETS, Recipe, Rule
from jgraph.quantization.static import static_ranges

__all__ = ["PRESETS", "Ranges", "Recipe", "Rule", "calibrate", "quantize", "static_ranges"]
