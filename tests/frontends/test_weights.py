import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jgraph as jg
from tests.frontends import networks
from tests.frontends.networks import images, linen_variables
from tests.frontends.support import assert_close, normal
from tests.support import run_ort


def test_nothing_is_concluded_from_initial_weights():
    module = nn.Sequential([nn.RNN(nn.GRUCell(4)), nn.LayerNorm(), nn.Dense(1), nn.PReLU(), nn.BatchNorm(True)])
    x = normal(2, 3, 4)
    trained = linen_variables(module, x)
    for fill in (jnp.zeros_like, jnp.ones_like):
        graph = jg.trace(module, x, params=jax.tree.map(fill, trained))
        assert_close(run_ort(jg.with_weights(graph, trained), x), jax.jit(module.apply)(trained, x))


def test_weights_of_a_closure_can_be_replaced_in_part():
    module, x = networks.LinenMobileNet(), images(2)
    old, new = linen_variables(module, x), linen_variables(module, x, seed=1)
    graph = jg.with_weights(jg.trace(lambda x: module.apply(old, x), x), new["params"])
    assert_close(run_ort(graph, x), jax.jit(module.apply)({**old, "params": new["params"]}, x))


def test_weights_that_the_outputs_do_not_need_are_passed_over():
    graph = jg.trace(lambda params, x: x * params["used"], {"used": normal(4), "spare": normal(4)}, normal(2, 4))
    updated = jg.with_weights(graph, {"used": np.ones(4), "spare": np.ones(4)})
    assert_close(run_ort(updated, normal(2, 4)), normal(2, 4))
    assert np.array_equal(graph.constants["used"], normal(4))


def test_weights_that_do_not_fit_are_refused():
    graph = jg.trace(nn.Dense(2, use_bias=False), normal(2, 4), params={"kernel": normal(4, 2)})
    with pytest.raises(jg.Error, match=r"no weight 'kernal'.*'kernel'"):
        jg.with_weights(graph, {"kernal": normal(4, 2)})
    with pytest.raises(jg.Error, match=r"float32\[4,2\], not float32\[2, 4\]"):
        jg.with_weights(graph, {"kernel": normal(2, 4)})
    with pytest.raises(jg.Error, match="no arrays"):
        jg.with_weights(graph, "weights.npz")
    with pytest.raises(jg.Error, match="quantize"):
        jg.with_weights(jg.quantize(graph, normal(8, 4), recipe="w8a8-fast"), {"kernel": normal(4, 2)})
