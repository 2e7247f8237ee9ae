"""Models from Keras, Equinox and Haiku, and models with a cache."""

import os
import textwrap

import jax
import numpy as np
import pytest
from flax import linen, nnx

import jgraph as jg
from tests.frontends.support import assert_close, assert_runs_like, normal, op_counts

os.environ["KERAS_BACKEND"] = "jax"


def keras_net(seed):
    import keras

    keras.utils.set_random_seed(seed)
    layers = keras.layers
    block = [layers.Conv2D(4, 3, name="conv"), layers.BatchNormalization(name="norm"), layers.ReLU()]
    head = [layers.Dropout(0.5), layers.GlobalAveragePooling2D(), layers.Dense(3, name="fc")]
    return keras.Sequential([keras.Input((6, 6, 2)), *block, *head])


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)], ids=["model", "closure"])
def test_keras(wrap):
    x = normal(3, 6, 6, 2)
    graph = jg.trace(wrap(keras_net(0)), x[:1])
    assert {"conv/kernel", "norm/moving_mean", "fc/bias"} <= set(graph.constants)
    assert {"conv", "fc"} <= set(jg.quantize(graph, recipe="w8").weights)
    assert_runs_like(jg.with_weights(graph, keras_net(1)), x, keras_net(1)(x))


def test_keras_in_training_mode_is_refused_and_left_unchanged():
    model = keras_net(0)
    before = model.get_weights()
    with pytest.raises(jg.Error, match="training=False"):
        jg.trace(model, normal(3, 6, 6, 2), training=True)
    assert_close(model.get_weights(), before, 0)


def test_equinox():
    import equinox

    first, second = (equinox.nn.MLP(4, 3, 8, 1, key=jax.random.key(seed)) for seed in (0, 1))
    x = normal(3, 4)
    for graph in (jg.trace(jax.vmap(first), x[:1]), jg.trace(lambda net, x: jax.vmap(net)(x), x[:1], params=first)):
        assert set(jg.quantize(graph, recipe="w8").weights) == {"layers/0", "layers/1"}
        assert_runs_like(jg.with_weights(graph, second), x, jax.vmap(second)(x))


def test_haiku():
    import haiku

    net = haiku.without_apply_rng(haiku.transform(lambda x: haiku.nets.MLP([8, 3])(x)))
    x = normal(3, 4)
    first, second = (net.init(jax.random.key(seed), x) for seed in (0, 1))
    graph = jg.trace(net.apply, x[:1], params=first)
    assert set(jg.quantize(graph, recipe="w8").weights) == {"mlp/~/linear_0", "mlp/~/linear_1"}
    assert op_counts(graph) == {"Gemm": 2, "Relu": 1}
    assert_runs_like(jg.with_weights(graph, second), x, net.apply(second, x))


def follow_advice(error, **names):
    """Runs the code in an error's message, and gives the graph that it makes."""
    names |= {"jg": jg, "nnx": nnx}
    exec(textwrap.dedent(str(error.value).partition("\n")[2]), names)
    return names["graph"]


def decode(graph, tokens, cache):
    """Feeds a graph one token at a time, and its cache back to it."""
    run, results, cache = jg.compile(graph), [], jax.tree.leaves(cache)
    for index in range(tokens.shape[1]):
        y, *cache = run(dict(zip(graph.inputs, [tokens[:, index : index + 1], *cache]))).values()
        results.append(y)
    return np.concatenate(results, 1)


def test_the_advice_for_an_nnx_cache_works():
    tokens, model = normal(1, 3, 8), nnx.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
    model.init_cache(tokens.shape)
    with pytest.raises(jg.Error, match="updates its 'cache") as error:
        jg.trace(model, tokens[:, :1])
    graph = follow_advice(error, model=model, x=tokens[:, :1])
    assert "cache/cached_key" in graph.inputs
    expected = model(tokens, mask=nnx.make_causal_mask(tokens[..., 0]), decode=False)
    assert_close(decode(graph, tokens, nnx.state(model, nnx.Cache)), expected)


def test_the_advice_for_a_linen_cache_works():
    tokens, model = normal(1, 3, 8), linen.MultiHeadAttention(2, decode=True)
    variables = model.init(jax.random.key(0), tokens)
    with pytest.raises(jg.Error, match="updates its cache") as error:
        jg.trace(model, tokens[:, :1], params=variables)
    graph = follow_advice(error, model=model, x=tokens[:, :1], variables=variables)
    whole = linen.MultiHeadAttention(2)
    expected = whole.apply({"params": variables["params"]}, tokens, mask=linen.make_causal_mask(tokens[..., 0]))
    assert_close(decode(graph, tokens, variables["cache"]), expected)
