import functools

import jax
import pytest

import jgraph as jg
from tests.frontends.networks import images, tokens
from tests.frontends.nnx_networks import Encoder, MobileNet, ResNet, nnx, nnx_model, run_nnx
from tests.frontends.support import assert_close, assert_runs_like, normal, op_counts
from tests.support import run_ort


@pytest.fixture(scope="module")
def resnet():
    return nnx_model(ResNet)


def test_nodes_are_named_after_modules(resnet):
    graph = jg.trace(resnet, images(2))
    names = [node.name for node in graph.nodes]
    assert names[:3] == ["stem", "relu", "maxpool"]
    assert names[3:10] == [f"blocks/0/{name}" for name in ("conv1", "bn1", "relu", "conv2", "bn2", "add", "relu_1")]
    assert names[-3:] == ["globalaveragepool", "flatten", "head"]
    assert graph.node("stem").inputs == ("x", "stem/kernel", "stem/bias")
    assert (graph.name, str(graph.descriptors["y"])) == ("ResNet", "float32[batch,10]")
    assert type(resnet.stem) is nnx.Conv


def test_methods_and_closures_of_nnx_modules(resnet):
    x = normal(2, 4, 4, 8)
    for graph in (jg.trace(lambda x: resnet.blocks[1](x), x), jg.trace(lambda model, x: model.blocks[1](x), resnet, x)):
        assert graph.node("blocks/1/conv1").inputs == ("x", "blocks/1/conv1/kernel")
    assert jg.trace(resnet.blocks[1].__call__, x).node("conv1").inputs == ("x", "conv1/kernel")


def test_nnx_modules_in_a_closure_are_traced_as_copies():
    encoder = nnx_model(lambda rngs: nnx.RNN(nnx.GRUCell(4, 4, rngs=rngs)))
    head, x = nnx_model(lambda rngs: nnx.Linear(4, 2, rngs=rngs)), normal(3, 5, 4)
    before = jax.tree.leaves(nnx.state(encoder))
    graph = jg.trace(lambda x: head(encoder(x)[:, -1]), x[:1])
    assert [node.name for node in graph.nodes if node.op.name in ("GRU", "Gemm")] == ["encoder/cell", "head"]
    assert op_counts(jg.trace(functools.partial(encoder, reverse=True), x))["GRU"] == 1
    assert all(old is new for old, new in zip(before, jax.tree.leaves(nnx.state(encoder)), strict=True))
    assert_close(run_ort(graph, x), head(run_nnx(encoder, x)[:, -1]))


def test_dynamic_sequence():
    model = nnx_model(Encoder)
    graph, ids = jg.trace(model, tokens(2), dynamic={0: "batch", 1: "sequence <= 32"}), tokens(3, length=20)
    assert graph.descriptors["ids"].dims == ("batch", "sequence")
    assert op_counts(graph)["ReduceMean"] == 1
    assert_runs_like(graph, ids, run_nnx(model, ids))


@pytest.mark.parametrize("multiple", ["", "4*"])
def test_dynamic_image_size(resnet, multiple):
    if not multiple:  # JAX cannot tell that the two sides of a strided residual block have one size.
        resnet = nnx.clone(resnet)
        resnet.blocks[1].project = nnx_model(lambda rngs: nnx.Conv(8, 16, (3, 3), 2, rngs=rngs))
    graph = jg.trace(resnet, images(2), dynamic={"x": {0: "batch", 1: f"{multiple}height", -2: f"{multiple}width"}})
    x = normal(3, 20, 12, 3) if multiple else normal(3, 13, 22, 3)
    assert op_counts(graph)["GlobalAveragePool"] == 1
    assert_runs_like(graph, x, run_nnx(resnet, x))


def test_layers_stacked_by_nnx_scan():
    class Stack(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 3))

        def __call__(self, x):
            return nnx.scan(nnx.remat(lambda x, layer: nnx.relu(layer(x))), out_axes=nnx.Carry)(x, self.layers)

    model = nnx_model(Stack)
    graph = jg.trace(model, normal(2, 4))
    assert op_counts(graph) == {"Gemm": 3, "Relu": 3}
    assert_runs_like(graph, normal(3, 4), run_nnx(model, normal(3, 4)))


@pytest.mark.parametrize(
    ("create", "cause"),
    [
        (lambda: nnx.BatchNorm(4, rngs=nnx.Rngs(0)), "changes its 'mean'"),
        (lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)), "random"),
    ],
)
def test_nnx_training_mode_is_refused(create, cause):
    model = create()
    with pytest.raises(jg.Error, match=rf"{cause}.*model\.eval\(\)"):
        jg.trace(model, normal(2, 4))
    models = [model]
    for function in (lambda x: model(x), lambda x: models[0](x)):
        with pytest.raises(jg.Error, match="training mode"):
            jg.trace(function, normal(2, 4))


def both_ways(rngs):
    return nnx.Bidirectional(*(nnx.RNN(nnx.GRUCell(8, 4, rngs=rngs)) for _ in range(2)))


@pytest.mark.parametrize(
    ("create", "ops"),
    [
        (lambda rngs: nnx.RNN(nnx.LSTMCell(8, 4, rngs=rngs)), {"LSTM": 1}),
        (lambda rngs: nnx.RNN(nnx.OptimizedLSTMCell(8, 4, rngs=rngs)), {"LSTM": 1}),
        (both_ways, {"GRU": 2}),
    ],
)
def test_nnx_recurrent_layer_takes_any_length(create, ops):
    model, x = nnx_model(create), normal(3, 7, 8)
    graph = jg.trace(model, normal(2, 5, 8), dynamic={0: "batch", 1: "time"})
    assert ops.items() <= op_counts(graph).items()
    assert_runs_like(graph, x, run_nnx(model, x))


@pytest.mark.parametrize(("network", "data"), [(MobileNet, images), (Encoder, tokens)])
def test_new_nnx_weights_go_into_a_saved_graph(network, data, tmp_path):
    jg.save(jg.trace(nnx_model(network), data(2)), tmp_path / "model.safetensors")
    trained = nnx_model(network, seed=1)
    graph = jg.with_weights(jg.load(tmp_path / "model.safetensors"), trained)
    assert_close(run_ort(graph, data(3)), run_nnx(trained, data(3)))
