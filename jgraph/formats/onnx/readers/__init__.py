"""A reader for each ONNX op. Most ops need none of their own: see `table.read_regular`."""

from jgraph.formats.onnx.readers import classical, contrib, control, layers, quantized, sequences, tensors
from jgraph.formats.onnx.readers.table import READERS

__all__ = ["READERS", "classical", "contrib", "control", "layers", "quantized", "sequences", "tensors"]
