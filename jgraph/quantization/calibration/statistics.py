"""Streaming statistics of activations, in memory that does not grow with the data."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np

from jgraph import backends, ops
from jgraph.ir import Graph
from jgraph.quantization.calibration.histogram import Histogram
from jgraph.quantization.calibration.probing import Probe, Reading
from jgraph.quantization.ranges import Range

# How many values of a tensor each sample adds to its histogram, besides each channel's extremes.
VALUES_PER_SAMPLE = 4096
# Signs that turn a minimum and a maximum into distances from zero.
SIDES = np.array([[-1], [1]], np.float32)
# One call for this many samples takes little longer than one for each.
JOINED_SAMPLES = 32


class Count(NamedTuple):
    """A histogram of a tensor's values, cut to `bounds` and then divided by `factors` along the channels."""

    histogram: Histogram
    probe: Probe
    bounds: Range | None = None
    factors: np.ndarray | float = 1.0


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


def fill_histograms(readings: Iterable[Reading], counts: Collection[Count]) -> None:
    """Adds a pass over the data to each count's histogram."""
    probes = {count.probe for count in counts}
    small = (replace(x, outputs={}, rows={probe: x.rows[probe] for probe in probes if probe.rows}) for x in readings)
    for (size, *_), alike in groupby(small, _shapes):
        while run := list(islice(alike, math.ceil(JOINED_SAMPLES / size))):
            list(backends.map_numpy(functools.partial(_add_readings, run), counts))


def _shapes(reading: Reading) -> tuple[int, object, object]:
    return reading.batch.size, reading.positions, [values.shape[1:] for values in reading.extremes.values()]


def channel_extremes(readings: Iterable[Reading], by_channel: set[str]) -> dict[str, np.ndarray]:
    """Each watched tensor's two most extreme samples as [rank, side, channel], with the minima on side 0.

    A tensor has one channel here unless it is in `by_channel`.
    """
    distances: dict[str, np.ndarray] = {}
    for reading in readings:
        for name, pairs in reading.extremes.items():
            distance = np.multiply(pairs.transpose(0, 2, 1), SIDES, order="C")
            distance = distance if name in by_channel else distance.max(2, keepdims=True)
            distances[name] = _greatest_two(np.concatenate([distances.get(name, distance[:0]), distance]))
    return {name: distance * SIDES for name, distance in distances.items()}


def _greatest_two(values: np.ndarray) -> np.ndarray:
    """The greatest along the first axis, and the next if there is one. Sorting so short an axis is slow."""
    first = values.max(0)
    is_first = values == first
    second = np.where(is_first.sum(0) > 1, first, np.where(is_first, -np.inf, values).max(0))
    return np.stack([first, second])[: len(values)]


def _add_readings(readings: list[Reading], count: Count) -> None:
    """The extremes count once each and the rows stand for the rest, so tails are more exact than from rows alone."""
    histogram, probe, bounds, factors = count

    def adjusted(parts: list[np.ndarray]) -> np.ndarray:
        values = np.concatenate(parts)
        return (values if bounds is None else np.clip(values, *bounds)) / factors

    if probe.tensor not in readings[0].extremes:
        return
    extremes = adjusted([reading.extremes[probe.tensor].transpose(0, 2, 1) for reading in readings])
    if not probe.rows:
        histogram.cover(extremes)
        return
    histogram.add_peaks(extremes[:, 0].min(1), extremes[:, 1].max(1))
    rows = adjusted([reading.rows[probe][:, :, 0] for reading in readings])
    positions = readings[0].positions[probe.tensor]
    if rows.shape[1] == positions:
        histogram.add(rows)
        return
    histogram.add(extremes)
    is_extreme = (rows == extremes[:, :1]) | (rows == extremes[:, 1:])
    is_extreme &= rows != 0
    # An extreme that turns up twice is a plateau, such as the top of a ReLU6, and does stand for many.
    counted = is_extreme & (is_extreme.sum(1, keepdims=True) == 1)
    histogram.add(rows[~counted], positions / rows.shape[1])
