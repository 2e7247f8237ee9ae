"""ONNX's own node tests, for every op that jgraph reads."""

import re
import warnings

from onnx.backend.test.case.node import collect_testcases

from jgraph.formats.onnx.readers import READERS

# Patterns of test names, and why jgraph refuses those models.
REFUSED = {
    r"batchnorm_.*_training_mode": "batch normalization in training mode",
    r"e8m0": "float8e8m0 tensors",
    r"identity_(sequence|opt)|loop13_seq|sequence_insert|split_to_sequence_no": "inputs or outputs that are no tensors",
    r"^test_not_|scan_sum$": "opset 1, and Scan of opset 8",
    r"scatter.*_mean": "scattering with a mean",
}
# Patterns of test names, and why jgraph only carries those nodes through.
CARRIED = {
    r"equal_string": "strings",
    r"training_dropout(_default)?(_mask)?$": "dropout whose training mode is an input",
    r"if_seq|split_to_sequence_\d|loop11": "a sequence or a stack whose length the data decides",
    r"maxpool_with_argmax_2d_precomputed_strides": "MaxPool's positions in column-major order",
}
# Patterns of test names, and why jgraph's values differ from the test's.
DIFFERENT = {
    r"cast(like)?_FLOAT(16)?_to_INT[24]": "the test casts a float out of range, for which ONNX defines no result",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the test counts the positions that `ceil_mode` adds past the padding, which ONNX Runtime does not"
    ),
    r"maxunpool_export_with_output_shape": "the test counts positions in the default shape, unlike ONNX Runtime",
    r"^test_dft(_axis)?(_opset19)?$": "the test wants zeros to 1e-7 beside values over 500, in float32",
    r"^test_dft_inverse(_opset19)?$": "where the result is zero, the test wants the rounding error of NumPy's own FFT",
}


def _op_types(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from _op_types(attribute.g)


def _collect():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    # An "expanded" case repeats another with the op's function body in its place.
    return [c for c in cases if "_expanded" not in c.name and READERS.keys() >= set(_op_types(c.model.graph))]


def matching(patterns):
    return [case for case in ALL_CASES if any(re.search(pattern, case.name) for pattern in patterns)]


ALL_CASES = _collect()
_EXCLUDED_NAMES = {case.name for case in matching([*REFUSED, *CARRIED, *DIFFERENT])}
CASES = [case for case in ALL_CASES if case.name not in _EXCLUDED_NAMES]
