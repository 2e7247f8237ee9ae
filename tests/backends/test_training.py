"""The kernels for training give the gradients of the plain ones."""

import jax
import numpy as np
import pytest

from jgraph import backends, ops
from tests.quantization.models import chain, normal


@pytest.mark.parametrize("window", [{"pads": (1, 1, 1, 1)}, {"strides": (2, 1), "pads": (0, 1, 1, 0)}])
def test_gradients_equal_the_plain_kernels(window):
    graph = chain(
        (None, 4, 7, 6),
        (ops.Conv(group=4, **window), normal(4, 1, 3, 2), normal(4)),
        (ops.FakeQuant(), np.float32(0.02), np.uint8(100)),
    )
    plain, x = backends.lower(graph), normal(3, 4, 7, 6)
    fast = backends.for_training(plain)
    assert {"TrainedDepthwise", "TrainedFakeQuant"} <= {node.op.name for node in fast.key.graph.nodes}

    def gradients(program):
        return jax.grad(lambda params, x: (program.apply(params, {"x": x})["y"] ** 2).sum(), (0, 1))(plain.params, x)

    for expected, found in zip(*(jax.tree.leaves(gradients(program)) for program in (plain, fast)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3)
