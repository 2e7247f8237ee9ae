"""Flax's layers, and hand-written ones, come back as single ops that compute the same."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jgraph as jg
from tests.frontends.networks import linen_variables
from tests.frontends.support import assert_close, assert_runs_like, normal, op_counts
from tests.support import run_ort

MOVERS = {"Reshape", "Transpose", "Shape", "Concat", "Expand", "Flatten", "Slice"}
IMAGE, SEQUENCE = (6, 5, 8), (5, 8)


def layers(graph):
    return {name: count for name, count in op_counts(graph).items() if name not in MOVERS}


def standardize(x, axes):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + 1e-5)


def folded_norm(x):
    factor = jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * normal(8)
    return x * factor + (normal(8, seed=1) - x.mean(-1, keepdims=True) * factor)


@jax.custom_vjp
def swish(x):
    return x / (1 + jnp.exp(-x))


swish.defvjp(lambda x: (swish(x), None), lambda _, gradient: (gradient,))

FUNCTIONS = {
    "relu": (nn.relu, "Relu"),
    "relu by where": (lambda x: jnp.where(x > 0, x, 0), "Relu"),
    "relu6": (nn.relu6, "Clip"),
    "leaky relu": (nn.leaky_relu, "LeakyRelu"),
    "leaky relu by maximum": (lambda x: jnp.maximum(0.2 * x, x), "LeakyRelu"),
    "elu": (functools.partial(nn.elu, alpha=0.5), "Elu"),
    "softplus": (nn.softplus, "Softplus"),
    "sigmoid": (lambda x: 1 / (1 + jnp.exp(-x)), "Sigmoid"),
    "silu": (nn.silu, "Silu"),
    "silu with its own gradient": (swish, "Silu"),
    "hard sigmoid": (nn.hard_sigmoid, "HardSigmoid"),
    "hard swish": (nn.hard_swish, "HardSwish"),
    "tanh gelu": (nn.gelu, "Gelu"),
    "exact gelu": (functools.partial(nn.gelu, approximate=False), "Gelu"),
    "factored gelu": (lambda x: 0.5 * x * (1 + jnp.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "Gelu"),
    "softmax": (functools.partial(nn.softmax, axis=1), "Softmax"),
    "naive softmax": (lambda x: jnp.exp(x) / jnp.exp(x).sum(-1)[..., None], "Softmax"),
    "log softmax": (nn.log_softmax, "LogSoftmax"),
    "mean pool": (lambda x: x.mean((1, 2)), "GlobalAveragePool"),
    "mean pool with kept axes": (lambda x: x.mean((2, 3), keepdims=True), "GlobalAveragePool"),
    "average pool": (lambda x: nn.avg_pool(x, (3, 3), (2, 2), "SAME"), "AveragePool"),
    "average of real pixels": (lambda x: nn.avg_pool(x, (3, 3), (2, 2), "SAME", False), "AveragePool"),
    "layer norm": (lambda x: normal(8) * standardize(x, -1) + normal(8, seed=1), "LayerNormalization"),
    "layer norm by standardize": (jax.nn.standardize, "LayerNormalization"),
    "layer norm with a folded mean": (folded_norm, "LayerNormalization"),
    "layer norm under vmap": (jax.vmap(jax.vmap(lambda x: standardize(x, -1))), "LayerNormalization"),
    "rms norm": (
        lambda x: x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6) * (1 + normal(8)),
        "RMSNormalization",
    ),
    "instance norm": (lambda x: standardize(x, (2, 3)) * normal(6, 1, 1), "InstanceNormalization"),
    "group norm": (
        lambda x: standardize(x.reshape(-1, 30, 2, 4), (1, 3)).reshape(x.shape) * normal(8),
        "GroupNormalization",
    ),
    "group norm, channels first": (
        lambda x: standardize(x.reshape(-1, 3, 80), 2).reshape(x.shape),
        "GroupNormalization",
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_one_op(name):
    function, op = FUNCTIONS[name]
    graph, x = jg.trace(function, normal(2, *IMAGE), dynamic=True), 3 * normal(3, *IMAGE)
    assert layers(graph) == {op: 1}
    assert_close(run_ort(graph, x), jax.jit(function)(x))


LINEN = {
    "dense": (nn.Dense(3), (8,), ["Gemm"]),
    "dense on a sequence": (nn.Dense(3), SEQUENCE, ["MatMul", "Add"]),
    "dense to heads": (nn.DenseGeneral((2, 3)), (8,), ["Gemm"]),
    "dense from heads": (nn.DenseGeneral(3, axis=(-2, -1)), IMAGE, ["MatMul", "Add"]),
    "einsum": (nn.Einsum((2, 8, 3), "btd,hdk->bthk"), SEQUENCE, ["MatMul", "Add"]),
    "partitioned dense": (
        nn.Dense(3, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "model"))),
        (8,),
        ["Gemm"],
    ),
    "conv": (nn.Conv(4, (3, 3), 2), IMAGE, ["Conv"]),
    "causal conv": (nn.Conv(4, (3,), padding="CAUSAL", kernel_dilation=2), SEQUENCE, ["Conv"]),
    "circular conv": (nn.Conv(4, (3, 3), padding="CIRCULAR"), IMAGE, ["Conv"]),
    "transposed conv": (nn.ConvTranspose(4, (3, 3), (2, 2)), IMAGE, ["ConvTranspose"]),
    "flipped transposed conv": (nn.ConvTranspose(4, (4, 4), (2, 2), transpose_kernel=True), IMAGE, ["ConvTranspose"]),
    "batch norm": (nn.BatchNorm(True), IMAGE, ["BatchNormalization"]),
    "batch norm of features": (nn.BatchNorm(True, use_bias=False), (8,), ["BatchNormalization"]),
    "batch norm, channels first": (nn.BatchNorm(True, axis=1), IMAGE, ["BatchNormalization"]),
    "layer norm": (nn.LayerNorm(), SEQUENCE, ["LayerNormalization"]),
    "two-pass layer norm": (nn.LayerNorm(use_fast_variance=False, use_scale=False), (8,), ["LayerNormalization"]),
    "rms norm": (nn.RMSNorm(), SEQUENCE, ["RMSNormalization"]),
    "group norm": (nn.GroupNorm(2), IMAGE, ["GroupNormalization"]),
    "group norm of single channels": (nn.GroupNorm(8, use_fast_variance=False), IMAGE, ["GroupNormalization"]),
    "group norm with one group": (nn.GroupNorm(1), SEQUENCE, ["GroupNormalization"]),
    "instance norm": (nn.InstanceNorm(), IMAGE, ["InstanceNormalization"]),
    "prelu": (nn.PReLU(), IMAGE, ["PRelu"]),
    "lstm": (nn.RNN(nn.LSTMCell(4), return_carry=True), SEQUENCE, ["LSTM"]),
    "optimized lstm": (nn.RNN(nn.OptimizedLSTMCell(4), reverse=True, keep_order=True), SEQUENCE, ["LSTM"]),
    "gru": (nn.RNN(nn.GRUCell(4)), SEQUENCE, ["GRU"]),
    "minimal gated unit": (nn.RNN(nn.MGUCell(4)), SEQUENCE, ["GRU"]),
    "simple cell": (nn.RNN(nn.SimpleCell(4)), SEQUENCE, ["RNN"]),
}


@pytest.mark.parametrize("name", LINEN)
def test_linen_layer(name):
    module, shape, ops = LINEN[name]
    x = normal(3, *shape)
    variables = linen_variables(module, x)
    graph = jg.trace(module, x[:2], params=variables, dynamic=True)
    assert layers(graph) == dict.fromkeys(ops, 1)
    assert_close(run_ort(graph, x), jax.jit(module.apply)(variables, x))


@pytest.mark.parametrize("reverse", [False, True])
def test_hand_written_lstm(reverse):
    def lstm(params, x):
        def step(state, row):
            gates = jnp.concatenate([state[0], row], -1) @ params["w"] + params["b"]
            i, g, f, o = (gates[:, start : start + 4] for start in range(0, 16, 4))
            c = nn.sigmoid(f + 1) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
            h = jnp.tanh(c) * nn.sigmoid(o)
            return (h, c), h

        return jax.lax.scan(step, (x[:, 0, :4], x[:, 0, 4:]), x.swapaxes(0, 1), reverse=reverse)

    params, x = {"w": normal(12, 16) / 3, "b": normal(16)}, normal(3, *SEQUENCE)
    graph = jg.trace(lstm, params, x[:2])
    assert op_counts(graph)["LSTM"] == 1
    assert_close(run_ort(graph, x), lstm(params, x))


def test_recurrent_layers_that_match_no_op_still_export():
    x, lengths = normal(3, *SEQUENCE), np.array([5, 2, 3], np.int32)
    for module in (
        nn.RNN(nn.GRUCell(4, activation_fn=nn.relu)),
        nn.RNN(nn.LSTMCell(4), return_carry=True, reverse=True),
    ):
        variables = linen_variables(module, x)
        graph = jg.trace(module, x[:2], seq_lengths=lengths[:2], params=variables, dynamic=True)
        expected = jax.jit(module.apply)(variables, x, seq_lengths=lengths)
        assert_close(run_ort(graph, {"inputs": x, "seq_lengths": lengths}), expected)


@pytest.mark.parametrize(
    "attend",
    [
        functools.partial(jax.nn.dot_product_attention, is_causal=True),
        lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2]),
        jax.nn.dot_product_attention,
        nn.dot_product_attention,
        lambda q, k, v: jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 3), v),
        jax.vmap(jax.vmap(lambda q, k, v: nn.softmax(q @ k.T) @ v, 1, 1)),
    ],
)
def test_attention_is_two_products_and_a_softmax_for_any_length(attend):
    def function(x):
        return attend(x, x + 1, -x)

    graph, x = jg.trace(function, normal(2, 5, 4, 8), dynamic={0: "batch", 1: "sequence"}), normal(3, 7, 4, 8)
    assert (op_counts(graph)["MatMul"], op_counts(graph)["Softmax"], op_counts(graph)["ReduceMax"]) == (2, 1, 0)
    assert_close(run_ort(graph, x), jax.jit(function)(x))


def test_an_embedding_is_one_gather():
    module, ids = nn.Embed(9, 4), np.array([[0, 8, -1], [3, 3, 2]], np.int32)
    variables = linen_variables(module, ids)
    graph = jg.trace(module, ids[:1], params=variables)
    assert [node.op.name for node in graph.nodes] == ["Gather"]
    assert_runs_like(graph, ids, module.apply(variables, ids))
