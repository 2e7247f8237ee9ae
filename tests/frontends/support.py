"""What the tracing tests share."""

from collections import Counter

import jax
import numpy as np

import jgraph as jg
from jgraph.passes.fold_constants import fold_constants
from tests.support import run_ort


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def op_counts(graph):
    """The ops that are left once those on weights alone are folded."""
    return Counter(node.op.name for node in fold_constants(graph).nodes)


def assert_close(actual, expected, tolerance=2e-5):
    """Equal to within a fraction of the largest finite value. A dict of outputs counts in its order."""
    actual = list(actual.values()) if isinstance(actual, dict) else jax.tree.leaves(actual)
    for got, wanted in zip(actual, jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert got.shape == wanted.shape
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest)


def assert_runs_like(graph, inputs, expected, tolerance=2e-5):
    """The graph gives the expected outputs, both compiled and exported."""
    assert_close(jg.compile(graph)(inputs), expected, tolerance)
    assert_close(run_ort(graph, inputs), expected, tolerance)
