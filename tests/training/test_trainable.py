"""Training in a user's own loop gives a graph, and a file, that compute what the loop did."""

import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.datasets import load_digits

import jgraph as jg
from jgraph.layers import Conv, Dense, Flatten, MaxPool, Relu
from tests.frontends.support import assert_close, normal
from tests.support import ort_op_types, run_ort, sqnr

DIGITS = load_digits()
X, Y = (DIGITS.data / 16).astype(np.float32), DIGITS.target


def mlp():
    return (jg.Stream((None, 64)) << Dense(64, name="fc") << Relu() << Dense(10, name="head")).build()


def cnn():
    stream = jg.Stream((None, 8, 8, 1)) << Conv(4, 3, name="odd") << Relu() << Conv(8, 3, name="even") << Relu()
    return (stream << MaxPool(2) << Flatten() << Dense(10, name="head")).build()


def train(model, x, steps, rate=1e-2):
    optimizer = optax.adam(rate)

    @jax.jit
    def step(params, state, x, y):
        loss = lambda params: optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()  # noqa: E731
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        return optax.apply_updates(params, updates), state

    params, state = model.params, optimizer.init(model.params)
    for rows in np.random.default_rng(0).integers(1400, size=(steps, 64)):
        params, state = step(params, state, x[rows], Y[rows])
    return params


def quantized(graph, x, **settings):
    return jg.quantize(graph, x[:128], jg.Recipe("w8a8-fast", **settings))


@pytest.mark.filterwarnings("ignore::jgraph.errors.AccuracyWarning")  # Until it is trained, it is ruined.
@pytest.mark.parametrize(("weights", "activations"), [("int4", "uint4"), ("int2", "uint8")])
def test_few_bits_from_scratch_ship_as_trained(weights, activations):
    model = jg.trainable(quantized(mlp(), X, weights=weights, activations=activations))
    params = train(model, X, 400)
    in_loop, trained = np.asarray(model.apply(params, X[1400:])), model.to_graph(params)
    assert (in_loop.argmax(1) == Y[1400:]).mean() > 0.88
    assert {weight.format.name for weight in trained.weights.values()} == {weights}
    assert (run_ort(trained, X[1400:]).argmax(1) == in_loop.argmax(1)).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "recipe",
    [
        "w8a8",
        "w8a8-dynamic",
        "w4",
        "fp8",
        jg.Recipe("w8a8-fast", symmetric_weights=False),
        *(jg.Recipe("w8", weights=format) for format in ("mxfp4", "nvfp4", "nf4")),
    ],
    ids=lambda recipe: recipe if isinstance(recipe, str) else recipe.weights,
)
def test_every_format_stays_on_its_grid(recipe):
    q = jg.quantize(mlp(), X[:128], recipe)
    model = jg.trainable(q)
    for name, weight in model.to_graph().weights.items():
        np.testing.assert_allclose(weight.dequantize(), q.weights[name].dequantize(), rtol=1e-6)
    params = train(model, X, 30)
    trained = model.to_graph(params)
    assert sqnr(model.apply(params, X), jg.compile(trained)(X)) > 60
    assert trained.weights["fc"].format == q.weights["fc"].format
    assert (trained.weights["fc"].codes != q.weights["fc"].codes).mean() > 0.1


def test_a_trained_graph_keeps_its_integer_kernels_and_cannot_saturate_them():
    x = X.reshape(-1, 8, 8, 1)
    q = quantized(cnn(), x)
    model = jg.trainable(q)
    params = train(model, x, 60, rate=0.05)
    trained = model.to_graph(params)
    assert ort_op_types(trained) == ort_op_types(q)
    assert sqnr(model.apply(params, x), run_ort(trained, x)) > 45
    codes = {name: weight.codes.astype(int) for name, weight in trained.weights.items()}
    assert np.abs(codes["odd"]).max() <= 64 < np.abs(codes["even"]).max()
    assert np.abs(codes["even"][:, :, ::2] + codes["even"][:, :, 1::2]).max() <= 128


