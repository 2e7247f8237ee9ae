"""The export check on .tflite files, in both engines."""

import numpy as np
import pytest

import jgraph as jg
from tests.tflite import Operator, Subgraph, Tensor, load, model, table

rng = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("target", "name", "options"),
    [
        ("litert", "model.tflite", {}),
        ("litert", "model.tflite", {"integer_ends": True, "channels_last": True}),
        ("litert-micro", "model.cc", {"channels_last": True}),
    ],
)
def test_the_check_bridges_the_ends_of_a_file(tmp_path, target, name, options):
    """The images have as many channels as rows and columns, so their shape does not tell their layout."""
    builder = jg.GraphBuilder()
    x = builder.input("x", jg.Descriptor((1, 4, 4, 4), np.float32, ("batch", None, None, None)))
    y = builder.add(jg.ops.Conv(pads=(1, 1, 1, 1)), x, rng.normal(size=(4, 4, 3, 3)).astype(np.float32), name="conv")
    data = rng.normal(size=(5, 4, 4, 4)).astype(np.float32)
    quantized = jg.quantize(builder.build([builder.add(jg.ops.Relu(), y)]), data, "w8a8-fast", target=target)
    jg.save(quantized, tmp_path / name, **options)
    check = jg.check_export(quantized, tmp_path / name, data)
    assert check.exact
    assert check.integer_layers["conv"] == "CONV_2D"
    assert not check.slow_layers


def test_the_check_names_the_layers_that_xnnpack_declines(tmp_path):
    x, total, gated = (Tensor((1, 16), "int8", 0.05, name=name) for name in ("x", "total", "gated"))
    tiny, y = Tensor((1, 16), "int8", 1e-5, name="tiny"), Tensor((1, 16), "int8", 0.1, name="y")
    operators = [
        Operator("ADD", [x, x], total, table("AddOptions")),
        Operator("HARD_SWISH", [total], gated),
        Operator("ADD", [gated, tiny], y, table("AddOptions")),
    ]
    graph = load(tmp_path, model(Subgraph(operators)))
    data = {tensor.name: np.concatenate([tensor.sample(rng) for _ in range(3)]) for tensor in (x, tiny)}
    check = jg.check_export(graph, tmp_path / "model.tflite", data)
    assert check.exact
    assert check.integer_layers == {"total": "ADD", "gated": "HARD_SWISH", "y": "ADD"}
    assert check.slow_layers == {
        "gated": "XNNPACK has no integer kernel for it",
        "y": "its input and output scales are too far apart for XNNPACK",
    }


def test_an_engine_that_refuses_a_file_says_so(tmp_path):
    graph = load(tmp_path, model(Operator("GELU", [Tensor((1, 4))], Tensor((1, 4)), table("GeluOptions"))))
    with pytest.raises(jg.Error, match=r"tflite-micro .* cannot load"):
        jg.check_export(graph, tmp_path / "model.tflite", np.zeros((1, 4), np.float32), target="litert-micro")
