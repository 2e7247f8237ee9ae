import numpy as np
import pytest

import jgraph as jg
from jgraph import ops
from jgraph.quantization import Measurements
from jgraph.quantization.emission.emitter import to_graph
from jgraph.quantization.preparation import prepare
from jgraph.quantization.steps import ACTIVATION_STEPS, run_steps
from tests.quantization.models import chain, normal, run, start, uneven_network
from tests.support import ort_op_types, run_ort, sqnr

ACTIVATIONS = [ops.Relu(), ops.LeakyRelu(0.1), ops.Clip(0.0, 6.0), ops.Silu(), ops.HardSwish()]
GAINS = np.geomspace(0.03, 3, 8).astype(np.float32)


def equalized(graph, x):
    plan = run_steps(prepare(graph, jg.Recipe(), None), Measurements(graph, x), ACTIVATION_STEPS)
    # Far beyond the calibration data, where a clamp that was moved would show.
    assert sqnr(run(graph, 5 * x), run(plan.graph, 5 * x)) > 100
    return {item.origin for item in plan.rescaled.values()}


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda op: op.name)
def test_it_keeps_the_function_and_cuts_the_error(activation):
    graph, x, unseen = uneven_network(activation), normal(64, 3, 6, 6), normal(16, 3, 6, 6, seed=9)
    assert "n1" in equalized(graph, x)
    # These need no check, which would only cost compilations.
    measurements = Measurements(graph, x)
    even, plain = (
        to_graph(run_steps(prepare(graph, jg.Recipe(equalize=on, repair=False), None), measurements))
        for on in (True, False)
    )
    assert sqnr(run(graph, unseen), run_ort(even, unseen)) > sqnr(run(graph, unseen), run_ort(plain, unseen)) + 4
    assert sqnr(run(even, unseen, integer=True), run_ort(even, unseen)) > 40
    assert all(name.startswith(("Q", "Dequantize", "Transpose")) for name in ort_op_types(even))


def uneven_conv(builder, seed=0):
    return builder.add(ops.Conv(), "x", normal(8, 3, 1, 1, seed=seed) * GAINS[:, None, None, None], GAINS)


def residual(builder):
    return builder.add(ops.Add(), uneven_conv(builder), builder.add(ops.Relu(), uneven_conv(builder, 1)))


def concatenated(builder):
    halves = [builder.add(ops.Conv(), "x", normal(4, 3, 1, 1) * gain) for gain in (0.05, 2)]
    return builder.add(ops.Concat(1), *halves)


def squeezed_and_excited(builder):
    features = builder.add(ops.Relu(), uneven_conv(builder))
    gate = builder.add(ops.Conv(), builder.add(ops.GlobalAveragePool(), features), normal(8, 8, 1, 1))
    return builder.add(ops.Mul(), features, builder.add(ops.Sigmoid(), gate))


def shifted_and_padded(builder):
    pooled = builder.add(ops.MaxPool((2, 2)), uneven_conv(builder))
    padded = builder.add(ops.Pad(mode="reflect"), pooled, np.array([0, 0, 1, 1, 0, 0, 1, 1]))
    return builder.add(ops.Add(), padded, GAINS[:, None, None])


def squared(builder):
    features = uneven_conv(builder)
    return builder.add(ops.Mul(), features, features)


def shuffled(builder):
    groups = builder.add(ops.Reshape(), uneven_conv(builder), np.array([-1, 2, 4, 4, 4]))
    return builder.add(ops.Reshape(), builder.add(ops.Transpose((0, 2, 1, 3, 4)), groups), np.array([-1, 8, 4, 4]))


@pytest.mark.parametrize(
    ("middle", "is_rescaled"),
    [
        (residual, True),
        (concatenated, True),
        (squeezed_and_excited, True),
        (shifted_and_padded, True),
        (squared, False),
        (shuffled, False),
    ],
)
def test_structures(middle, is_rescaled):
    builder = start(None, 3, 4, 4)
    tensor = middle(builder)
    graph = builder.build([builder.add(ops.Conv(group=2), tensor, normal(4, 4, 3, 3))])
    assert (tensor in equalized(graph, normal(32, 3, 4, 4))) == is_rescaled


@pytest.mark.parametrize("between", [(ops.LayerNormalization(), GAINS, GAINS), (ops.Gelu(),)], ids=["folded", "mul"])
def test_outlier_channels_move_into_a_products_weights(between):
    graph = chain((None, 5, 8), (ops.MatMul(), normal(8, 8) * GAINS), between, (ops.MatMul(), normal(8, 4)))
    assert "n1" in equalized(graph, normal(32, 5, 8))
