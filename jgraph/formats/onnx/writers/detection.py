"""Writers of the ops that detectors end with."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from jgraph import ops
from jgraph.errors import UnsupportedError
from jgraph.formats.onnx.emitter import Emitter
from jgraph.formats.onnx.writers.table import integers, with_all_outputs, write_regular, writes
from jgraph.ir import Node

_NO_END = np.iinfo(np.int64).max


@writes(ops.RoiAlign)
def _roi_align(e: Emitter, node: Node, op: ops.RoiAlign) -> None:
    """Before opset 16 there is one mode, and no attribute for it."""
    mode = op.coordinate_transformation_mode
    write_regular(e, node, op, coordinate_transformation_mode=None if e.opset < 16 and mode != "half_pixel" else mode)


@writes(ops.DetectionPostProcess)
def _post_process(e: Emitter, node: Node, op: ops.DetectionPostProcess) -> None:
    """Decodes the boxes, suppresses with ONNX's op, and pads what is left to the fixed length."""
    offsets, scores, anchors = node.inputs
    descriptor = e.descriptor(scores)
    if descriptor is None or descriptor.dims[0] != 1:
        raise UnsupportedError(f"ONNX has a form for {node} only with a batch of 1. Pass shapes= to save.")
    e.require(13)

    def columns(tensor: str, start: int, end: int) -> str:
        return e.add(node, "Slice", tensor, integers([start]), integers([end]), integers([-1]))

    sizes = columns(anchors, 2, 4)
    shifts = e.add(node, "Div", columns(offsets, 0, 2), np.array([op.y_scale, op.x_scale], np.float32))
    centres = e.add(node, "Add", e.add(node, "Mul", shifts, sizes), columns(anchors, 0, 2))
    growth = e.add(
        node, "Exp", e.add(node, "Div", columns(offsets, 2, 4), np.array([op.h_scale, op.w_scale], np.float32))
    )
    halves = e.add(node, "Mul", e.add(node, "Mul", growth, np.float32(0.5)), sizes)
    boxes = e.add(node, "Concat", e.add(node, "Sub", centres, halves), e.add(node, "Add", centres, halves), axis=-1)
    select = _select_by_class if op.use_regular_nms else _select_together
    kept, classes, best, count = select(e, node, op, boxes, columns(scores, -op.num_classes, _NO_END))
    results = (
        e.add(node, "Gather", boxes, kept, axis=1),
        e.add(node, "Unsqueeze", e.add(node, "Cast", classes, to=TensorProto.FLOAT), integers([0])),
        e.add(node, "Unsqueeze", best, integers([0])),
    )
    length = op.max_detections * op.max_classes_per_detection
    outputs = with_all_outputs(e, node, 4).outputs
    for output, rows, shape in zip(outputs, results, ((1, length, 4), (1, length), (1, length))):
        padded = e.add(node, "Concat", rows, np.zeros(shape, np.float32), axis=1)
        step = replace(node, name=e.fresh(f"{node.name}/slice"), outputs=(output,))
        e.finish(step, "Slice", padded, integers([0]), integers([length]), integers([1]))
    e.finish(replace(node, outputs=outputs[3:]), "Cast", count, to=TensorProto.FLOAT)


def _suppress(e: Emitter, node: Node, op: ops.DetectionPostProcess, boxes: str, scores: str, most: int) -> str:
    # ONNX keeps the scores above its threshold, and this op those that equal it too.
    least = np.nextafter(np.array([op.nms_score_threshold], np.float32), np.float32(-np.inf))
    return e.add(
        node, "NonMaxSuppression", boxes, scores, integers([most]), np.array([op.nms_iou_threshold], np.float32), least
    )


def _select_together(e: Emitter, node: Node, op: ops.DetectionPostProcess, boxes: str, scores: str) -> tuple[str, ...]:
    """Each row's anchor, class and score, and how many anchors were kept. A kept one gives its best few classes."""
    per_anchor = min(op.max_classes_per_detection, op.num_classes)
    top = e.add(node, "Transpose", e.add(node, "ReduceMax", scores, integers([2])), perm=(0, 2, 1))
    kept = e.add(node, "Gather", _suppress(e, node, op, boxes, top, op.max_detections), integers([2]), axis=1)
    anchors = e.add(node, "Squeeze", kept, integers([1]))
    best, classes = e.add_all(
        node, "TopK", e.add(node, "Gather", scores, anchors, axis=1), integers([per_anchor]), count=2
    )
    repeated = e.add(node, "Expand", kept, integers([1, per_anchor]))
    return (
        *(e.add(node, "Reshape", x, integers([-1])) for x in (repeated, classes, best)),
        e.add(node, "Shape", anchors),
    )


def _select_by_class(e: Emitter, node: Node, op: ops.DetectionPostProcess, boxes: str, scores: str) -> tuple[str, ...]:
    """Each row's anchor, class and score, and how many rows there are."""
    by_class = e.add(node, "Transpose", scores, perm=(0, 2, 1))
    kept = _suppress(e, node, op, boxes, by_class, min(op.detections_per_class, op.max_detections))
    candidates = e.add(node, "GatherND", by_class, kept)
    count = e.add(node, "Min", e.add(node, "Shape", candidates), integers([op.max_detections]))
    best, order = e.add_all(node, "TopK", candidates, count, count=2)
    rows = e.add(node, "Gather", kept, order)
    return (
        e.add(node, "Gather", rows, integers(2), axis=1),
        e.add(node, "Gather", rows, integers(1), axis=1),
        best,
        count,
    )
