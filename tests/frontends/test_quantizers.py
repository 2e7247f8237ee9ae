"""Quantization that a model's own code does survives tracing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
from flax import linen, nnx

import jgraph as jg
from jgraph.numerics import fake_quant, fit_parameters
from tests.frontends.support import normal, op_counts
from tests.support import run_ort, sqnr

X = normal(16, 64)
PARAMS = {"fc": {"kernel": normal(64, 8, seed=1) / 8, "bias": normal(8, seed=2)}}


def formats(graph):
    return {name: weight.format.name for name, weight in graph.weights.items()}


def assert_same(graph, x, expected, exported=True, decibels=60):
    assert graph.descriptor(graph.inputs[0]).dynamic[0]
    assert sqnr(expected, jg.compile(graph)(x)) > decibels
    assert not exported or sqnr(expected, run_ort(graph, x, optimize=False)) > decibels


@pytest.mark.parametrize(
    ("format", "spread"),
    [
        ("int4", {}),
        ("int3", {"axis": 1}),
        *((name, {"axis": 0, "block_size": 32}) for name in ("int4", "mxfp4", "nf4")),
    ],
)
def test_fake_quant(format, spread):
    def net(params, x):
        kernel = params["fc"]["kernel"]
        kernel = fake_quant(kernel, *fit_parameters(kernel, format, **spread), format, **spread)
        return fake_quant(x, 0.03, 128, "uint8") @ kernel + params["fc"]["bias"]

    graph = jg.trace(net, X[:1], params=PARAMS)
    assert formats(graph) == {"fc": format}
    assert graph.weights["fc"].block_size == spread.get("block_size", 0)
    assert op_counts(graph) == {"Quantize": 1, "Dequantize": 2, "Gemm": 1}
    assert_same(graph, X, net(PARAMS, X), exported=format.startswith("int"))
    with pytest.raises(jg.Error, match="only in quantized form"):
        jg.with_weights(graph, PARAMS)


def straight_through(x, scale, low, high, zero_point=0):
    rounded = (jnp.clip(jnp.round(x / scale) + zero_point, low, high) - zero_point) * scale
    return x + jax.lax.stop_gradient(rounded - x)


@pytest.mark.parametrize("bounds", [(0, 15), (-8, 7), (-7, 7), (0, 255, 100), (0, 9)])
def test_hand_written_quantizers(bounds):
    def net(params, x):
        kernel = params["fc"]["kernel"].T
        return straight_through(x, 0.11, *bounds) @ straight_through(kernel, abs(kernel).max(1)[:, None], -1, 1).T

    graph = jg.trace(net, X[:1], params=PARAMS)
    assert formats(graph) == {"fc": "int2"}
    assert op_counts(graph)["Quantize"] == 1
    assert_same(graph, X, net(PARAMS, X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.round(x / 0.1) * 0.1,
        lambda x: jnp.clip(jnp.round(x / 0.1), -8, 7) * 0.2,
        lambda x: jnp.clip(jnp.round(x / 0.1) + 3, 0, 15) * 0.1,
        lambda x: jnp.clip(jnp.round(x / 0.01), -300, 300).astype(jnp.int32).astype(jnp.int8) * 0.01,
        lambda x: (x / 0.1).astype(jnp.int8) * 0.1,
        lambda x: jnp.clip(jnp.round(x / -0.1), -8, 7) * -0.1,
        lambda x: fake_quant(x, abs(x).max() / 7, 0, "int4"),
        lambda x: jax.vmap(lambda row: fake_quant(row, np.linspace(0.1, 1, 64), 0, "int4"))(x),
    ],
)
def test_what_only_looks_like_a_quantizer_keeps_its_values(function):
    assert_same(jg.trace(function, X[:1]), X, jax.jit(function)(X))


class Net(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.relu(linen.Conv(8, (3, 3), name="conv")(x))
        x = jnp.mean(x, 1)
        return linen.DenseGeneral((2, 3), name="heads")(linen.relu(linen.Dense(16, name="fc")(x)))


IMAGES = jnp.asarray(normal(8, 6, 6, 4))
STATIC = {"act_qtype": "int8", "act_static_scale": True}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("provider", "rule", "quantizes"),
    [
        (qwix.QtProvider, {"weight_qtype": "int8", **STATIC}, 3),
        (qwix.QtProvider, {"weight_qtype": "int8", "act_qtype": "int8"}, 0),
        (qwix.QtProvider, {"weight_qtype": "int2"}, 0),
        (qwix.OdmlQatProvider, {"weight_qtype": "int8", "act_qtype": "int8"}, 3),
    ],
)
def test_qwix(provider, rule, quantizes):
    kind = qwix.QtRule if provider is qwix.QtProvider else qwix.QuantizationRule
    model = qwix.quantize_model(Net(), provider([kind(**rule)]))
    variables = model.init(jax.random.key(0), IMAGES)
    variables |= model.apply(variables, IMAGES, mutable="quant_stats")[1]
    graph = jg.trace(model, IMAGES[:1], params=variables)
    assert formats(graph) == dict.fromkeys(("conv", "fc", "heads"), rule["weight_qtype"])
    assert op_counts(graph)["Quantize"] >= quantizes
    # Qwix's dynamic scale puts each row's largest value right on a tie, which the last bit decides.
    is_dynamic = "act_qtype" in rule and not quantizes
    assert_same(graph, IMAGES, jax.jit(model.apply)(variables, IMAGES), decibels=40 if is_dynamic else 60)


def test_a_checkpoint_of_codes():
    params = {"fc": {"codes": (normal(64, 8) * 30).astype(np.int8), "scale": np.linspace(1, 2, 8, dtype=np.float32)}}
    net = lambda params, x: x @ params["fc"]["codes"] * params["fc"]["scale"]  # noqa: E731
    graph = jg.trace(net, X[:1], params=params)
    np.testing.assert_array_equal(graph.weights["fc"].codes, params["fc"]["codes"])
    assert_same(graph, X, net(params, X))


@pytest.mark.parametrize("dynamic", [True, False])
def test_a_quantized_module_inside_a_larger_one(dynamic):
    inner = jg.quantize(jg.trace(nnx.Sequential(nnx.Linear(64, 8, rngs=nnx.Rngs(0))), X[:1]), X, "w8a8-fast")
    larger = nnx.Sequential(jg.to_nnx(inner), nnx.Linear(8, 2, rngs=nnx.Rngs(0)))
    graph = jg.trace(larger, X, dynamic=dynamic)
    assert formats(graph) == {"layers/0/layers/0": "int8"}
    assert bool(graph.descriptor(graph.outputs[0]).dynamic[0]) == dynamic
    assert sqnr(larger(X), run_ort(graph, X)) > 60
    nnx.update(larger, jax.tree.map(lambda value: 2 * value, nnx.state(larger)))
    with pytest.raises(jg.Error, match="has changed"):
        jg.trace(larger, X, dynamic=dynamic)
