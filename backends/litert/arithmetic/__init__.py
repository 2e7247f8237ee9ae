"""Integer mode for LiteRT: what its two engines compute from a file, bit for bit, on any device.

The default interpreter hands most operators to XNNPACK, which rescales in float32, and runs the others with LiteRT's
builtin kernels. tflite-micro has kernels of its own, which rescale in fixed point. They all round differently.
"""

from functools import partial

from jgraph.backends.litert.arithmetic.lowering import has_quantized_activations, lower
from jgraph.targets import Arithmetic

__all__ = ["DEFAULT", "MICRO"]

DEFAULT = Arithmetic(partial(lower, is_micro=False), has_quantized_activations)
MICRO = Arithmetic(partial(lower, is_micro=True), has_quantized_activations)
