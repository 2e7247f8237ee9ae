"""Placement follows a target's contract, and reaches tied weights and subgraphs."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper, parser

import jgraph as jg
from jgraph import ops
from jgraph.formats.onnx import from_model, to_model
from jgraph.targets import Fixed, Kernel, SameAsInput, SameAsOutput, Signature, Target, WeightConstraint, registry
from tests.quantization.models import chain, normal, parameters, run, start, uneven_network
from tests.support import run_ort, sqnr

CODES = (Signature("int8"), Signature("int16"))
LAYER = Kernel((Signature("int8", ("int8",)), Signature("int16", ("int8",), bias="int64")), largest_rescale=256)
CHIP = Target(
    name="chip",
    kernels={
        "Conv": LAYER,
        "Gemm": LAYER,
        "MatMul": replace(LAYER, absorbs=("Add", "Relu")),
        "Add": Kernel(CODES, largest_rescale=256),
        "AveragePool": Kernel(CODES, SameAsInput()),
        "Concat": Kernel(CODES, SameAsOutput()),
        "Softmax": Kernel(CODES, Fixed({"int8": (1 / 256, -128)}), avoid="it is coarse"),
        "Tanh": Kernel(CODES, refuses=lambda graph, node: "it is a test"),
    },
    defaults={"activations": "int8"},
    formats=LAYER.signatures,
    integer_only=True,
    weights=WeightConstraint(symmetric=True),
)


@pytest.fixture
def chip(monkeypatch):
    monkeypatch.setitem(registry._ENTRIES, CHIP.name, CHIP)

    def quantize(graph, data, *rules, **settings):
        return jg.quantize(graph, data, jg.Recipe("w8a8-fast", rules, target="chip", **settings))

    return quantize


def neighbours(graph, name):
    """The ops that write a node's first input and read its output."""
    node = graph.node(name)
    return graph.producer(node.inputs[0]).op.name, graph.sole_consumer(node.output).op.name


def test_a_preset_means_the_targets_defaults(chip):
    recipe = jg.Recipe("w8a8", observer="entropy").replace(target="chip")
    assert (recipe.activations, recipe.changes()) == ("int8", {"observer": "entropy", "target": "chip"})
    assert jg.Recipe(target="chip").name == "w8a8"


@pytest.mark.parametrize("settings", [{"activations": "uint8"}, {"weights": "int4"}, {"symmetric_weights": False}])
def test_a_recipe_that_the_target_cannot_run_is_refused_by_name(chip, settings):
    with pytest.raises(jg.Error, match="chip cannot run the recipe w8a8-fast"):
        chip(chain((None, 4), (ops.Gemm(), normal(4, 4))), normal(8, 4), **settings)


def test_tied_and_fixed_scales(chip):
    builder = start(None, 3, 4, 4)
    pooled = builder.add(ops.AveragePool(kernel_shape=(2, 2)), "x", name="pool")
    conv = builder.add(ops.Conv(), "x", normal(2, 3, 2, 2), name="conv")
    flat = [builder.add(ops.Flatten(), x, name=f"flat{index}") for index, x in enumerate((pooled, conv))]
    joined = builder.add(ops.Concat(axis=1), *flat, name="join")
    graph = builder.build([builder.add(ops.Softmax(), builder.add(ops.Gemm(), joined, normal(45, 4) / 20), output="y")])
    x = normal(32, 3, 4, 4)
    result = chip(graph, x)
    assert parameters(result, "pool") == parameters(result, "x") != parameters(result, "join")
    assert parameters(result, "conv") == parameters(result, "flat1") == parameters(result, "join")
    assert parameters(result, "y") == (1 / 256, -128)
    assert not result.report.float_layers
    assert sqnr(run(graph, x), run(result, x)) > 25


def test_a_products_bias_joins_its_sums(chip):
    graph = chain((None, 3, 8), (ops.MatMul(), normal(8, 4)), (ops.Add(), normal(4)), (ops.Relu(),))
    x = normal(32, 3, 8)
    result = chip(graph, x)
    assert neighbours(result, "n0") == ("Dequantize", "Add") and neighbours(result, "n1") == ("MatMul", "Quantize")
    codes, scale, _ = (result.constants[name] for name in result.producer(result.node("n1").inputs[1]).inputs)
    assert codes.dtype == np.int32
    np.testing.assert_allclose(scale, parameters(result, "x")[0] * result.weights["n0"].scale)
    assert sqnr(run(graph, x), run(result, x)) > 30


def test_one_layer_can_have_sixteen_bits(chip):
    graph = chain((None, 8), *[(ops.Gemm(), normal(8, 8, seed=seed) / 3, normal(8)) for seed in range(3)])
    x = normal(32, 8)
    result = chip(graph, x, jg.Rule("n1", activations="int16", symmetric_activations=True))
    for name, dtype in (("n0", np.int8), ("n1", np.int16), ("n2", np.int8)):
        node = result.node(name)
        ends = result.producer(node.inputs[0]).inputs[0], result.sole_consumer(node.output).output
        assert [result.descriptors[codes].dtype for codes in ends] == [dtype, dtype]
        assert (node.inputs[2] in result.constants) == (dtype == np.int16)
    assert sqnr(run(graph, x), run(result, x)) > 28


