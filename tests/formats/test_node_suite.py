import math
import re
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import jgraph as jg
from jgraph.formats.onnx import from_model, to_model
from tests.formats.node_suite import CARRIED, CASES, DIFFERENT, REFUSED, matching
from tests.ops.running import as_list, plain

QUICK_CASES_PER_OP = 2
SHAPE_INPUTS = re.compile(
    "shape|axes|axis|starts|ends|steps|split|repeats|pads|roi|scales|sizes?|K|depth|(output|image|block)_shape|"
    "dft_length|frame_(step|length)|ratio|training_mode|position"
)
# Ops whose results follow from constants and shapes alone. Only these may be folded as they are loaded.
ONLY_SHAPES = ("Range", "ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow")
FOLDED = (*ONLY_SHAPES, "Constant", "EyeLike", "Shape", "Size")


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def constant_inputs(model):
    """The inputs that decide shapes or are attributes in jgraph, which real models give as constants."""
    for node in model.graph.node:
        formals = onnx.defs.get_schema(node.op_type, domain=node.domain).inputs
        for name, formal in zip(node.input, formals):
            if SHAPE_INPUTS.fullmatch(formal.name) or node.op_type in ONLY_SHAPES:
                yield name


def load(case):
    """The case's graph, and the inputs that are left."""
    names = [value.name for value in case.model.graph.input]
    inputs = dict(zip(names, map(as_array, case.data_sets[0][0])))
    fixed = set(constant_inputs(case.model)) & inputs.keys()
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    model.graph.initializer.extend(numpy_helper.from_array(inputs.pop(name), name) for name in sorted(fixed))
    del model.graph.input[:]
    model.graph.input.extend(value for value in case.model.graph.input if value.name in inputs)
    return from_model(model, shapes={name: value.shape for name, value in inputs.items()}), inputs


def check(results, case):
    for result, expected in zip(results, map(as_array, case.data_sets[0][1]), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        # The tolerances of ONNX's own runner.
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(result, expected)
        else:
            np.testing.assert_allclose(result.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


def quick_and_exhaustive(cases):
    """A few evenly spread cases of each op run always, and the rest with the exhaustive tests."""
    by_op = defaultdict(list)
    for case in cases:
        by_op[case.model.graph.node[0].op_type].append(case)
    for group in by_op.values():
        step = math.ceil(len(group) / QUICK_CASES_PER_OP)
        for index, case in enumerate(group):
            yield pytest.param(case, id=case.name, marks=[pytest.mark.exhaustive] if index % step else [])


@pytest.mark.parametrize("case", list(quick_and_exhaustive(CASES)))
def test_node(case):
    graph, inputs = load(case)
    assert not any(isinstance(node.op, jg.ops.Foreign) for node in graph.nodes)
    if not any(node.op_type in FOLDED for node in case.model.graph.node):
        assert graph.outputs[0] not in graph.constants and inputs
    on_host = any(node.op.runs_on_host for node in graph.nodes)
    check(as_list(jg.compile(graph)(inputs)) if on_host else plain(graph)(inputs), case)
    onnx.checker.check_model(to_model(graph), full_check=True)


@pytest.mark.parametrize("case", matching(CARRIED), ids=lambda case: case.name)
def test_carried_node(case):
    graph = from_model(case.model)
    assert any(isinstance(node.op, jg.ops.Foreign) for node in graph.nodes)
    onnx.checker.check_model(to_model(graph), full_check=True)


@pytest.mark.parametrize("case", matching(REFUSED), ids=lambda case: case.name)
def test_refused_node(case):
    with pytest.raises(jg.Error):
        from_model(case.model)


def test_every_exclusion_names_a_case():
    assert all(matching([pattern]) for pattern in (*REFUSED, *CARRIED, *DIFFERENT))
