"""Helpers that tests share. A `model` is a Graph, an ONNX ModelProto or the path of an ONNX file."""

import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from jgraph.ir import Graph


def ort_session(model, *, optimize=True, config=None, optimized_path=None):
    """An ONNX Runtime session on the CPU. `config` holds entries such as {"session.x64quantprecision": "1"}."""
    if isinstance(model, Graph):
        from jgraph.formats.onnx import to_model

        model = to_model(model)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if optimized_path:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(optimized_path)
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run_ort(model, inputs, **options):
    """ONNX Runtime's result in the form that `jg.compile` gives: an array for one output, a dict for several."""
    session = ort_session(model, **options)
    if not isinstance(inputs, Mapping):
        inputs = {session.get_inputs()[0].name: inputs}
    results = session.run(None, {name: np.asarray(value) for name, value in inputs.items()})
    return results[0] if len(results) == 1 else dict(zip((output.name for output in session.get_outputs()), results))


def ort_op_types(model, **options):
    """How many nodes of each type are left once ONNX Runtime has fused the model."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "optimized.onnx"
        ort_session(model, optimized_path=path, **options)
        return Counter(node.op_type for node in onnx.load(path).graph.node)


def sqnr(reference, value):
    """The signal-to-noise ratio in dB."""
    reference, value = np.asarray(reference, np.float64), np.asarray(value, np.float64)
    assert reference.shape == value.shape
    noise = np.sum((reference - value) ** 2)
    return np.inf if noise == 0 else float(10 * np.log10(np.sum(reference**2) / noise))
