"""The zoo's networks by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from jgraph.data import Preprocessing
from jgraph.errors import GraphError, UnsupportedError
from jgraph.frontends import Stream
from jgraph.frontends.layer import parse_layout
from jgraph.ir import Graph
from jgraph.layers import Input, Output
from jgraph.zoo import classifiers, yolo
from jgraph.zoo.timm import download_weights

LayoutName = Literal["channels_last", "channels_first", "NHWC", "NCHW"]


@dataclass(frozen=True)
class Classifier:
    """A network, where its weights are, and how much of an image's short side they expect the crop to cover."""

    add_layers: Callable[[Stream], None]
    repository: str
    crop_fraction: float = 0.875


CLASSIFIERS = {
    "resnet18": Classifier(classifiers.resnet18, "timm/resnet18.a1_in1k", 0.95),
    "resnet50": Classifier(classifiers.resnet50, "timm/resnet50.a1_in1k", 0.95),
    "mobilenet_v2": Classifier(classifiers.mobilenet_v2, "timm/mobilenetv2_100.ra_in1k"),
    "mobilenet_v3_large": Classifier(classifiers.mobilenet_v3_large, "timm/mobilenetv3_large_100.ra_in1k"),
    "efficientnet_b0": Classifier(classifiers.efficientnet_b0, "timm/efficientnet_b0.ra_in1k"),
}


def names() -> list[str]:
    """The zoo's networks.

    Returns:
        The names that `load` takes.

    Example:
        >>> import jgraph as jg
        >>> jg.zoo.names()[:2]
        ['resnet18', 'resnet50']
    """
    return [*CLASSIFIERS, "yolov3", "yolov3_detector"]


def load(
    name: str,
    *,
    pretrained: bool = True,
    layout: LayoutName = "channels_last",
    size: int | None = None,
    weights: Mapping[str, Any] | None = None,
    seed: int = 0,
    suppress: bool = True,
) -> Graph:
    """A network with a dynamic batch. It carries its preprocessing, so a folder of images serves as its data.

    A classifier takes images "x" and gives ImageNet's 1,000 logits "y".

    Args:
        name: One of `names()`.
        pretrained: Whether to download the weights. Otherwise they are drawn from `seed`.
        layout: "channels_last" (or "NHWC"), or "channels_first" (or "NCHW").
        size: The side of the images: by default 224, and 416 for YOLOv3.
        weights: Your own weights, as `Stream` takes them.
        seed: What random weights are drawn from.
        suppress: Whether "yolov3_detector" ends in detections. Otherwise it gives every box with its scores.

    Returns:
        A float graph.

    Raises:
        FileError: The weights cannot be downloaded.
        GraphError: The name or the size is not valid, or `weights` do not fit.

    Example:
        >>> import jgraph as jg
        >>> jg.zoo.load("yolov3_detector", size=64).descriptor("detections").dims
        ('?', 7)
    """
    size = _checked_size(name, size)
    layout = parse_layout(layout)
    if name == "yolov3_detector":
        stream = Stream(layout=layout, name=name)
        yolo.yolov3_detector(stream, size, suppress)
        return stream.build()
    if pretrained and weights is None:
        if name not in CLASSIFIERS:
            raise UnsupportedError(f"{name} has no pretrained weights. Pass weights=, or pretrained=False.")
        weights = download_weights(CLASSIFIERS[name].repository, layout)
    stream = Stream(layout=layout, weights=weights, seed=seed if weights is None else None, name=name)
    stream << Input((None, size, size, 3) if layout == "channels_last" else (None, 3, size, size))
    if name in CLASSIFIERS:
        CLASSIFIERS[name].add_layers(stream)
        stream << Output("y")
    else:
        yolo.yolov3(stream, trained=weights is not None)
    return replace(stream.build(), metadata=preprocessing(name, layout=layout, size=size).to_metadata())


def preprocessing(name: str, *, layout: LayoutName = "channels_last", size: int | None = None) -> Preprocessing:
    """What turns an image into the input of the network that `load` gives for the same arguments.

    Args:
        name: One of `names()`.
        layout: As for `load`.
        size: As for `load`.

    Returns:
        A function from an image or its path to an array.

    Raises:
        GraphError: The name or the size is not valid.

    Example:
        >>> import jgraph as jg
        >>> from PIL import Image
        >>> jg.zoo.preprocessing("resnet18")(Image.new("RGB", (640, 480))).shape
        (224, 224, 3)
    """
    size = _checked_size(name, size)
    layout = "NHWC" if parse_layout(layout) == "channels_last" else "NCHW"
    if name in CLASSIFIERS:
        return Preprocessing.imagenet(size=size, resize=int(size / CLASSIFIERS[name].crop_fraction), layout=layout)
    return Preprocessing(size=size, stretch=True, interpolation="bilinear", layout=layout)


def _checked_size(name: str, size: int | None) -> int:
    if name not in names():
        raise GraphError(f"the zoo has no {name!r}. Choose from {', '.join(names())}.")
    if size is None:
        return 224 if name in CLASSIFIERS else 416
    if not isinstance(size, int) or size < 1:
        raise GraphError(f"size must be the side of an image in pixels, not {size!r}.")
    if name not in CLASSIFIERS and size % 32:
        raise GraphError(f"{name} needs a size that is a multiple of 32, not {size}.")
    return size
