import collections
import functools

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

import jgraph as jg
from tests.frontends import networks
from tests.frontends.networks import images, linen_variables, tokens
from tests.frontends.support import assert_close, assert_runs_like, normal, op_counts
from tests.support import run_ort


def test_every_way_to_pass_a_linen_model_gives_the_same_names():
    module = networks.LinenResNet()
    variables, x = linen_variables(module, images(1)), images(2)
    graphs = [
        jg.trace(module, x, params=variables),
        jg.trace(module, variables, x, train=False),
        jg.trace(module.apply, variables, x),
        jg.trace(module.bind(variables), x),
        jg.trace(lambda x: module.apply(variables, x), x),
        jg.trace(jax.jit(lambda x: module.apply(variables, x)), x),
        jg.trace(functools.partial(module.apply, variables), x),
    ]
    for graph in graphs:
        assert graph.node("Conv_0").inputs == ("x", "Conv_0/kernel")
        assert graph.node("BatchNorm_1").inputs[1:] == tuple(
            f"BatchNorm_1/{name}" for name in ("scale", "bias", "mean", "var")
        )
        assert [node.name for node in graph.nodes] == [node.name for node in graphs[0].nodes]


def test_a_plain_function_names_layers_after_its_arrays_and_scopes():
    w, params = normal(4, 4), {"out": {"w": jnp.asarray(normal(4, 2))}}

    def function(x):
        with jax.named_scope("hidden"):
            x = jnp.tanh(x @ w)
        return x @ params["out"]["w"]

    graph = jg.trace(function, normal(2, 4))
    assert [node.name for node in graph.nodes] == ["hidden/gemm", "hidden/tanh", "out"]
    assert set(graph.constants) == {"w", "out/w"}


def test_pytrees_in_and_out():
    Result = collections.namedtuple("Result", "total parts")

    def function(batch, pair, *, gain, power=1):
        return Result(batch["a"] * gain + pair[0], {"first": pair[1] ** power, "none": None})

    def arguments(size):
        return {"a": normal(size, 3)}, (normal(size, 1), normal(size))

    graph = jg.trace(function, *arguments(2), gain=normal(3), power=2)
    assert graph.inputs == ("batch/a", "pair/0", "pair/1", "gain")
    assert graph.outputs == ("total", "parts/first")
    inputs = dict(zip(graph.inputs, jax.tree.leaves([arguments(5), normal(3)])))
    assert_runs_like(graph, inputs, function(*arguments(5), gain=normal(3), power=2))


def test_a_lone_dict_keeps_its_keys():
    graph = jg.trace(
        lambda batch: (batch["ids"] * batch["mask"], batch["ids"]),
        {"ids": tokens(2), "mask": normal(2, 12).astype(float)},
    )
    assert graph.outputs == ("y/0", "y/1")
    assert {name: str(graph.descriptors[name]) for name in graph.inputs} == {
        "ids": "int64[batch,12]",
        "mask": "float32[batch,12]",
    }


def test_an_input_whose_first_size_is_the_batch_by_chance_stays_fixed():
    graph = jg.trace(lambda x, gain, y: x * gain + y, normal(3, 3), normal(3), normal(3, 3))
    assert [graph.descriptors[name].dims for name in graph.inputs] == [("batch", 3), (3,), ("batch", 3)]


def test_a_model_with_a_built_in_batch_is_traced_for_that_size():
    with pytest.warns(UserWarning, match="first axis cannot vary"):
        assert jg.trace(lambda x: x.reshape(2, 4), normal(2, 2, 2)).descriptors["x"].dims == (2, 2, 2)
    with pytest.raises(jg.Error, match="does not fit every size"):
        jg.trace(lambda x: x.reshape(2, 4), normal(2, 2, 2), dynamic=True)


@pytest.mark.parametrize(("network", "data"), [(networks.LinenResNet, images), (networks.LinenEncoder, tokens)])
def test_bfloat16_is_computed_in_float32(network, data):
    half, full = network(jnp.bfloat16), network(jnp.float32)
    variables = linen_variables(half, data(1))
    graph = jg.trace(half, data(2), params=variables)
    variables = jax.tree.map(lambda x: x.astype(jnp.float32), variables)
    assert op_counts(graph) == op_counts(jg.trace(full, data(2), params=variables))
    # Constants such as 1 / sqrt(depth) keep their rounding to 8 bits.
    assert_close(run_ort(graph, data(3)), jax.jit(full.apply)(variables, data(3)), 2**-8)


def test_linen_training_mode_is_refused():
    norm, dropout, x = nn.BatchNorm(use_running_average=False), nn.Dropout(0.5, deterministic=False), normal(2, 4)
    variables = linen_variables(norm, x)
    for function in (
        lambda x: norm.apply(variables, x),
        lambda x: norm.apply(variables, x, mutable=["batch_stats"])[0],
        lambda x: dropout.apply({}, x),
        lambda x: dropout.apply({}, x, rngs={"dropout": jax.random.PRNGKey(0)}),
    ):
        with pytest.raises(jg.Error, match="training mode"):
            jg.trace(function, x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jg.trace(jnp.sin), "example input"),
        (lambda x: jg.trace(jnp.sin, [1.0, 2.0]), "example input"),
        (lambda x: jg.trace("model.onnx", x), "takes a function"),
        (lambda x: jg.trace(nn.Dense, x), "instance"),
        (lambda x: jg.trace(nn.Dense(2), x), "needs its variables"),
        (lambda x: jg.trace(lambda x: None, x), "no arrays"),
        (lambda x: jg.trace(lambda x: x @ x, x), r"cannot trace lambda on x: float32\[2, 4\]"),
        (lambda x: jg.trace(lambda x: x if x.sum() > 0 else -x, x), "boolean conversion"),
        (lambda x: jg.trace(lambda x: x, x, dynamic={"z": {0: "batch"}}), "'z', which is no input"),
        (lambda x: jg.trace(lambda x: x, x, dynamic={2: "batch"}), "2 axes"),
        (lambda x: jg.trace(lambda x: x, x, dynamic={0: "a b"}), "dynamic size is written"),
        (lambda x: jg.trace(lambda x: x, x, dynamic={1: "3*width"}), "does not fit"),
        (lambda x: jg.trace(lambda x: x, x, dynamic="batch"), "dynamic= takes"),
    ],
)
def test_mistakes_get_clear_errors(call, message):
    with pytest.raises(jg.Error, match=message):
        call(normal(2, 4))
