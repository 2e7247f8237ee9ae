"""Streaming statistics of activations, in memory that does not grow with the data."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from jgraph import ops
from jgraph.ir import Graph
from jgraph.quantization.calibration.histogram import Histogram
from jgraph.quantization.calibration.probing import Probe, Reading
from jgraph.quantization.ranges import Range

# How many values of a tensor each sample adds to its histogram, besides each channel's extremes.
VALUES_PER_SAMPLE = 4096
# Equalization compares each channel's most extreme sample with the next one.
RANKS = 2
# Signs that turn a minimum and a maximum into distances from zero.
SIDES = np.array([[-1], [1]], np.float32)


def histogram_probes(graph: Graph, values: Mapping[str, int], axes: Mapping[str, int]) -> list[Probe]:
    """Probes that take about so many `values` of each tensor from each sample, along the given channel axes."""
    # A tensor of a convolution's rank is most likely stored with its channels last, and is cheapest to read so.
    convs = [(node.op, graph.descriptors[node.output].ndim) for node in graph.nodes if isinstance(node.op, ops.Conv)]
    likely = {ndim: op.channel_axis % ndim for op, ndim in convs}
    probes = []
    for tensor, count in values.items():
        shape = graph.descriptors[tensor].shape or (1,)
        axis = axes.get(tensor, likely.get(len(shape), len(shape) - 1))
        probes.append(Probe(tensor, axis, math.ceil(count / max(shape[axis], 1))))
    return probes


def channel_extremes(readings: Iterable[Reading], by_channel: set[str]) -> dict[str, np.ndarray]:
    """Each watched tensor's most extreme samples as [rank, side, channel], with the minima on side 0.

    A tensor has one channel here unless it is in `by_channel`.
    """
    distances: dict[str, np.ndarray] = {}
    for reading in readings:
        for name, pairs in reading.extremes.items():
            distance = pairs.transpose(0, 2, 1) * SIDES
            distance = distance if name in by_channel else distance.max(2, keepdims=True)
            distances[name] = np.sort(np.concatenate([distances.get(name, distance[:0]), distance]), axis=0)[-RANKS:]
    return {name: distance[::-1] * SIDES for name, distance in distances.items()}


def add_reading(
    histogram: Histogram, reading: Reading, probe: Probe, bounds: Range | None = None, factors: np.ndarray | None = None
) -> None:
    """Counts a tensor's values, cut to `bounds` and then divided by `factors` along the channels.

    The extremes count once each, and the rows stand for the rest, so tails are far more exact than from rows alone.
    """

    def adjust(values: np.ndarray) -> np.ndarray:
        values = values if bounds is None else np.clip(values, *bounds)
        return values if factors is None else values / factors

    if probe.tensor not in reading.extremes:
        return
    extremes = adjust(reading.extremes[probe.tensor].transpose(0, 2, 1))
    if not probe.rows:
        histogram.cover(extremes)
        return
    histogram.add_peaks(extremes[:, 0].min(1), extremes[:, 1].max(1))
    rows, positions = adjust(reading.rows[probe][:, :, 0]), reading.positions[probe.tensor]
    if rows.shape[1] == positions:
        histogram.add(rows)
        return
    histogram.add(extremes)
    is_extreme = (rows == extremes[:, :1]) | (rows == extremes[:, 1:])
    is_extreme &= rows != 0
    # An extreme that turns up twice is a plateau, such as the top of a ReLU6, and does stand for many.
    counted = is_extreme & (is_extreme.sum(1, keepdims=True) == 1)
    histogram.add(rows[~counted], positions / rows.shape[1])
