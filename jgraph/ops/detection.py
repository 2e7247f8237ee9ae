"""The ops that detectors end with: choosing among overlapping boxes, and pooling the features inside boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jgraph.ir import Descriptor, Op
from jgraph.ir.descriptor import UNNAMED
from jgraph.ir.range_rules import Measured, NotQuantized
from jgraph.numerics.arrays import Array
from jgraph.ops.base import check_float, check_indices, widen

# The example's count of boxes. It is small, so that "the best k of them" is seen to vary with it too.
_EXAMPLE_COUNT = 2


@dataclass(frozen=True)
class NonMaxSuppression(Op):
    """Keeps each class's best boxes, and drops those that overlap a better one by more than `iou_threshold`.

    Takes boxes [batch, boxes, 4] and scores [batch, classes, boxes]. A box is two opposite corners, or with
    `center_point_box` its centre and then its size. Gives a row (sample, class, box) for each box that is kept, by
    sample and class, the best first. The data decides how many rows there are, so this op runs on the host.
    """

    center_point_box: bool = False
    ranges = NotQuantized()
    folds = False
    runs_on_host = True

    def __call__(
        self,
        boxes: Array,
        scores: Array,
        max_output_boxes_per_class: Array = None,
        iou_threshold: Array = None,
        score_threshold: Array = None,
    ) -> np.ndarray:
        self.describe([boxes, scores])
        most = _scalar(max_output_boxes_per_class, 0)
        largest_overlap = np.float32(_scalar(iou_threshold, 0))
        if not 0 <= largest_overlap <= 1:
            raise ValueError("its IoU threshold must be between 0 and 1")
        scores = np.asarray(scores)
        passes = np.ones(scores.shape, bool) if score_threshold is None else scores > _scalar(score_threshold, 0)
        lows, highs = self._corners(np.asarray(boxes, np.float32))
        rows = []
        for sample, label in np.argwhere(passes.any(-1)):
            candidates = np.flatnonzero(passes[sample, label])
            best_first = candidates[np.argsort(-scores[sample, label, candidates], kind="stable")]
            kept = _suppress(lows[sample], highs[sample], best_first, largest_overlap, most)
            rows += [(sample, label, box) for box in kept]
        return np.array(rows, np.int64).reshape(-1, 3)

    def describe(self, inputs: Sequence[Array]) -> tuple[Descriptor, ...]:
        boxes, scores = inputs[:2]
        check_float(boxes, scores)
        if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
            raise ValueError("it needs boxes [batch, boxes, 4] and scores [batch, classes, boxes]")
        return (Descriptor((_EXAMPLE_COUNT, 3), np.dtype(np.int64), (UNNAMED, None)),)

    def _corners(self, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        first, second = boxes[..., :2], boxes[..., 2:]
        if self.center_point_box:
            return first - second / 2, first + second / 2
        return np.minimum(first, second), np.maximum(first, second)


def _scalar(value: Array, default: float) -> float:
    return default if value is None or not value.size else value.item()


def _suppress(lows: np.ndarray, highs: np.ndarray, order: np.ndarray, largest_overlap: Array, most: float) -> list[int]:
    """Greedy suppression among the boxes that `order` lists."""
    kept: list[int] = []
    while order.size and len(kept) < most:
        best, order = order[0], order[1:]
        kept.append(best)
        sides = np.minimum(highs[order], highs[best]) - np.maximum(lows[order], lows[best])
        shared = np.maximum(sides, 0).prod(-1)
        union = (highs[order] - lows[order]).prod(-1) + (highs[best] - lows[best]).prod() - shared
        overlap = np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)
        order = order[~(overlap > largest_overlap)]
    return kept


@dataclass(frozen=True)
class RoiAlign(Op):
    """Pools each region of channels-first images to a fixed size, by bilinear sampling (He et al., 2017).

    Takes images, regions [regions, 4] as x0, y0, x1, y1, and each region's index in the batch. Each cell of the output
    pools `sampling_ratio` samples along each axis, or about one for each pixel if that is 0.
    """

    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0
    spatial_scale: float = 1.0
    mode: Literal["avg", "max"] = "avg"
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel"
    ranges = Measured()

    def __call__(self, x: Array, rois: Array, batch_indices: Array) -> Array:
        check_float(x, rois)
        check_indices(batch_indices)
        if x.ndim != 4 or batch_indices.ndim != 1 or rois.shape != (len(batch_indices), 4):
            raise ValueError("it needs images, regions [regions, 4] and an index for each region")
        if not len(rois):
            return jnp.zeros((0, x.shape[1], self.output_height, self.output_width), x.dtype)
        images = jnp.moveaxis(widen(x), 1, -1)
        pooled = jax.vmap(self._pool, (None, 0, 0))(images, jax.lax.stop_gradient(widen(rois)), batch_indices)
        return jnp.moveaxis(pooled, -1, 1).astype(x.dtype)

    def _pool(self, images: Array, roi: Array, sample: Array) -> Array:
        """One region, as [height, width, channels]. Pairs hold the vertical value, then the horizontal one."""
        half_pixel = self.coordinate_transformation_mode == "half_pixel"
        start, end = roi.reshape(2, 2)[:, ::-1] * self.spatial_scale - (0.5 if half_pixel else 0)
        cells = (self.output_height, self.output_width)
        cell_size = (end - start if half_pixel else jnp.maximum(end - start, 1)) / np.array(cells, roi.dtype)
        counts = (self.sampling_ratio,) * 2 if self.sampling_ratio else jnp.ceil(cell_size).clip(0).astype(np.int32)

        def taps(axis: int, step: Array) -> list[tuple[Array, Array]]:
            """The two pixels around each cell's sample along one axis, with their weights."""
            size = images.shape[1 + axis]
            cell_starts = start[axis] + np.arange(cells[axis], dtype=roi.dtype) * cell_size[axis]
            position = cell_starts + (step.astype(roi.dtype) + 0.5) * cell_size[axis] / counts[axis]
            inside = (position >= -1) & (position <= size)
            position = position.clip(0, size - 1)
            low = position.astype(np.int32)
            return [(low, inside * (1 - position + low)), (jnp.minimum(low + 1, size - 1), inside * (position - low))]

        def add_sample(number: Array, pooled: Array) -> Array:
            row, column = jnp.divmod(number, counts[1])
            terms = jnp.stack(
                [
                    images[sample, rows[:, None], columns] * (row_weights[:, None] * column_weights)[..., None]
                    for rows, row_weights in taps(0, row)
                    for columns, column_weights in taps(1, column)
                ]
            )
            if self.mode == "avg":
                return pooled + terms.sum(0)
            # As ONNX defines it, this is the largest weighted pixel and not the largest sample.
            return jnp.where(number == 0, terms.max(0), jnp.maximum(pooled, terms.max(0)))

        total = counts[0] * counts[1]
        pooled = jax.lax.fori_loop(0, total, add_sample, jnp.zeros((*cells, images.shape[-1]), images.dtype))
        return pooled / jnp.maximum(total, 1) if self.mode == "avg" else pooled
