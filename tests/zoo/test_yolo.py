import itertools
from collections import Counter

import numpy as np
import pytest

import jgraph as jg
from tests.support import run_ort

ANCHORS = {32: [116, 90, 156, 198, 373, 326], 16: [30, 61, 62, 45, 59, 119], 8: [10, 13, 16, 30, 33, 23]}


def heads(count, seed, size=416):
    random = np.random.default_rng(seed)
    shapes = {f"stride{stride}": (count, size // stride, size // stride, 255) for stride in ANCHORS}
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def decode(inputs):
    """Section 2.1 of the YOLOv3 paper, one box at a time."""
    rows = []
    for stride, anchors in ANCHORS.items():
        head = inputs[f"stride{stride}"].astype(np.float64)
        for down, across, anchor in itertools.product(range(head.shape[1]), range(head.shape[2]), range(3)):
            t = head[:, down, across, 85 * anchor : 85 * (anchor + 1)].T
            squashed = 1 / (1 + np.exp(-t))
            x, y = (squashed[0] + across) * stride, (squashed[1] + down) * stride
            width, height = anchors[2 * anchor] * np.exp(t[2]), anchors[2 * anchor + 1] * np.exp(t[3])
            rows.append(np.vstack([x - width / 2, y - height / 2, x + width / 2, y + height / 2, squashed[4:]]))
    return np.array(rows).transpose(2, 0, 1)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_detector_decodes_boxes(layout):
    graph, inputs = jg.zoo.load("yolov3_detector", layout=layout, size=96, suppress=False), heads(2, seed=0, size=96)
    expected = decode(inputs)
    assert expected.shape == (2, 3 * (9 + 36 + 144), 85)
    inputs = {name: head if layout == "NHWC" else head.transpose(0, 3, 1, 2) for name, head in inputs.items()}
    for result in (np.asarray(jg.compile(graph)(inputs)), run_ort(graph, inputs)):
        np.testing.assert_allclose(result[..., :4], expected[..., :4], rtol=1e-5, atol=1e-3)
        np.testing.assert_allclose(result[..., 4:], expected[..., 4:], atol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (-6, 3)])
def test_quantized_detector_keeps_its_scores(centre, spread):
    def logits(count, seed):
        """A trained network's scores are mostly background, far below zero."""
        is_score = np.arange(255) % 85 >= 4
        return {name: np.where(is_score, spread * x + centre, x / 2) for name, x in heads(count, seed, 128).items()}

    # The repair would put these few ops back in float, since codes save them no time.
    detector = jg.zoo.load("yolov3_detector", size=128, suppress=False)
    quantized, inputs = jg.quantize(detector, logits(8, seed=0), jg.Recipe(repair=False)), logits(1, seed=1)
    assert any(node.op.name == "Quantize" for node in quantized.nodes)
    scores = decode(inputs)[..., 4:]
    for result in (np.asarray(jg.compile(quantized)(inputs)), run_ort(quantized, inputs)):
        assert np.abs(result[..., 4:] - scores).max() < 0.01


def test_detector_ends_in_detections():
    inputs = {name: np.full_like(head, -9) for name, head in heads(2, seed=0, size=64).items()}
    graph = jg.zoo.load("yolov3_detector", size=64)
    assert jg.compile(graph)(inputs).shape == run_ort(graph, inputs).shape == (0, 7)
    # Two neighbouring cells see one object of class 3, and the second is surer.
    inputs["stride32"][1, 0, :, :4] = 0
    inputs["stride32"][1, 0, :, 4] = [2, 3]
    inputs["stride32"][1, 0, :, 5 + 3] = 9
    expected = [[1, 3, 1 / (1 + np.exp(-3)), 48 - 58, 16 - 45, 48 + 58, 16 + 45]]
    for result in (jg.compile(graph)(inputs), run_ort(graph, inputs)):
        np.testing.assert_allclose(result, expected, rtol=1e-3)


def test_network_has_darknets_size_and_feeds_the_detector():
    network, detector = jg.zoo.load("yolov3", pretrained=False, size=64), jg.zoo.load("yolov3_detector", size=64)
    assert Counter(node.op.name for node in network.nodes)["Conv"] == 75
    # Darknet's yolov3.weights is 248,007,048 bytes long, of which 20 are its header.
    assert network.nbytes - 2 * 2 * 4 == 248_007_048 - 20  # Less each upsampling's two scales.
    detections = run_ort(detector, run_ort(network, np.full((1, 64, 64, 3), 0.5, np.float32)))
    assert len(detections) and detections.shape[1] == 7
    assert np.isfinite(detections).all()
