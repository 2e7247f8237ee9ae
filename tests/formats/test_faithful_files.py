"""A saved file computes what its graph does, and keeps what its source said."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper

import jgraph as jg
from jgraph import ops
from jgraph.errors import UnsupportedError
from jgraph.formats.onnx import from_model, to_model
from jgraph.ir import evaluate
from tests.formats.models import dense, parse
from tests.ops.cases import ints, real
from tests.ops.running import assert_close
from tests.support import run_ort


def random_window(rng):
    """A convolution or pool along one axis, with any padding, and its weights."""
    kernel, stride, dilation = (int(rng.integers(1, high)) for high in (5, 6, 3))
    padding = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID", "NOTSET"]))
    pads = tuple(map(int, rng.integers(0, kernel, 2))) if padding == "NOTSET" else ()
    window = {"strides": (stride,), "dilations": (dilation,), "auto_pad": padding, "pads": pads}
    ceil_mode, counts_padding = map(bool, rng.integers(0, 2, 2))
    choices = [
        (ops.Conv(**window), real(2, 2, kernel)),
        (ops.ConvTranspose(output_padding=(int(rng.integers(stride)),), **window), real(2, 2, kernel)),
        (ops.MaxPool((kernel,), ceil_mode, **window), None),
        (ops.AveragePool((kernel,), ceil_mode, counts_padding, **window), None),
        (ops.LpPool((kernel,), ceil_mode, **window), None),
    ]
    return choices[rng.integers(len(choices))]


@pytest.mark.parametrize("seed", range(60))
def test_windows(seed):
    rng = np.random.default_rng(seed)
    op, weight = random_window(rng)
    sizes = rng.integers(8, 20, 2)
    varies = bool(rng.integers(2))
    builder = jg.GraphBuilder()
    x = builder.input("x", jg.Descriptor((1, 2, int(sizes[0])), np.float32, (None, None, "t" if varies else None)))
    graph = builder.build([builder.add(op, x, weight, output="y")])
    try:
        model = to_model(graph)
    except UnsupportedError:
        assert varies and op.auto_pad.startswith("SAME") and min(*op.dilations, *op.strides) > 1
        return
    onnx.checker.check_model(model, full_check=True)
    for size in sizes if varies else sizes[:1]:
        x = real(1, 2, size)
        assert_close([run_ort(model, x)], [np.asarray(evaluate(graph, {"x": x})["y"])])


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_scale_whose_product_rounds_up_to_a_whole_size(mode):
    model = parse(
        f'(float[n, 1, 10, 20] x) => (float[] y) {{ y = Resize<mode = "{mode}">(x, "", s) }}',
        s=np.float32([1, 1, 1.25, 0.7]),
    )
    saved, x = to_model(from_model(model)), real(2, 1, 10, 20)
    onnx.checker.check_model(saved, full_check=True)
    assert_close([run_ort(saved, x)], [run_ort(model, x)])


@pytest.mark.parametrize("recipe", [None, "w8"])
@pytest.mark.parametrize("through", [".onnx", ".safetensors"])
def test_doc_strings_and_version(recipe, through, tmp_path):
    model = dense()
    model.doc_string, model.graph.doc_string, model.domain, model.model_version = "Digits.", "One layer.", "org.net", 7
    graph = from_model(model)
    jg.save(jg.quantize(graph, recipe=recipe) if recipe else graph, tmp_path / f"model{through}")
    saved = to_model(jg.load(tmp_path / f"model{through}"))
    assert (saved.doc_string, saved.graph.doc_string, saved.domain, saved.model_version) == (
        "Digits.",
        "One layer.",
        "org.net",
        7,
    )
    assert {entry.key for entry in saved.metadata_props} <= {"jgraph.report"}


def with_defaults():
    text = """(float[n, 4] x, float temperature, int64[1] k) => (float[n, j] y, int64[n, j] order) {
        [fc] h = MatMul(x, w)  inverse = Reciprocal(temperature)  s = Mul(h, inverse)  y, order = TopK(s, k) }"""
    return parse(text, w=real(4, 5), temperature=np.float32(2), k=ints(2))


@pytest.mark.parametrize("recipe", [None, "w8a8-fast"])
def test_inputs_with_defaults_can_still_be_given(recipe):
    model, x = with_defaults(), real(64, 4)
    graph = from_model(model)
    assert graph.inputs == ("x",)
    np.testing.assert_allclose(jg.compile(graph)(x)["y"], run_ort(model, x)["y"], atol=1e-5)
    saved = to_model(jg.quantize(graph, x, recipe) if recipe else graph)
    onnx.checker.check_model(saved, full_check=True)
    assert [value.name for value in saved.graph.input] == ["x", "temperature", "k"]
    for given in ({}, {"temperature": np.float32(4), "k": ints(3)}):
        inputs = {"x": x, **given}
        assert_close([run_ort(saved, inputs)["y"]], [run_ort(model, inputs)["y"]], 0.05 if recipe else 1e-6)


def test_weights_that_are_listed_as_inputs():
    model = dense()
    model.graph.input.extend(helper.make_tensor_value_info(t.name, 1, t.dims) for t in model.graph.initializer)
    graph = from_model(model)
    assert to_model(graph).graph.input == model.graph.input
    quantized = jg.quantize(graph, recipe="w8")
    assert "fc" in quantized.weights and len(to_model(quantized).graph.input) == 1


def test_a_small_models_file_is_mostly_its_weights():
    stream = jg.Stream((None, 16, 16, 3), seed=0)
    for index in range(16):
        stream << jg.layers.Conv(32, 3, padding="same", name=f"/backbone/stage{index}/block/conv/Conv")
        stream << jg.layers.Relu(name=f"/backbone/stage{index}/block/activation/Relu")
    graph = stream.build()
    quantized = jg.quantize(graph, real(8, 16, 16, 3), "w8a8-fast")
    saved = to_model(quantized)
    source = to_model(graph).ByteSize()
    # What is no weight, scale or zero point, beyond what the source has of that.
    assert (saved.ByteSize() - quantized.nbytes) - (source - graph.nbytes) < 0.01 * source
    (report,) = (entry.value for entry in saved.metadata_props if entry.key == "jgraph.report")
    assert json.loads(report)["recipe"] == "w8a8-fast" and from_model(saved).report == quantized.report
