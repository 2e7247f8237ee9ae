"""Runs a graph on its ops' own lowerings, with no backend in between."""

import jax
import numpy as np

from jgraph.ir import evaluate
from tests.support import run_ort

# Nearly all the time goes into compiling, and these programs run once.
QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def plain(graph):
    """A function from inputs by name to the list of outputs, in their declared dtypes."""
    compiled = jax.jit(lambda inputs: evaluate(graph, inputs), compiler_options=QUICK_TO_COMPILE)

    def run(inputs):
        with jax.enable_x64(True):
            results = compiled(inputs)
        return [np.asarray(results[name]) for name in graph.outputs]

    return run


def as_list(results):
    """The outputs of `jg.compile` or `run_ort`, in order."""
    return list(results.values()) if isinstance(results, dict) else [results]


def assert_close(results, expected, tolerance=1e-5, floor=0.0):
    """Equal shapes and dtypes, and no difference above this fraction of the largest value, or `floor`."""
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        largest = np.abs(wanted[np.isfinite(wanted)].astype(np.float64)).max(initial=0)
        np.testing.assert_allclose(
            result.astype(np.float64), wanted.astype(np.float64), 0, max(tolerance * largest, floor)
        )


def assert_runs_as(graph, model, inputs, tolerance=1e-5):
    """The graph, and its export, give what ONNX Runtime gives for the model."""
    expected = as_list(run_ort(model, inputs, optimize=False))
    assert_close(plain(graph)(inputs), expected, tolerance)
    assert_close(as_list(run_ort(graph, inputs, optimize=False)), expected, tolerance)
