"""Layers of object detectors."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from jgraph import ops
from jgraph.frontends.layer import Layer, Site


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

    def add(self, site: Site) -> str:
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

    def add(self, site: Site) -> tuple[str, ...]:
        if site.channels % (self.classes + 5):
            raise ValueError(f"its channels must be a multiple of {self.classes + 5}")
        is_size = np.isin(np.arange(site.channels) % (self.classes + 5), (2, 3))
        mask = site.along_channels(site.builder.constant(is_size, f"{site.name}/is_size"))
        return site.finish(ops.Where(), mask, site.x, site.step(ops.Sigmoid(), site.x))
