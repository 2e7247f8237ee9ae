"""Real classifiers, quantized with no options, in ONNX Runtime with its default options."""

import numpy as np
import onnxruntime
import pytest

import jgraph as jg
from jgraph.formats.onnx import to_model
from tests.support import sqnr

pytestmark = [pytest.mark.data, pytest.mark.pretrained]


# Plain min-max gives these 19 and 5 dB. MobileNetV3 needs the repair of its first layers as well.
@pytest.mark.parametrize(
    ("name", "decibels", "agreement"), [("mobilenet_v2", 22, 0.93), ("mobilenet_v3_large", 13, 0.9)]
)
def test_a_classifier_keeps_its_accuracy(name, decibels, agreement, data_dir):
    graph, preprocess = jg.zoo.load(name, layout="NCHW"), jg.zoo.preprocessing(name, layout="NCHW")
    calibration, validation = (
        np.stack([preprocess(path) for path in sorted((data_dir / "photos" / split).glob("*.JPEG"))[::stride]])
        for split, stride in (("calibration", 4), ("validation", 20))
    )
    quantized = jg.quantize(graph, calibration)
    exact, found = (
        onnxruntime.InferenceSession(to_model(each).SerializeToString()).run(None, {"x": validation})[0]
        for each in (graph, quantized)
    )
    assert sqnr(exact, found) > decibels
    assert np.mean(exact.argmax(1) == found.argmax(1)) >= agreement
    assert quantized.nbytes < 0.3 * graph.nbytes
    assert len(quantized.report.tensors) > 50
