import numpy as np

import jgraph as jg
from jgraph.layers import Conv, Relu
from tests.support import run_ort


def test_a_file_opens_when_the_runtime_converts_its_weights():
    stream = jg.Stream((None, 4, 4, 8)) << Conv(8, 1) << Relu() << Conv(8, 1) << Relu() << Conv(8, 1)
    x = np.random.default_rng(0).normal(size=(16, 4, 4, 8)).astype(np.float32)
    quantized = jg.quantize(stream.build(), x, "w8a8-fast")
    converted = run_ort(quantized, x, config={"session.x64quantprecision": "1"})
    np.testing.assert_array_equal(converted, run_ort(quantized, x))
