import csv

import numpy as np
import pytest

import jgraph as jg
from tests.support import run_ort

# The numbers of trained parameters that torchvision publishes for the same architectures.
PARAMETERS = {
    "resnet18": 11_689_512,
    "resnet50": 25_557_032,
    "mobilenet_v2": 3_504_872,
    "mobilenet_v3_large": 5_483_032,
    "efficientnet_b0": 5_288_548,
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_classifier_has_the_published_size(name):
    graph = jg.zoo.load(name, pretrained=False, layout="NCHW", size=64)
    trained = [value for key, value in graph.constants.items() if not key.endswith(("/mean", "/variance"))]
    assert sum(value.size for value in trained) == PARAMETERS[name]
    assert [graph.descriptors[tensor].dims for tensor in "xy"] == [("batch", 3, 64, 64), ("batch", 1000)]
    assert jg.data.Preprocessing.of(graph) == jg.zoo.preprocessing(name, layout="NCHW", size=64)


@pytest.mark.data
@pytest.mark.pretrained
@pytest.mark.parametrize(("name", "layout"), list(zip(PARAMETERS, ["NHWC", "NCHW"] * 3)))
def test_pretrained_classifier_recognises_photos(name, layout, data_dir):
    folder = data_dir / "photos" / "validation"
    with (folder / "labels.csv").open() as file:
        rows = list(csv.reader(file))[1::40]
    photos = np.stack([jg.zoo.preprocessing(name, layout=layout)(folder / path) for path, _ in rows])
    classes = run_ort(jg.zoo.load(name, layout=layout), photos).argmax(1)
    assert np.mean(classes == [int(label) for _, label in rows]) > 0.5


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet19", {}, "Choose from resnet18"),
        ("yolov3", {}, "no pretrained weights"),
        ("yolov3_detector", {"size": 100}, "multiple of 32"),
        ("resnet18", {"size": (224, 224)}, "side of an image"),
        ("resnet18", {"weights": {}}, "no 'conv1/weight'"),
    ],
)
def test_mistakes_get_clear_errors(name, options, message):
    with pytest.raises(jg.Error, match=message):
        jg.zoo.load(name, **options)


def test_a_download_that_is_cut_off(monkeypatch, tmp_path):
    class ProtocolError(Exception):
        """Like the HTTP libraries' own errors, it is no OSError."""

    def cut_off(*args):
        raise ProtocolError("peer closed connection without sending complete message body")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", cut_off)
    with pytest.raises(jg.Error, match=r"cannot download timm/resnet18.*peer closed connection"):
        jg.zoo.load("resnet18")
    (half := tmp_path / "model.safetensors").write_bytes(b"\xff" * 99)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *args: half)
    with pytest.raises(jg.Error, match=r"is damaged.*Delete"):
        jg.zoo.load("resnet18")
