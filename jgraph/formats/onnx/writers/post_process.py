"""Writes `DetectionPostProcess`, which ONNX lacks, as arithmetic around a NonMaxSuppression."""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from jgraph import ops
from jgraph.errors import UnsupportedError
from jgraph.formats.onnx.emitter import OnnxEmitter
from jgraph.formats.onnx.writers.table import writes
from jgraph.ir import Node

Add = Callable[..., str]


@writes(ops.DetectionPostProcess)
def _detection_post_process(e: OnnxEmitter, node: Node, op: ops.DetectionPostProcess) -> None:
    e.require(13)
    if e.graph.descriptors[node.inputs[1]].dims[0] != 1:
        raise UnsupportedError(f"ONNX has a form for {node} only with a batch of 1. Save it with shapes=.")
    add = functools.partial(e.add, node)
    boxes = _decode(add, op, node.inputs[0], node.inputs[2])
    scores = _columns(add, add("Squeeze", node.inputs[1], np.array([0])), -op.num_classes, op.num_classes + 1)
    # ONNX keeps the scores above its threshold, and this op also those on it.
    thresholds = np.float32(op.nms_iou_threshold), np.nextafter(np.float32(op.nms_score_threshold), -np.inf)

    def suppress(by_class: str, most: int) -> str:
        """A row of (class, anchor) for each box that is kept."""
        candidates = add("Unsqueeze", add("Transpose", by_class), np.array([0]))
        return _columns(add, add("NonMaxSuppression", boxes, candidates, np.array(most), *thresholds), 1, 3)

    if op.use_regular_nms:
        pairs = suppress(scores, op.detections_per_class)
        found = add("GatherND", add("Transpose", scores), pairs)
        best, order = _top(e, node, found, add("Min", add("Shape", found), np.array([op.max_detections])))
        pairs = add("Gather", pairs, order)
        classes, anchors = (add("Gather", pairs, np.array(column), axis=1) for column in (0, 1))
        count = add("Shape", anchors)
    else:
        per_box = min(op.max_classes_per_detection, op.num_classes)
        best, classes = _top(e, node, scores, np.array([per_box]))
        kept = _columns(add, suppress(_columns(add, best, 0, 1), op.max_detections), 1, 2)
        count = _columns(add, add("Shape", kept), 0, 1)
        best, classes, anchors = (
            add("Reshape", rows, np.array([-1]))
            for rows in (
                add("Gather", best, kept),
                add("Gather", classes, kept),
                add("Tile", kept, np.array([1, per_box])),
            )
        )
    length = op.max_detections * op.max_classes_per_detection
    rows = (add("Gather", boxes, anchors, axis=1), add("Cast", classes, to=TensorProto.FLOAT), best)
    for output, values, shape in zip(node.outputs, rows, ((1, length, 4), (1, length), (1, length))):
        flat = add("Concat", add("Reshape", values, np.array([-1])), np.zeros(shape, np.float32).ravel(), axis=0)
        step = replace(node, name=e.fresh(f"{node.name}/rows"), outputs=(output,))
        e.finish(step, "Reshape", _columns(add, flat, 0, int(np.prod(shape))), np.array(shape))
    for output in node.outputs[3:]:
        e.finish(replace(node, outputs=(output,)), "Cast", count, to=TensorProto.FLOAT)


def _decode(add: Add, op: ops.DetectionPostProcess, offsets: str, anchors: str) -> str:
    """Each anchor's box as top, left, bottom and right."""
    sizes = _columns(add, anchors, 2, 4)
    shifts = add("Div", _columns(add, offsets, 0, 2), np.array([op.y_scale, op.x_scale], np.float32))
    centres = add("Add", add("Mul", shifts, sizes), _columns(add, anchors, 0, 2))
    growths = add("Exp", add("Div", _columns(add, offsets, 2, 4), np.array([op.h_scale, op.w_scale], np.float32)))
    halves = add("Mul", add("Mul", growths, np.float32(0.5)), sizes)
    return add("Concat", add("Sub", centres, halves), add("Add", centres, halves), axis=-1)


def _columns(add: Add, x: str, start: int, end: int) -> str:
    return add("Slice", x, np.array([start]), np.array([end]), np.array([-1]))


def _top(e: OnnxEmitter, node: Node, x: str, count: str | np.ndarray) -> tuple[str, str]:
    """The largest values along the last axis, and their positions."""
    name = e.fresh(f"{node.name}/TopK")
    values, positions = e.fresh(f"{name}:0"), e.fresh(f"{name}:1")
    e.finish(replace(node, name=name, outputs=(values, positions)), "TopK", x, count)
    return values, positions
