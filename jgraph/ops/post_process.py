"""The last step of an SSD detector as one op with outputs of a fixed size, as .tflite files have it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jgraph.ir import Op
from jgraph.ir.range_rules import NotQuantized
from jgraph.numerics.arrays import Array
from jgraph.ops.base import check_float, check_length


@dataclass(frozen=True)
class DetectionPostProcess(Op):
    """Decodes boxes from their anchors, and keeps the best that do not overlap: `TFLite_Detection_PostProcess`.

    Takes offsets [batch, anchors, 4 or more], scores [batch, anchors, classes] and anchors [anchors, 4], whose
    coordinates are y, x, height and width. A score beyond `num_classes` is the background's, and comes first. Gives
    boxes as top, left, bottom and right, their classes, their scores and how many there are, all as floats. The rows
    past that count are zero.

    Boxes of all classes compete with one another, unless `use_regular_nms` is set.
    """

    max_detections: int
    num_classes: int
    nms_score_threshold: float
    nms_iou_threshold: float
    y_scale: float
    x_scale: float
    h_scale: float
    w_scale: float
    max_classes_per_detection: int = 1
    detections_per_class: int = 100
    use_regular_nms: bool = False
    ranges = NotQuantized()

    def __call__(self, offsets: Array, scores: Array, anchors: Array) -> tuple[Array, ...]:
        check_float(offsets, scores, anchors)
        if scores.ndim != 3 or offsets.shape[:2] != scores.shape[:2] or anchors.shape != (scores.shape[1], 4):
            raise ValueError("it needs offsets and scores for each of its anchors")
        if scores.shape[2] - self.num_classes not in (0, 1):
            raise ValueError(f"it needs scores for {self.num_classes} classes, and perhaps for the background")
        check_length(self.max_detections * max(self.max_classes_per_detection, self.num_classes))
        select = self._select_by_class if self.use_regular_nms else self._select_together
        boxes, scores = self._decode(offsets, anchors), scores[..., -self.num_classes :]
        return tuple(jax.vmap(select)(boxes, scores))

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index < 2 and axis == 0

    def _decode(self, offsets: Array, anchors: Array) -> Array:
        centres = (
            offsets[..., :2] / np.array([self.y_scale, self.x_scale], np.float32) * anchors[:, 2:] + anchors[:, :2]
        )
        halves = 0.5 * jnp.exp(offsets[..., 2:4] / np.array([self.h_scale, self.w_scale], np.float32)) * anchors[:, 2:]
        return jnp.concatenate([centres - halves, centres + halves], -1)

    def _select_together(self, boxes: Array, scores: Array) -> tuple[Array, ...]:
        """Suppresses by each anchor's best score, and gives a row for each of a kept box's best classes."""
        count = min(self.max_classes_per_detection, self.num_classes)
        best, classes = jax.lax.top_k(scores, count)
        kept, is_found = self._suppress(boxes, best[:, 0], self.max_detections)
        rows = (jnp.repeat(boxes[kept], count, 0), classes[kept].ravel(), best[kept].ravel())
        return self._outputs(rows, jnp.repeat(is_found, count), is_found.sum())

    def _select_by_class(self, boxes: Array, scores: Array) -> tuple[Array, ...]:
        """Suppresses within each class, and keeps the best of all that remain."""
        count = min(self.detections_per_class, self.max_detections)
        kept, is_found = jax.vmap(functools.partial(self._suppress, boxes, count=count))(scores.T)
        candidates = jnp.where(is_found, jnp.take_along_axis(scores.T, kept, 1), -np.inf).ravel()
        best, order = jax.lax.top_k(candidates, min(self.max_detections, len(candidates)))
        is_found = best > -np.inf
        return self._outputs((boxes[kept.ravel()[order]], order // count, best), is_found, is_found.sum())

    def _suppress(self, boxes: Array, scores: Array, count: int) -> tuple[Array, Array]:
        """The `count` anchors that greedy suppression keeps, the best first, and whether each is a real find."""
        lows, highs = boxes[:, :2], boxes[:, 2:]
        areas = _area(highs - lows)

        def take_best(remaining: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            best = jnp.argmax(remaining)
            shared = _area(jnp.maximum(jnp.minimum(highs, highs[best]) - jnp.maximum(lows, lows[best]), 0))
            overlaps = (
                (areas > 0) & (areas[best] > 0) & (shared / (areas + areas[best] - shared) > self.nms_iou_threshold)
            )
            is_dropped = overlaps | (jnp.arange(len(boxes)) == best)
            return jnp.where(is_dropped, -np.inf, remaining), (best, remaining[best] > -np.inf)

        candidates = jnp.where(scores >= self.nms_score_threshold, scores, -np.inf)
        return jax.lax.scan(take_best, candidates, length=count)[1]

    def _outputs(self, rows: tuple[Array, Array, Array], is_found: Array, count: Array) -> tuple[Array, ...]:
        """Boxes, classes and scores at their full length, with zeros where nothing was found, and then the count."""
        boxes, classes, scores = rows
        missing = self.max_detections * self.max_classes_per_detection - len(is_found)
        return (
            jnp.pad(jnp.where(is_found[:, None], boxes, 0), ((0, missing), (0, 0))),
            jnp.pad(jnp.where(is_found, classes, 0), (0, missing)).astype(scores.dtype),
            jnp.pad(jnp.where(is_found, scores, 0), (0, missing)),
            count.astype(scores.dtype),
        )


def _area(sides: Array) -> Array:
    return sides[:, 0] * sides[:, 1]
