"""The op versions and non-standard ops that ONNX's node tests miss, against ONNX Runtime."""

import numpy as np
import pytest

from jgraph.formats.onnx import from_model
from tests.formats.models import unary
from tests.ops.cases import ints, positive, real, reseed
from tests.ops.running import assert_runs_as

reseed()
IMAGE = (2, 4, 5, 6)
CONSTANTS = {
    "up": np.float32([1, 1, 2, 1.5]),
    "down": np.float32([1, 1, 0.6, 0.7]),
    "mixed": np.float32([1, 1, 0.6, 2]),
    "nothing": np.float32([]),
    "sizes": ints(2, 4, 7, 4),
    "groups": positive(2),
    "channels": positive(4),
    "row": positive(6),
    "sample": positive(4, 5, 6),
    "kernel": real(4, 2, 3, 3),
    "two": ints(2),
    "grid": real(2, 3, 3, 2, low=-1.2, high=1.2),
    "indices": ints(1, 0).reshape(1, 1, 1, 2),
    "updates": real(1, 1, 1, 2),
}
CASES = [
    (7, "y = Softmax(x)"),
    (11, "y = Softmax<axis = 2>(x)"),
    (11, "y = Softmax<axis = 3>(x)"),
    (12, "y = LogSoftmax<axis = -3>(x)"),
    (11, "y = Hardmax(x)"),
    (9, "y = Slice<starts = [1, -3], ends = [9223372036854775807, -1], axes = [1, 3]>(x)"),
    (9, "y = Slice<starts = [0, 1], ends = [1, 3]>(x)"),
    (7, "y = Pad<pads = [0, 0, 1, 2, 0, 0, -1, 1], value = 1.5>(x)"),
    (10, 'y = Pad<pads = [0, 0, 1, 2, 0, 0, 2, 1], mode = "reflect">(x)'),
    (7, "y = Clip<min = -1.0, max = 0.5>(x)"),
    (10, "y = Clip<min = 0.0>(x)"),
    (11, "low = ReduceMean<keepdims = 0>(x) y = Clip(x, low)"),
    (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 3.0]>(x)"),
    (7, 'y = Upsample<scales = [1.0, 1.0, 2.0, 1.5], mode = "linear">(x)'),
    (9, "y = Upsample(x, up)"),
    (10, "y = Resize(x, up)"),
    (10, "y = Resize(x, down)"),
    (10, "y = Resize(x, mixed)"),
    (10, 'y = Resize<mode = "linear">(x, down)'),
    (11, 'y = Resize<mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel">(x, nothing, up)'),
    (11, 'y = Resize<coordinate_transformation_mode = "tf_half_pixel_for_nn">(x, nothing, nothing, sizes)'),
    (11, "a, y = Split<axis = 3, split = [2, 4]>(x)"),
    (13, "a, y, b = Split<axis = -1>(x)"),
    (11, "a = Unsqueeze<axes = [0, -1]>(x) y = Squeeze<axes = [0]>(a)"),
    (11, "y = ReduceSum<axes = [1, -1]>(x)"),
    (17, "y = ReduceL2<axes = [1], keepdims = 0>(x)"),
    (9, "y, i = TopK<k = 2, axis = 1>(x)"),
    (10, "y, i = TopK(x, two)"),
    (9, "y = Scatter<axis = 3>(x, indices, updates)"),
    (7, "y, mask = Dropout<ratio = 0.5>(x)"),
    (8, "a = Neg(x) b = Abs(x) y = Mean(x, a, b)"),
    (7, "y = BatchNormalization<spatial = 1>(x, channels, channels, channels, channels)"),
    (7, "y = BatchNormalization<spatial = 0>(x, sample, sample, sample, sample)"),
    (7, "y = GlobalLpPool<p = 3>(x)"),
    (16, 'y = GridSample<mode = "bicubic", padding_mode = "border">(x, grid)'),
    (9, "y = MeanVarianceNormalization(x)"),
    (10, "y = ThresholdedRelu<alpha = 0.5>(x)"),
    (11, "y = ConvTranspose<strides = [2, 2], output_shape = [10, 12]>(x, kernel)"),
    (11, 'y = ConvTranspose<strides = [4, 2], auto_pad = "SAME_UPPER">(x, kernel)'),
    (7, "y = Affine<alpha = 2.0, beta = -1.0>(x)"),
    (7, "y = ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0, 4.0]>(x)"),
    (7, "y = Crop<border = [1, 2, 0, 1]>(x)"),
    (7, "y = Crop<border = [1, 2, 0, 0], scale = [2, 3]>(x)"),
    (17, "y = com.microsoft.BiasGelu(x, row)"),
    (17, "y = com.microsoft.FastGelu(x)"),
    (17, "y = com.microsoft.QuickGelu(x)"),
    (17, "y = SimplifiedLayerNormalization(x, row)"),
    (17, "a = ReduceSum<keepdims = 0>(x, two) y = com.microsoft.SkipLayerNormalization(a, a, row, row, row)"),
    (17, "a = ReduceSum<keepdims = 0>(x, two) y = com.microsoft.SkipSimplifiedLayerNormalization(a, a, row)"),
    (17, "s = SplitToSequence<axis = 1, keepdims = 0>(x) y = ConcatFromSequence<axis = 3, new_axis = 1>(s)"),
]


@pytest.mark.parametrize(("opset", "nodes"), CASES)
def test_matches_onnx_runtime(opset, nodes):
    model, inputs = unary(nodes, IMAGE, opset, **{name: value for name, value in CONSTANTS.items() if name in nodes})
    assert_runs_as(from_model(model), model, inputs)


def test_group_normalization_of_opset_18_has_parameters_per_group():
    old, inputs = unary("y = GroupNormalization<num_groups = 2>(x, g, g)", IMAGE, 18, g=np.float32([2, 3]))
    new, _ = unary("y = GroupNormalization<num_groups = 2>(x, g, g)", IMAGE, 21, g=np.float32([2, 2, 3, 3]))
    assert_runs_as(from_model(old), new, inputs)
