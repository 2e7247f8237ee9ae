import jax
import numpy as np
import pytest

import jgraph as jg
from tests.frontends.networks import images
from tests.frontends.nnx_networks import ResNet, nnx, nnx_model
from tests.frontends.support import assert_close, normal


def test_a_quantized_backbone_inside_a_trained_model():
    quantized = jg.quantize(jg.trace(nnx_model(ResNet), images(2)), images(16), recipe="w8a8-fast")
    backbone, x = jg.to_nnx(quantized), images(3)
    assert_close(nnx.jit(lambda module, x: module(x))(nnx.clone(backbone), x), jg.compile(quantized)(x), 0.02)

    model = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), backbone, nnx.Linear(10, 1, rngs=nnx.Rngs(0)))
    gradients = jax.tree.leaves(nnx.jit(nnx.grad(lambda model: model(x).sum()))(model))
    assert len(gradients) == 4
    assert all(np.abs(gradient).max() > 0 for gradient in gradients)


def test_it_takes_and_returns_the_pytrees_of_the_traced_model():
    def function(batch, z):
        return {"sum": batch["a"] + z, "rest": (batch["b"] * normal(4), [z])}

    batch, z = {"b": normal(3, 4), "a": normal(3, 4, seed=1)}, normal(3, 4, seed=2)
    module = jg.to_nnx(jg.trace(function, batch, z))
    for result in (
        module(batch, z),
        module(batch, z=z),
        module({"batch/a": batch["a"], "batch/b": batch["b"], "z": z}),
    ):
        assert jax.tree.structure(result) == jax.tree.structure(function(batch, z))
        assert_close(jax.tree.leaves(result), function(batch, z))
    with pytest.raises(jg.Error, match="batch/a, batch/b, z"):
        module(z)
