"""A quantized graph's weights go back into the model's own code, which then computes what the graph does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jgraph as jg
from tests.frontends.support import assert_close, normal
from tests.support import sqnr


class Net(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(3, 8, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.up = nnx.ConvTranspose(8, 8, (2, 2), (2, 2), rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.gain = nnx.LayerNorm(8, rngs=rngs)
        self.fc, self.head = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 4, rngs=rngs)

    def __call__(self, x):
        x = self.up(nnx.relu(self.norm(self.conv(x)))).mean(1)
        return self.head(nnx.relu(self.fc(self.gain(x + self.attention(x)).mean(1)) * 3))


def uneven_net():
    """Its channels differ widely in size, so that equalization has work to do."""
    net, random = Net(nnx.Rngs(0)), np.random.default_rng(0)
    net.eval()
    nnx.update(net, jax.tree.map(lambda x: (x + 0.1) * np.exp(random.normal(size=x.shape[-1])), nnx.state(net)))
    return net


X = normal(64, 4, 4, 3)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::jgraph.errors.AccuracyWarning")  # The network's outputs hardly vary.
@pytest.mark.parametrize(
    "recipe", [jg.Recipe("w8a8", repair=False), jg.Recipe("w8", weights="int3")], ids=["w8a8", "w3"]
)
def test_the_model_computes_what_the_graph_does(recipe):
    net = uneven_net()
    graph, before = jg.trace(net, X[:1]), jax.tree.map(np.array, nnx.state(net))
    q = jg.quantize(graph, X, recipe)
    state = jg.to_params(q, nnx.state(net))
    assert jax.tree.structure(state) == jax.tree.structure(before)
    assert_close(nnx.state(net), before, 0)
    restored = nnx.merge(nnx.graphdef(net), state)
    assert (restored.conv.kernel[...] != net.conv.kernel[...]).mean() > 0.9
    if recipe.equalize:
        assert q.report.rescaled
        assert sqnr(net(X), restored(X)) > sqnr(net(X), jg.compile(q)(X)) - 1
    else:
        assert sqnr(jg.compile(q)(X), restored(X)) > 70 > 30 > sqnr(net(X), restored(X))


def test_trained_weights_go_back_too():
    net = uneven_net()
    model = jg.trainable(jg.quantize(jg.trace(net, X[:1]), recipe="w8"))
    params = jax.tree.map(lambda x: x + 0.05 * normal(*x.shape), model.params)
    assert (
        sqnr(model.apply(params, X), jg.to_params(model.to_graph(params), net)(X))
        > 70
        > sqnr(model.apply(params, X), net(X))
    )


def test_stacked_layers_in_half_precision_and_a_saved_graph(tmp_path):
    def net(params, x):
        return jax.lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel.T), None), x, params["stack"])[0]

    params, x = {"stack": jnp.asarray(normal(3, 8, 8) / 3, jnp.bfloat16), "step": 7}, normal(4, 8)
    jg.save(
        jg.quantize(jg.trace(net, x, params=params), recipe=jg.Recipe("w8", weights="int4")), tmp_path / "q.safetensors"
    )
    q = jg.load(tmp_path / "q.safetensors")
    new = jg.to_params(q, params)
    assert (new["stack"].dtype, new["step"]) == (jnp.bfloat16, 7)
    assert sqnr(jg.compile(q)(x), net(new, x)) > 40 > 30 > sqnr(jg.compile(q)(x), net(params, x))


def test_mistakes_get_clear_errors():
    net = uneven_net()
    q = jg.quantize(jg.trace(net, X[:1]), recipe="w8")
    with pytest.raises(jg.Error, match="has no 'norm/mean'"):
        jg.to_params(q, nnx.state(net, nnx.Param))
    with pytest.raises(jg.Error, match=r"goes back to jg\.trace"):
        jg.to_params((jg.Stream((None, 4)) << jg.layers.Dense(2)).build(), {})
    model = linen.WeightNorm(linen.Dense(4))
    variables = model.init(jax.random.key(0), X)
    with pytest.raises(jg.Error, match="from others"):
        jg.to_params(jg.quantize(jg.trace(model, X[:1], params=variables), recipe="w8"), variables)
