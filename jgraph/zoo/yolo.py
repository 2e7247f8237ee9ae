"""YOLOv3 (Redmon and Farhadi, 2018), and the detector that turns its three heads into detections."""

from collections.abc import Mapping

import numpy as np

from jgraph.frontends import Stream, SubStream
from jgraph.layers import (
    Add,
    BatchNorm,
    Concat,
    Conv,
    Exp,
    Input,
    LeakyRelu,
    Mul,
    NonMaxSuppression,
    Output,
    Reshape,
    Sigmoid,
    Split,
    Sub,
    ToLayout,
    Upsample,
)

CLASSES = 80
# Each head's stride, and the width and height of its three anchors, in pixels.
ANCHORS = {
    32: [(116, 90), (156, 198), (373, 326)],
    16: [(30, 61), (62, 45), (59, 119)],
    8: [(10, 13), (16, 30), (33, 23)],
}
HEAD_CHANNELS = 3 * (5 + CLASSES)


def yolov3(stream: Stream, trained: bool) -> None:
    """Its outputs are the raw heads "stride32", "stride16" and "stride8", which are the detector's inputs."""
    skips = _darknet53(stream, trained)
    for stride, width in zip(ANCHORS, (512, 256, 128)):
        name = f"head{stride}"
        if stride < 32:
            _conv(stream, f"{name}.lateral", width, 1)
            stream << Upsample(2, name=f"{name}.upsample")
            stream << Concat(stream, skips[stride], name=f"{name}.concat")
        for index in range(5):
            _conv(stream, f"{name}.{index}", *((2 * width, 3) if index % 2 else (width, 1)))
        head = SubStream(stream)
        _conv(head, f"{name}.5", 2 * width, 3)
        head << Conv(HEAD_CHANNELS, 1, name=f"{name}.predict") << Output(f"stride{stride}")


def yolov3_detector(stream: Stream, size: int, suppress: bool) -> None:
    """Its output "detections" has a row for each object: sample, class, score, and x0, y0, x1, y1 in pixels.

    Without `suppress` each sample has a row for each anchor of each cell: the box, the objectness, and the class
    scores. Those rows run over the heads from the coarsest, then down, across, and over the anchors.
    """
    parts = []
    for stride in ANCHORS:
        cells = (size // stride,) * 2
        shape = (*cells, HEAD_CHANNELS) if stream.layout == "channels_last" else (HEAD_CHANNELS, *cells)
        parts.append(_decode(SubStream(stream) << Input((None, *shape), name=f"stride{stride}"), stride, cells))
    # Pixels and scores meet only in the last node, so that no quantized tensor has to cover both.
    centre, extent, objectness, classes = (
        SubStream(stream) << Concat(*branches, axis=1, name=name)
        for name, branches in zip(("centre", "extent", "objectness", "classes"), zip(*parts))
    )
    extent << Mul(0.5, name="half_extent")
    corners = SubStream(centre) << Sub(extent, name="top_left"), centre << Add(extent, name="bottom_right")
    if suppress:
        classes << Mul(objectness, name="scores")
        stream << Concat(*corners, axis=-1, name="boxes") << NonMaxSuppression(classes, name="detections")
    else:
        stream << Concat(*corners, objectness, classes, axis=-1, name="detections")


def _decode(head: Stream, stride: int, cells: tuple[int, ...]) -> tuple[Stream, ...]:
    """One head's centres and extents in pixels, its objectness and its class scores."""
    name = f"decode{stride}"
    rows = 3 * cells[0] * cells[1]
    head << ToLayout("channels_last") << Reshape((None, rows, 5 + CLASSES), name=f"{name}.rows")
    centre, extent, objectness, classes = head << Split((2, 2, 1, CLASSES), name=f"{name}.split")
    offsets = np.indices(cells).reshape(2, -1)[::-1].T.repeat(3, axis=0)
    centre << Sigmoid(name=f"{name}.offset") << Add(offsets, name=f"{name}.cell") << Mul(stride, name=f"{name}.centre")
    extent << Exp(name=f"{name}.exp") << Mul(np.tile(ANCHORS[stride], (rows // 3, 1)), name=f"{name}.extent")
    return centre, extent, objectness << Sigmoid(name=f"{name}.objectness"), classes << Sigmoid(name=f"{name}.classes")


def _darknet53(stream: Stream, trained: bool) -> Mapping[int, Stream]:
    """Adds the backbone, and returns the end of each stage by its stride."""
    _conv(stream, "stem", 32, 3)
    ends = {}
    for stage, depth in enumerate((1, 2, 8, 8, 4), 1):
        width = 32 * 2**stage
        _conv(stream, f"stage{stage}.down", width, 3, stride=2)
        for index in range(depth):
            shortcut = SubStream(stream)
            name = f"stage{stage}.{index}"
            _conv(stream, f"{name}.reduce", width // 2, 1)
            # At full size, 23 random branches would grow the heads until the detector's exponential overflows.
            _conv(stream, f"{name}.expand", width, 3, scale=True if trained else 0.1)
            stream << Add(shortcut, name=f"{name}.add")
        ends[2**stage] = SubStream(stream)
    return ends


def _conv(stream: Stream, name: str, features: int, kernel: int, stride: int = 1, scale: float = True) -> None:
    stream << Conv(features, kernel, stride, kernel // 2, bias=False, name=f"{name}.conv")
    stream << BatchNorm(1e-6, scale=scale, name=f"{name}.bn") << LeakyRelu(0.1, name=f"{name}.act")
