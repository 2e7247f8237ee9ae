"""Layers of object detectors."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from jgraph import ops
from jgraph.frontends.layer import Layer, LayerContext
from jgraph.frontends.stream import Stream


@dataclass(eq=False)
class NonMaxSuppression(Layer):
    """Turns boxes and their scores into detections: each class's best boxes, without those that overlap a better one.

    The stream holds boxes [batch, boxes, 4] as x0, y0, x1, y1. The result has a row for each detection, by sample and
    class and then the best first: the sample's index in the batch, the class, the score, and the box. The data decides
    how many rows there are, so this layer and all after it run on the host and stay in float.

    Attributes:
        scores: A branch with the scores [batch, boxes, classes].
        iou_threshold: A box is dropped if its intersection over union with a better one of its class is above this.
        score_threshold: Only scores above this count.
        max_per_class: The most detections of one class in one sample.

    Example:
        >>> import numpy as np, jgraph as jg
        >>> boxes, scores = jg.Stream((None, 3, 5)) << jg.layers.Split((4, 1))
        >>> graph = (boxes << NonMaxSuppression(scores)).build()
        >>> jg.compile(graph)(np.float32([[[0, 0, 4, 4, 0.5], [0, 0, 4, 5, 0.75], [6, 6, 9, 9, 0.5]]])).tolist()
        [[0.0, 0.0, 0.75, 0.0, 0.0, 4.0, 5.0], [0.0, 0.0, 0.5, 6.0, 6.0, 9.0, 9.0]]
    """

    scores: Stream
    iou_threshold: float = 0.45
    score_threshold: float = 0.25
    max_per_class: int = 100

    def add(self, site: LayerContext) -> tuple[str, ...]:
        if not 0 <= self.iou_threshold <= 1 or self.max_per_class < 1:
            raise ValueError("its iou_threshold must be from 0 to 1, and its max_per_class positive")
        boxes, scores = site.x, site.operand(self.scores)
        given = site.builder.descriptors[scores]
        if given.ndim != 3 or site.descriptor.shape != (*given.shape[:2], 4):
            raise ValueError(f"it needs boxes [batch, boxes, 4] and scores [batch, boxes, classes], not {given}")
        by_class = site.step(ops.Transpose((0, 2, 1)), scores)
        limits = (
            np.array([self.max_per_class], np.int64),
            *np.array([[self.iou_threshold], [self.score_threshold]], np.float32),
        )
        kept = site.step(ops.NonMaxSuppression(), boxes, by_class, *limits, main=True)
        sample_and_class = site.step(ops.Gather(1), kept, np.array([0, 1], np.int64))
        sample_and_box = site.step(ops.Gather(1), kept, np.array([0, 2], np.int64))
        columns = (
            site.step(ops.Cast(given.dtype.name), sample_and_class),
            site.step(ops.Unsqueeze((1,)), site.step(ops.GatherND(), by_class, kept)),
            site.step(ops.GatherND(), boxes, sample_and_box),
        )
        return site.finish(ops.Concat(1), *columns)


@dataclass(eq=False)
class PriorBox(Layer):
    """SSD's default boxes for each cell of the stream's feature map, as a constant [1, 2, 4 * boxes].

    Row 0 holds each box's (x0, y0, x1, y1) as fractions of the image, and row 1 the variances. For each of
    `min_sizes` a cell has a square, a larger square if there are `max_sizes`, and a box for each aspect ratio.

    Attributes:
        image_size: The height and width in pixels.
        flip: Whether each aspect ratio brings its reciprocal.
        steps: The pixels between cells, down and across; by default the image's size over the feature map's.
    """

    image_size: int | Sequence[int]
    min_sizes: Sequence[float]
    max_sizes: Sequence[float] = ()
    aspect_ratios: Sequence[float] = ()
    _: KW_ONLY
    variances: Sequence[float] = (0.1, 0.1, 0.2, 0.2)
    flip: bool = True
    clip: bool = False
    steps: float | Sequence[float] | None = None
    offset: float = 0.5

    def add(self, site: LayerContext) -> str:
        if site.ndim != 4 or len(self.max_sizes) not in (0, len(self.min_sizes)):
            raise ValueError("it needs two spatial axes, and as many max_sizes as min_sizes or none")
        image = np.array(site.per_axis(self.image_size, "image size"), float)
        cells = [site.size(axis) for axis in site.spatial_axes]
        steps = image / cells if self.steps is None else np.array(site.per_axis(self.steps, "steps"))
        centres = ((np.indices(cells).reshape(2, -1).T + self.offset) * steps)[:, None, ::-1]
        halves = np.array(self._sizes()) / 2
        boxes = np.concatenate([centres - halves, centres + halves], axis=-1) / np.tile(image[::-1], 2)
        boxes = boxes.clip(0, 1) if self.clip else boxes
        rows = np.stack([boxes, np.broadcast_to(self.variances, boxes.shape)]).reshape(1, 2, -1)
        return site.builder.constant(rows, site.name, np.float32)

    def _sizes(self) -> list[tuple[float, float]]:
        """The width and height of each box of a cell."""
        ratios = [1.0]
        for ratio in self.aspect_ratios:
            if not any(math.isclose(ratio, seen, abs_tol=1e-6) for seen in ratios):
                ratios += [ratio, 1 / ratio] if self.flip else [ratio]
        sizes = []
        for index, size in enumerate(self.min_sizes):
            sizes.append((size, size))
            if self.max_sizes:
                side = math.sqrt(size * self.max_sizes[index])
                sizes.append((side, side))
            sizes += [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in ratios[1:]]
        return sizes


@dataclass(eq=False)
class Yolo(Layer):
    """A YOLO head's activation: the sigmoid of all but the width and height in each box's `classes + 5` channels."""

    classes: int = 80

    def add(self, site: LayerContext) -> tuple[str, ...]:
        if site.channels % (self.classes + 5):
            raise ValueError(f"its channels must be a multiple of {self.classes + 5}")
        is_size = np.isin(np.arange(site.channels) % (self.classes + 5), (2, 3))
        mask = site.along_channels(site.builder.constant(is_size, f"{site.name}/is_size"))
        return site.finish(ops.Where(), mask, site.x, site.step(ops.Sigmoid(), site.x))
