import copy
import pickle

import numpy as np
import pytest

import jgraph as jg
from jgraph import ops
from jgraph.passes.draft import Draft
from jgraph.passes.fold_constants import fold_constants
from tests.backends.networks import normal, one_node
from tests.ops.cases import CASES

WEIGHT = normal(8, 3)


@pytest.fixture(scope="module")
def quantized():
    return jg.quantize(one_node(ops.MatMul(), (8,), WEIGHT), normal(16, 8), "w8a8-fast")


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))])
def test_a_copy_is_the_same_graph_and_as_immutable(quantized, duplicate):
    other = duplicate(quantized)
    assert (other.nodes, other.report) == (quantized.nodes, quantized.report)
    np.testing.assert_array_equal(other.weights["layer"].codes, quantized.weights["layer"].codes)
    assert not any(value.flags.writeable for value in other.constants.values())
    with pytest.raises(TypeError, match="cannot be changed"):
        other.constants["new"] = WEIGHT


def test_subgraphs_are_pickled_too():
    (case,) = (case for case in CASES if case.op.name == "If")
    graph = case.graph()
    np.testing.assert_array_equal(
        jg.compile(pickle.loads(pickle.dumps(graph)))(case.feeds), jg.compile(graph)(case.feeds)
    )


def test_a_float_graph_has_weights_and_a_mistyped_name_gets_a_hint():
    graph = one_node(ops.MatMul(), (8,), WEIGHT)
    np.testing.assert_array_equal(graph.weights["layer"], WEIGHT)
    assert not graph.quantized_weights
    with pytest.raises(KeyError, match="nearest names are 'layer'"):
        graph.weights["lair"]


def test_passes_keep_the_report(quantized):
    assert fold_constants(quantized).report is quantized.report


def test_a_draft_infers_what_a_new_node_writes():
    draft = Draft.of(one_node(ops.Relu(), (8,)))
    graph = draft.build([draft.add(ops.MatMul(), "x", WEIGHT)])
    assert graph.descriptor("matmul").shape == (1, 3)
