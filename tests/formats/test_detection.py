"""NonMaxSuppression and RoiAlign against ONNX Runtime, and the ops that follow them."""

import numpy as np
import onnx
import pytest

import jgraph as jg
from jgraph.formats.onnx import from_model, to_model
from tests.formats.models import op_names, parse
from tests.ops.cases import ints, real
from tests.ops.running import as_list, assert_close
from tests.support import run_ort


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("limits", ["", ", most", ", most, iou", ", most, iou, least", ', most, "", least'])
def test_suppression(centred, limits):
    text = f"""(float[n, m, 4] boxes, float[n, 3, m] scores) => (int64[k, 3] y) {{
        y = NonMaxSuppression<center_point_box = {centred}>(boxes, scores{limits}) }}"""
    model = parse(text, 11, most=ints(9), iou=np.float32([0.25]), least=np.float32([0.5]))
    run, rng = jg.compile(from_model(model)), np.random.default_rng(0)
    for count in (1, 5, 40, 40, 200):
        # Whole coordinates and coarse scores give ties, flipped corners, empty boxes and overlaps of just the limit.
        inputs = {"boxes": rng.integers(0, 6, (2, count, 4)), "scores": rng.integers(0, 9, (2, 3, count)) / 8}
        inputs = {name: value.astype(np.float32) for name, value in inputs.items()}
        np.testing.assert_array_equal(run(inputs), run_ort(model, inputs))


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize(
    "attributes", ["sampling_ratio = 0", "sampling_ratio = 2", 'mode = "max", sampling_ratio = 1', 'mode = "max"']
)
def test_roi_align(opset, attributes):
    text = f"""(float[2, 3, 9, 11] x, float[k, 4] rois, int64[k] samples) => (float[k, 3, 2, 3] y) {{
        y = RoiAlign<output_height = 2, output_width = 3, spatial_scale = 0.5, {attributes}>(x, rois, samples) }}"""
    model = parse(text, opset)
    starts = real(12, 2, low=-5, high=18)
    rois = np.concatenate([starts, starts + real(12, 2, low=0.2, high=20)], 1)
    inputs = {"x": real(2, 3, 9, 11), "rois": rois, "samples": ints(*[0, 1] * 6)}
    graph, expected = from_model(model), [run_ort(model, inputs)]
    assert_close([np.asarray(jg.compile(graph)(inputs))], expected)
    assert_close([run_ort(graph, inputs)], expected)


def two_stage_detector():
    text = """(float[1, 3, 8, 8] x) => (float[k, 4] found, float[k, 2] classes, float[j] best) {
        [body] f = Conv<pads = [1, 1, 1, 1]>(x, w)  rows = Reshape(f, shape)  b, s = Split<axis = 1>(rows, parts)
        t = Transpose<perm = [0, 2, 1]>(b)  boxes = Abs(t)  scores = Sigmoid(s)
        [nms] kept = NonMaxSuppression(boxes, scores, most, iou, least)
        samples = Gather<axis = 1>(kept, zero)  index = Gather<axis = 1>(kept, two)
        all = Gather(boxes, zero)  found = Gather(all, index)
        pooled = RoiAlign<output_height = 2, output_width = 2, sampling_ratio = 2>(f, found, samples)
        flat = Flatten(pooled)  [head] classes = Gemm(flat, v)
        top = ReduceMax<axes = [1], keepdims = 0>(classes)  count = Shape(top)  k = Min(count, three)
        best, order = TopK(top, k) }"""
    numbers = {"zero": np.int64(0), "two": np.int64(2), "three": ints(3), "most": ints(20)}
    limits = {"iou": np.float32([0.3]), "least": np.float32([0.9])}
    return parse(
        text, 17, w=real(5, 3, 3, 3) / 3, v=real(20, 2), shape=ints(1, 5, 64), parts=ints(4, 1), **numbers, **limits
    )


def test_sizes_after_suppression_follow_the_data():
    model = two_stage_detector()
    graph = from_model(model)
    assert not any("." in name for name in op_names(graph)) and graph.descriptor("found").dims == ("k", 4)
    assert graph.descriptor("best").dims == ("j",)
    saved, run = to_model(graph), jg.compile(graph)
    onnx.checker.check_model(saved, full_check=True)
    counts = set()
    for x in (real(1, 3, 8, 8), real(1, 3, 8, 8) / 3, np.zeros((1, 3, 8, 8), np.float32)):
        expected = as_list(run_ort(model, x))
        assert_close(as_list(run(x)), expected, 1e-4)
        assert_close(as_list(run_ort(saved, x)), expected)
        counts.add(len(expected[0]))
    assert 0 in counts and max(counts) > 3


def test_a_quantized_detector_keeps_its_suppression():
    quantized = jg.quantize(from_model(two_stage_detector()), real(32, 3, 8, 8), "w8a8-fast")
    saved = to_model(quantized)
    onnx.checker.check_model(saved, full_check=True)
    assert "body" in quantized.weights and "NonMaxSuppression" in [node.op_type for node in saved.graph.node]
    x = real(1, 3, 8, 8)
    assert_close(as_list(jg.compile(quantized, integer=True)(x)), as_list(run_ort(saved, x)), 1e-4)


@pytest.mark.parametrize(("by_class", "classes_per_box"), [(False, 1), (False, 2), (True, 1)])
def test_litert_post_processing_is_written_with_onnxs_suppression(by_class, classes_per_box):
    op = jg.ops.DetectionPostProcess(8, 3, 0.7, 0.4, 10.0, 10.0, 5.0, 5.0, classes_per_box, 3, by_class)
    builder = jg.GraphBuilder()
    names = [builder.input(name, jg.Descriptor((1, 40, 4), np.float32)) for name in ("offsets", "scores")]
    graph = builder.build(builder.add_node(op, *names, real(40, 4, low=0.2, high=0.8)).outputs)
    model, run = to_model(graph), jg.compile(graph)
    onnx.checker.check_model(model, full_check=True)
    for highest in (1, 0.72, 0.5):
        inputs = {"offsets": real(1, 40, 4), "scores": real(1, 40, 4, low=0, high=highest)}
        assert_close(as_list(run_ort(model, inputs)), list(map(np.asarray, as_list(run(inputs)))))
