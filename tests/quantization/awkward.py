"""Models and data that are no image classifiers, and a measure of error that shares no code with the quantizer's."""

import numpy as np

from jgraph import ops
from tests.quantization.models import chain, normal
from tests.support import run_ort


def spread_decibels(exact, found):
    """The outputs' variation around their mean over the samples, against the error."""
    exact, found = np.asarray(exact, np.float64), np.asarray(found, np.float64)
    with np.errstate(divide="ignore"):
        return float(10 * np.log10(np.square(exact - exact.mean(0)).sum() / np.square(exact - found).sum()))


def fresh_decibels(graph, quantized, x):
    """`spread_decibels` of a graph's one output, with both graphs run by ONNX Runtime."""
    return spread_decibels(run_ort(graph, x), run_ort(quantized, x))


def sensor_table(count, seed=0):
    """Raw columns in unlike units: a pressure in Pa, a flow, a valve's state, a temperature in K and a share."""
    random = np.random.default_rng(seed)
    columns = (
        random.normal(101_000, 900, count),
        random.lognormal(3, 0.4, count),
        random.integers(0, 2, count),
        random.normal(295, 4, count),
        random.uniform(0, 0.05, count),
    )
    return np.stack(columns, axis=1).astype(np.float32)


def table_network(outputs, *ending, batch=None, offset=0.0):
    """Three layers on `sensor_table`, with its standardization folded into the first, as training pipelines do."""
    table = sensor_table(1000)
    first = normal(5, 48) * 0.5 / table.std(0)[:, None]
    return chain(
        (batch, 5),
        (ops.Gemm(), first, -table.mean(0) @ first),
        (ops.Relu(),),
        (ops.Gemm(), normal(48, 48, seed=1) * np.float32(0.2)),
        (ops.Relu(),),
        (ops.Gemm(), normal(48, outputs, seed=2) * np.float32(0.2), np.full(outputs, offset, np.float32)),
        *ending,
    )


def plain_network(inputs=24, outputs=6, batch=None):
    """Three layers that suit standard normal data."""
    return chain(
        (batch, inputs),
        (ops.Gemm(), normal(inputs, 48) * np.float32(0.25)),
        (ops.Relu(),),
        (ops.Gemm(), normal(48, 48, seed=1) * np.float32(0.2)),
        (ops.Relu(),),
        (ops.Gemm(), normal(48, outputs, seed=2) * np.float32(0.2)),
    )


def one_class(label, count, seed=0):
    """Samples for `plain_network` in which only the three inputs of this class, of eight, are active."""
    active = np.arange(24) // 3 == label
    return normal(count, 24, seed=seed) * np.float32(0.02) + active * (1 + normal(count, 24, seed=seed + 99) / 2)
