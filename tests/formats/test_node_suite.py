import re

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import jgraph as jg
from jgraph.formats.onnx import from_model, to_model
from tests.formats.node_suite import CASES, DIFFERENT, REFUSED, matching
from tests.ops.running import plain

NEWER_THAN_THE_EXPORTED_OPSET = r"bitshift_\w+_int\d|celu_b?float16|(einsum|onehot|reversesequence).*bfloat16"


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def load(case):
    """The case's graph and inputs. Inputs that decide shapes become constants, as they are in real models."""
    names = [value.name for value in case.model.graph.input]
    inputs = dict(zip(names, map(as_array, case.data_sets[0][0])))
    integers = [name for name in names[1:] if inputs[name].dtype.kind in "ib"]
    for fixed in ([], integers, names[1:], names):
        model = onnx.ModelProto()
        model.CopyFrom(case.model)
        model.graph.initializer.extend(numpy_helper.from_array(inputs[name], name) for name in fixed)
        free = {name: value for name, value in inputs.items() if name not in fixed}
        try:
            return from_model(model, shapes={name: value.shape for name, value in free.items()}), free
        except jg.Error:
            if fixed == names:
                raise


def check(results, case):
    for result, expected in zip(results, map(as_array, case.data_sets[0][1]), strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        # The tolerances of ONNX's own runner.
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(result, expected)
        else:
            np.testing.assert_allclose(result.astype(np.float64), expected.astype(np.float64), rtol, case.atol)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case):
    graph, inputs = load(case)
    check(plain(graph)(inputs), case)
    if re.search(NEWER_THAN_THE_EXPORTED_OPSET, case.name):
        with pytest.raises(jg.Error, match="takes no"):
            to_model(graph)
    else:
        onnx.checker.check_model(to_model(graph), full_check=True)


@pytest.mark.parametrize("case", matching(REFUSED), ids=lambda case: case.name)
def test_refused_node(case):
    with pytest.raises(jg.Error):
        from_model(case.model)


def test_every_exclusion_names_a_case():
    assert all(matching([pattern]) for pattern in (*REFUSED, *DIFFERENT))
