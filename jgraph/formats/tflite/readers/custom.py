"""Readers of the custom operators that LiteRT's default interpreter has."""

import contextlib
import struct

from jgraph.errors import require
from jgraph.formats.attributes import attribute_types
from jgraph.formats.tflite.readers.layers import transposed_conv
from jgraph.formats.tflite.readers.table import reads
from jgraph.formats.tflite.scope import Source
from jgraph.ops.post_process import DetectionPostProcess

# How MediaPipe numbers its paddings.
_SAME = 1


@reads("Convolution2DTransposeBias")
def _transposed_conv_with_bias(n: Source) -> None:
    """MediaPipe's operator, whose options are a C struct."""
    padding, stride_width, stride_height = struct.unpack_from("<3i", n.call.custom_options)
    transposed_conv(n, n.real(0), n.result.shape[1:3], (stride_height, stride_width), padding == _SAME, n.real(2))


@reads("TFLite_Detection_PostProcess")
def _detection_post_process(n: Source) -> None:
    """The op's attributes have the names of the operator's options."""
    options = require("flatbuffers.flexbuffers", "A .tflite file").GetRoot(n.call.custom_options).AsMap
    given = {}
    for name, kind in attribute_types(DetectionPostProcess).items():
        with contextlib.suppress(KeyError):
            given[name] = kind(options[name].AsBool if kind is bool else options[name].AsFloat)
    n.finish(DetectionPostProcess(**given), n.real(0), n.real(1), n.real(2))
