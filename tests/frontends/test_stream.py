import jax
import numpy as np
import pytest
from flax import linen as nn

import jgraph as jg
from jgraph import layers as L
from jgraph import ops
from tests.frontends.networks import linen_variables
from tests.frontends.support import assert_runs_like, normal


def images(**options):
    return jg.Stream((None, 8, 8, 4), **options)


def test_descriptors_flow_forward():
    stream = jg.Stream((None, "height", 8, 4)) << L.Conv(6, stride=2) << ops.Relu()
    assert stream.descriptor.dims == ("batch", "?", 4, 6)
    assert str((stream << L.GlobalAveragePool() << L.Quantize(0.5, dtype="int8")).descriptor) == "int8[batch,6]"
    assert stream.descriptor.quantization.scale == 0.5


def test_a_layer_names_its_node_its_output_and_its_weights():
    graph = (images() << L.Conv(2) << L.Conv(2) << L.Dense(3, name="head") << L.Output("logits")).build()
    assert [(node.name, node.output) for node in graph.nodes] == [
        ("conv", "conv"),
        ("conv_1", "conv_1"),
        ("head", "head/matmul"),
        ("head/add", "logits"),
    ]
    assert list(graph.constants)[-2:] == ["head/weight", "head/bias"]


def test_flax_parameters_fit_as_they_are():
    module, x = nn.Sequential([nn.Conv(5, (3, 3)), nn.BatchNorm(True), nn.relu, nn.Dense(2)]), normal(3, 8, 8, 4)
    variables = linen_variables(module, x)
    weights = {name: own | variables["batch_stats"].get(name, {}) for name, own in variables["params"].items()}
    stream = images(weights=weights) << L.Conv(5, name="layers_0") << L.BatchNorm(name="layers_1")
    stream << L.Relu() << L.Dense(2, name="layers_3")
    assert_runs_like(stream.build(), x, jax.jit(module.apply)(variables, x))


def test_seeded_weights_depend_only_on_the_seed_and_the_name():
    def weight(*before, **options):
        return (images(**options) << before << L.Conv(4, name="c")).build().constants["c/weight"]

    assert np.array_equal(weight(), weight(L.Conv(4), seed=0))
    assert np.array_equal(weight(), weight(weights={"c/bias": np.ones(4)}, seed=0))
    assert not np.array_equal(weight(), weight(seed=1))


def test_branches_inputs_and_outputs():
    stream = jg.Stream() << L.Input((None, 4), name="a") << L.Output("copy")
    other = jg.SubStream(stream) << L.Input((None, 4), name="b") << L.Exp(name="grown") << L.Output()
    stream << L.Add(other) << L.Output("sum") << L.Output("again") << L.Concat(stream) << L.Abs() << L.Output("size")
    a, b = normal(3, 4), normal(3, 4, seed=1)
    assert stream.build().outputs == ("copy", "grown", "sum", "again", "size")
    assert_runs_like(stream.build(), {"a": a, "b": b}, (a, np.exp(b), a + np.exp(b), a + np.exp(b), abs(a + np.exp(b))))
    assert [node.name for node in stream.build(other).nodes] == ["grown"]


def test_a_layer_that_fails_leaves_the_stream_as_it_was():
    stream = images() << L.Conv(4, name="first")
    with pytest.raises(jg.Error, match=r"'second' \(Conv\) cannot take float32\[.*larger than the padded input"):
        stream << L.Conv(4, 9, padding="valid", name="second")
    graph = (stream << L.Conv(4, name="second")).build()
    assert graph.node("second").inputs == ("first", "second/weight", "second/bias")


def test_a_branch_that_is_never_joined_is_an_error():
    stream = images()
    skip = jg.SubStream(stream)
    stream << L.Conv(4, name="lost") << L.Concat(skip) << L.Relu()
    with pytest.raises(jg.Error, match="nothing reads 'lost'"):
        stream.build()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jg.Stream("network"), "shape must be a tuple"),
        (lambda: jg.Stream((None, 0)), "shape must be a tuple"),
        (lambda: jg.Stream() << L.Relu(), "has no input"),
        (lambda: jg.Stream().build(), "is empty"),
        (lambda: images(layout="HWC"), "not a layout"),
        (lambda: images(weights=[1]), "dict of arrays"),
        (lambda: images() << L.Relu, r"Write Relu\(\)"),
        (lambda: images() << images(), "Join branches"),
        (lambda: images() << nn.relu, "takes a layer"),
        (lambda: images() << L.Add(images()), "two separate Streams"),
        (lambda: images() << L.Add(), "needs a branch"),
        (lambda: images() << L.Add(L.Relu()), "not a Relu"),
        (lambda: images() << L.Add(normal(3), name="sum"), r"'sum' \(Add\) cannot take float32\[.*float32\[3\]"),
        (lambda: images() << L.Relu(name="a") << L.Relu(name="a"), "two layers are named 'a'"),
        (lambda: images() << L.Relu() << L.Output("x"), "named 'x'"),
        (lambda: images() << L.Conv(6, groups=4), "groups must divide"),
        (lambda: images() << L.Conv(0), r"shape \[3, 3, 4, 0\]"),
        (lambda: images() << L.Conv(4, (3, 3, 3)), "each of the 2 spatial axes"),
        (lambda: images() << L.Conv(4, padding="full"), "'same', 'valid'"),
        (lambda: images() << L.Conv(4, weight=normal(4, 4, 3, 3)), r"\[3, 3, 4, 4\], not \[4, 4, 3, 3\]"),
        (lambda: images() << L.Flatten() << L.Conv(4), "spatial axis"),
        (lambda: images() << L.Reshape((8, 32)), "includes the batch"),
        (lambda: images() << L.Split(3), "3 equal parts"),
        (lambda: images() << L.Split((-1, -1)), "at most one -1"),
        (lambda: images() << L.Split((1, 2)), "add up to 4"),
        (lambda: (images() << L.Split(2))[2], "no output 2"),
        (lambda: images() << L.Dequantize(), "not quantized"),
        (lambda: images() << L.Quantize(0.0), "positive"),
        (lambda: images() << L.Quantize(1.0, -1), "from 0 to 255"),
        (lambda: images() << L.Quantize(1.0, dtype="float32"), "not a quantized type"),
        (lambda: images() << L.Quantize(1.0) << L.Conv(4), "dequantize first"),
        (lambda: images() << L.Resize(), "size or a scale"),
        (lambda: jg.Stream((None, None, 4)) << L.Flatten() << L.Dense(2), "fixed size"),
        (lambda: images(weights={"conv/wieght": 1}) << L.Conv(4), "no 'conv/weight'.*'conv/wieght'"),
        (
            lambda: (images(weights={"conv/bias": 1}, seed=0) << L.Conv(4, bias=False)).build(),
            "uses the weights 'conv/bias'",
        ),
    ],
)
def test_mistakes_get_clear_errors(mistake, message):
    with pytest.raises(jg.Error, match=message):
        mistake()