def test_norms_and_embeddings_are_learned_too():
    class Net(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.norm = nnx.Embed(17, 16, rngs=rngs), nnx.LayerNorm(16, rngs=rngs)
            self.fc = nnx.Linear(16, 4, rngs=rngs)

        def __call__(self, ids):
            return self.fc(self.norm(self.embed(ids)))

    ids = DIGITS.data[:64].astype(np.int32)
    model = jg.trainable(jg.quantize(jg.trace(Net(nnx.Rngs(0)), ids[:1]), ids, "w8a8-fast"))
    gradients = jax.jit(jax.grad(lambda model: (model(ids) ** 2).mean()))(model).params
    assert set(gradients["weights"]) == {"embed", "fc"}
    assert {"norm", "norm:2"} < set(gradients["floats"])
    assert all(np.abs(gradient).max() > 0 for gradient in jax.tree.leaves(gradients))


def test_a_file_from_disk_can_be_trained(tmp_path):
    jg.save(quantized(mlp(), X), tmp_path / "model.onnx")
    model = jg.trainable(jg.load(tmp_path / "model.onnx"))
    params = train(model, X, 20)
    assert sqnr(model.apply(params, X), run_ort(model.to_graph(params), X)) > 45


def test_as_a_module_inside_a_larger_one():
    backbone = jg.to_nnx(quantized(mlp(), X, weights="int4"), trainable=True)
    net = nnx.Sequential(backbone, nnx.Linear(10, 10, rngs=nnx.Rngs(0)))
    optimizer, before = nnx.Optimizer(net, optax.adam(1e-2), wrt=nnx.Param), backbone.to_graph()

    @nnx.jit
    def step(net, optimizer):
        loss = lambda net: optax.softmax_cross_entropy_with_integer_labels(net(X), Y).mean()  # noqa: E731
        optimizer.update(net, nnx.grad(loss)(net))

    for _ in range(10):
        step(net, optimizer)
    traced = jg.trace(net, X[:1])
    codes = backbone.to_graph().weights["fc"].codes
    assert (codes != before.weights["fc"].codes).any()
    np.testing.assert_array_equal(traced.weights["layers/0/fc"].codes, codes)
    assert sqnr(net(X), run_ort(traced, X)) > 45


ON_A_MESH = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 4)
from jax.sharding import AxisType, NamedSharding, PartitionSpec
import jgraph as jg
from tests.training.test_trainable import X, cnn, quantized

x = X[:32].reshape(-1, 8, 8, 1)
model = jg.trainable(quantized(cnn(), x))
gradient = jax.jit(jax.grad(lambda params, x: (model.apply(params, x) ** 2).mean()))
start = jax.tree.map(lambda value: value + 0.01, model.params)
expected = gradient(start, x)
for kind in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("data",), (kind,))
    with jax.set_mesh(mesh):
        params = jax.device_put(start, NamedSharding(mesh, PartitionSpec()))
        found = gradient(params, jax.device_put(x, NamedSharding(mesh, PartitionSpec("data"))))
        assert model.to_graph(params).weights.keys() == {"odd", "even", "head"}
    for got, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        np.testing.assert_allclose(got, wanted, atol=1e-2 * np.abs(wanted).max())
"""


@pytest.mark.exhaustive
def test_on_a_mesh():
    subprocess.run([sys.executable, "-c", ON_A_MESH], check=True)


def test_mistakes_get_clear_errors():
    with pytest.raises(jg.Error, match=r"Call jg\.quantize first"):
        jg.trainable(mlp())
    model = jg.trainable(quantized(mlp(), X))
    with pytest.raises(jg.Error, match="not this model's"):
        model.apply(model.params | {"weights": {"fc": normal(2, 2)}}, X)
    with pytest.raises(jg.Error, match="diverged"):
        model.to_graph(jax.tree.map(lambda value: value * np.nan, model.params))
    assert_close(model(X), jg.compile(model.to_graph())(X), 0.01)
