"""Pins the public names. A change here is a change that users see."""

import inspect

import pytest

import jgraph as jg

NAMES = """
    AccuracyWarning Descriptor Error Format Graph GraphBuilder Op Ranges Recipe Rule Stream SubStream
    calibrate check_export compare compile evaluate finetune load quantize save sensitivity static_ranges
    cut join to_nnx trace trainable tune with_weights
    data display layers numerics ops targets zoo
"""
MODULES = {
    "data": "Batch Batches Data ImageFolder Labels Preprocessing Text batches",
    "display": "plot_channels plot_error plot_histogram plot_sensitivity plot_tradeoff "
    "save_diagram save_html to_dot to_svg",
    "numerics": "Format Quantization dequantize fake_quant fit_parameters min_max quantize round_scale scale_and_zero_point",
}
PARAMETERS = {
    "load": "path shapes outputs",
    "save": "graph path",
    "compile": "graph device outputs integer mesh",
    "calibrate": "graph data observer mesh",
    "static_ranges": "graph inputs",
    "quantize": "graph data recipe ranges device mesh",
    "evaluate": "graph data labels reference metric integer device mesh",
    "compare": "graph data reference tensors",
    "sensitivity": "graph data recipe exact",
    "finetune": "data reference",
}


def test_public_names():
    assert sorted(jg.__all__) == sorted(NAMES.split())
    assert [name for name in jg.__all__ if not getattr(jg, name).__doc__] == []
    assert {name: " ".join(sorted(getattr(jg, name).__all__)) for name in MODULES} == MODULES


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_keep_their_names(name):
    assert set(PARAMETERS[name].split()) <= set(inspect.signature(getattr(jg, name)).parameters)