@pytest.mark.filterwarnings("ignore::jgraph.errors.AccuracyWarning")
def test_a_rescale_stays_within_the_kernels_limit(chip):
    column = normal(32, 1)
    x = np.concatenate([column, column + 1e-6 * normal(32, 1, seed=1)], 1)
    result = chip(chain((None, 2), (ops.Gemm(), np.float32([[1], [-1]]))), x)
    assert 200 < parameters(result, "x")[0] * result.weights["n0"].scale.max() / parameters(result, "y")[0] < 256


def test_a_layer_without_a_kernel_is_named(chip):
    graph = chain((None, 4), (ops.Gemm(), normal(4, 4)), (ops.Tanh(),), (ops.Exp(),))
    assert chip(graph, normal(16, 4)).report.float_layers == {
        "n1": "it is a test",
        "n2": "chip has no integer kernel for it",
    }


@pytest.mark.parametrize("activation", [ops.Silu(), ops.HardSwish()])
def test_a_gate_is_in_the_file_and_not_in_the_graph(activation):
    result = jg.quantize(uneven_network(activation), normal(32, 3, 6, 6), jg.Recipe(repair=False))
    assert list(result.weights) == ["n0", "n2", "n3"] and result.node("n1").op == activation
    assert [node.op_type for node in to_model(result).graph.node].count("Conv") == 4


def test_a_product_with_a_table_from_shapes_has_a_true_reason():
    builder = start(None, 8)
    table = builder.add(ops.Cos(), builder.add(ops.Cast("float32"), builder.add(ops.Size(), "x")))
    graph = builder.build([builder.add(ops.Mul(), builder.add(ops.Gemm(), "x", normal(8, 8)), table, name="rotate")])
    assert jg.quantize(graph, normal(16, 8), "w8a8-fast").report.float_layers == {
        "rotate": "no integer layer needs its output"
    }


@pytest.mark.parametrize(("preset", "transposed_copy"), [("w8a8", True), ("w8a8-dynamic", False), ("w4", True)])
def test_a_tied_table_is_stored_once(preset, transposed_copy):
    table = normal(300, 64) * np.geomspace(0.3, 1, 64, dtype=np.float32)
    builder = start(None, name="ids", dtype="int64")
    stored = builder.constant(table, "table")
    hidden = builder.add(ops.Gemm(), builder.add(ops.Gather(), stored, "ids", name="embed"), normal(64, 64) / 8)
    head = (ops.MatMul(), hidden, table.T.copy()) if transposed_copy else (ops.Gemm(transB=True), hidden, stored)
    graph, ids = builder.build([builder.add(*head, name="head")]), np.arange(300)
    result = jg.quantize(graph, ids, jg.Recipe(preset, repair=False))
    assert [np.prod(x.dims) for x in to_model(result).graph.initializer].count(table.size) == 1
    found = result.weights["head"].dequantize()
    np.testing.assert_array_equal(found.T if transposed_copy else found, result.weights["embed"].dequantize())
    assert sqnr(run(graph, ids), run_ort(result, ids)) > (14 if preset == "w4" else 30)


BRANCHES = """
    rows = Shape <end = 1> (x)
    y = If(choice) <
        then_branch = a () => (float[n, 16] p) {
            shape = Concat <axis = 0> (rows, rest) h = Reshape(x, shape) p = MatMul(h, w) },
        else_branch = b () => (float[n, 16] q) { h2 = Neg(x) q = MatMul(h2, w) }>
"""
STEPS = """
    y = Loop(three, , x) <body = c (int64 i, bool go, float[n, 16] state) => (bool on, float[n, 16] next) {
        on = Identity(go) product = MatMul(state, w) next = Tanh(product) }>
"""


@pytest.mark.parametrize("text", [BRANCHES, STEPS], ids=["if", "loop"])
def test_layers_in_subgraphs_read_codes(text):
    model = parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[n, 16] x, bool[1] choice) => (float[n, 16] y)'
        f"<int64[1] rest = {{-1}}, int64 three = {{3}}> {{{text}}}"
    )
    model.graph.initializer.append(numpy_helper.from_array(normal(16, 16) / 5, "w"))
    batches = [{"x": normal(16, 16, seed=seed), "choice": np.array([True])} for seed in range(8)]
    result = jg.quantize(from_model(model), batches, "w8a8-fast")
    products = [layer for layer in result.report.layers if layer.op == "MatMul"]
    assert len(products) == len(result.weights) == text.count("MatMul")
    assert all(layer.activations.startswith("uint8") for layer in products)
    assert [value.shape for value in result.constants.values() if value.ndim == 2] == [(16, 16)]
    for choice in (True, False):
        inputs = {"x": normal(8, 16, seed=9), "choice": np.array([choice])}
        assert sqnr(run_ort(model, inputs), run_ort(result, inputs)) > 28
