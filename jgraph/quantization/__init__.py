"""Recipes, ranges and the quantizer."""

from jgraph.quantization.calibration.calibrate import calibrate
from jgraph.quantization.calibration.measurements import Measurements
from jgraph.quantization.calibration.static import static_ranges
from jgraph.quantization.quantizer import quantize
from jgraph.quantization.ranges import Ranges
from jgraph.quantization.recipe import PRESETS, Recipe, Rule

__all__ = ["PRESETS", "Measurements", "Ranges", "Recipe", "Rule", "calibrate", "quantize", "static_ranges"]
