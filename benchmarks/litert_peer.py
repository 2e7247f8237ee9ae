"""Quantizes a float .tflite file with ai-edge-quantizer, for `benchmarks.litert`.

It pins its own version of LiteRT, so this script runs in an environment of its own:

    python litert_peer.py float.tflite samples.npy int8.tflite
"""

import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe

source, samples, destination = sys.argv[1:]
((signature, ends),) = Interpreter(model_path=source).get_signature_list().items()
(name,) = ends["inputs"]
tool = quantizer.Quantizer(source, recipe.static_wi8_ai8())
ranges = tool.calibrate({signature: [{name: sample[None]} for sample in np.load(samples)]})
tool.quantize(ranges).export_model(destination, overwrite=True)
