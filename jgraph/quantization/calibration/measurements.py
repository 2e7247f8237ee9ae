"""All that the quantizer reads from calibration data, measured once and kept.

One compiled program runs the float graph, and its readings wait in a temporary file for the later passes. A plan that
was equalized is measured through its tensors' origins in that graph. Results are kept under what they depend on, so a
second recipe computes only what is new to it.
"""

import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain

import numpy as np
from jax.sharding import Mesh

from jgraph.backends.devices import DeviceLike
from jgraph.data import Data, Labels
from jgraph.errors import DataError, GraphError, UnsupportedError
from jgraph.ir import Graph, Node
from jgraph.passes.host import split_at_host
from jgraph.quantization.calibration.histogram import Histogram
from jgraph.quantization.calibration.moments import LayerInput, Matrices, Moments, RoundingError
from jgraph.quantization.calibration.probing import Probe, Prober, Reading
from jgraph.quantization.calibration.recording import Recording
from jgraph.quantization.calibration.samples import HELD_OUT_SHARE, Samples
from jgraph.quantization.calibration.statistics import (
    VALUES_PER_SAMPLE,
    add_reading,
    channel_extremes,
    histogram_probes,
)
from jgraph.quantization.placement.flow import activations, saturations
from jgraph.quantization.plan import Plan
from jgraph.quantization.precision.judging import Judge, OutputStatistics, Score
from jgraph.quantization.precision.outputs import find_parts, judged_tensors

# Min-max needs only the extremes. These few values from each sample tell how much its clipping matters.
VALUES_FOR_MIN_MAX = 256
# More held-out samples would slow every check, and tell little more.
MOST_HELD_OUT = 256
# The float outputs' means and margins need no more samples than this.
SAMPLES_FOR_OUTPUTS = 128
# The multiply-adds that a check may spend on fitted samples besides.
BACKUP_WORK = 1e10


class Measurements:
    """A graph's calibration data, with all that has been measured on it. Pass it as `data` to measure nothing twice.

    `jg.quantize`, `jg.tune` and `jg.sensitivity` take it. It holds on to the data, so do not change that meanwhile.

    Args:
        graph: The float graph.
        data: Calibration samples, in any form that `jgraph.data` takes.
        labels: The samples' classes, for `jg.tune` with `accuracy_drop=`.
        device: Where to run.
        mesh: Devices to split each batch across.
        held_out: One sample in this many is kept from calibration, to check on.

    Raises:
        DataError: If the data does not fit the graph, or never varies.

    Example:
        >>> import numpy as np, jgraph as jg
        >>> graph = (jg.Stream((None, 8)) << jg.layers.Dense(4, name="fc")).build()
        >>> measurements = jg.Measurements(graph, np.random.default_rng(0).normal(size=(64, 8)))
        >>> [jg.quantize(graph, measurements, name).weights["fc"].codes.dtype.name for name in ("w8", "w8a8")]
        ['int8', 'int8']
    """

    def __init__(
        self,
        graph: Graph,
        data: Data,
        *,
        labels: Labels | None = None,
        device: DeviceLike = None,
        mesh: Mesh | None = None,
        held_out: int = HELD_OUT_SHARE,
    ) -> None:
        if not isinstance(held_out, int) or held_out < 2:
            raise DataError(f"held_out must be a whole number of at least 2, not {held_out!r}.")
        self.graph = graph
        self.traceable = traceable_part(graph)
        self.samples = Samples.of(self.traceable, data, device, mesh, labels).in_few_shapes()
        _check_variation(self.samples)
        self.fitted, self.held_out = self.samples.split(held_out, MOST_HELD_OUT if labels is None else None)
        self._watch: _Watch | None = None
        # The last plan that was checked, with its graph and scores.
        self.checked: tuple[Plan, Graph, list[Score]] | None = None

    @classmethod
    def of(
        cls, graph: Graph, data: "Data | Measurements", device: DeviceLike = None, mesh: Mesh | None = None
    ) -> "Measurements":
        """The measurements themselves if they were made for this graph, and otherwise new ones of the same data."""
        if not isinstance(data, Measurements):
            return cls(graph, data, device=device, mesh=mesh)
        if device is not None or mesh is not None:
            raise UnsupportedError("measurements run where they were made. Pass device= or mesh= to jg.Measurements.")
        if data.graph is graph:
            return data
        return cls(graph, data.samples.source, device=data.samples.device, mesh=data.samples.mesh)

    def watch(self, plan: Plan, axes: Mapping[str, int], layers: list[Node]) -> None:
        """Prepares to measure a plan that is placed and not yet equalized. It must come before all that follows.

        Args:
            axes: The channel axis of each tensor that may be rescaled.
            layers: The layers whose inputs' moments are wanted.
        """
        observers = dict.fromkeys(activations(plan.graph) if plan.everywhere else (), plan.recipe.observer)
        observers |= {name: site.settings.observer for name, site in plan.sites.items() if site.group == name}
        values = dict.fromkeys(axes, VALUES_FOR_MIN_MAX) | {
            name: VALUES_FOR_MIN_MAX if observer == "minmax" else VALUES_PER_SAMPLE
            for name, observer in observers.items()
            if name not in plan.graph.constants
        }
        matrices = {layer.name: Matrices.of(plan.graph, layer, len(self.fitted)) for layer in layers}
        earlier = self._watch
        if earlier and earlier.graph.nodes == plan.graph.nodes:
            if earlier.covers(values, axes, matrices):
                return
            values = earlier.values | {name: max(count, earlier.values.get(name, 0)) for name, count in values.items()}
            axes = {**earlier.axes, **axes}
            matrices = earlier.matrices | matrices
        self._watch = _Watch(plan.graph, self.samples, values, axes, matrices)

    @property
    def prepared(self) -> Graph:
        """The prepared float graph, before equalization."""
        return self._watched.graph

    def extremes(self) -> dict[str, np.ndarray]:
        """Each watched tensor's extremes over the fitted samples, as `channel_extremes` gives them."""
        watch = self._watched
        if watch.extremes is None:
            watch.extremes = channel_extremes(watch.read(self.fitted, "Measuring channels"), set(watch.axes))
        return watch.extremes

    def has_channels(self, tensor: str, axis: int) -> bool:
        """Whether `extremes` has each channel of a tensor along this axis. It has none of an empty tensor."""
        return self._watched.axes.get(tensor) == axis and tensor in self.extremes()

    def histograms(self, plan: Plan, tensors: Iterable[str], only_known: bool = False) -> dict[str, Histogram]:
        """The histograms of these tensors of a plan; with `only_known`, of those that take no further pass.

        They count the held-out samples too, since a range that missed them would clip more new data.
        """
        watch = self._watched
        keys = {name: _scaling(plan, name) for name in tensors if plan.origin(name) in watch.probes}
        if only_known:
            keys = {name: key for name, key in keys.items() if key in watch.histograms}
        new = {name: Histogram() for name, key in keys.items() if key not in watch.histograms}
        probes = {name: watch.probes[plan.origin(name)] for name in new}
        halves = [samples for samples in (self.fitted, self.held_out) if samples and new]
        for reading in chain.from_iterable(watch.read(x, "Calibrating", set(probes.values())) for x in halves):
            for name, histogram in new.items():
                factors = plan.rescaled[name].factors if name in plan.rescaled else None
                origin, _, is_min_max = keys[name]
                # Min-max means the true extremes. Other observers need no more range than the next op responds to.
                add_reading(histogram, reading, probes[name], None if is_min_max else watch.limits.get(origin), factors)
        watch.histograms.update((keys[name], histogram) for name, histogram in new.items())
        return {name: watch.histograms[key] for name, key in keys.items()}

    def moments(self, plan: Plan, layers: Iterable[str]) -> dict[str, LayerInput]:
        """The moments of these layers' inputs over the fitted samples, as a plan rescales and rounds them."""
        watch = self._watched
        # Layers that read the same rows, such as attention's three projections, share their moments.
        keys = {name: _rows_key(plan, name, watch.matrices[name]) for name in layers if name in watch.matrices}
        # Other ranges change only how the rows are rounded, which is far cheaper to sum than their products.
        grids = {name: (key, _grid_key(plan, name)) for name, key in keys.items() if name in plan.readers}
        moments = {key: (name, Moments()) for name, key in keys.items() if key not in watch.moments}
        roundings = {key: (name, RoundingError()) for name, key in grids.items() if key not in watch.roundings}
        needed = {name: watch.matrices[name].probe for name, _ in (*moments.values(), *roundings.values())}
        for reading in watch.read(self.fitted, "Measuring covariances", set(needed.values())) if needed else ():
            rows = {name: _input_rows(plan, name, reading, probe) for name, probe in needed.items()}
            for name, sums in moments.values():
                sums.add(watch.matrices[name].rows(rows[name]))
            for name, error in roundings.values():
                error.add(plan, watch.matrices[name], name, rows[name])
        watch.moments.update((key, sums) for key, (_, sums) in moments.items())
        watch.roundings.update((key, error) for key, (_, error) in roundings.items())
        return {
            name: LayerInput(
                watch.matrices[name], watch.moments[key], watch.roundings[grids[name]].mean if name in grids else 0.0
            )
            for name, key in keys.items()
        }

    def judge(self, samples: Samples | None = None) -> Judge:
        """What scores outputs on these samples. By default they are the held-out ones, or without any, all.

        For a small model, the held-out samples are backed up by fitted ones. A NaN or a tie may hit one sample in 50.
        """
        watch = self._watched
        key = None if samples is None else (samples.numbers.tobytes(), samples.piece)
        if key not in watch.judges:
            backup = None
            affordable = min(int(BACKUP_WORK / self.work_per_sample), MOST_HELD_OUT)
            if samples is None and self.held_out and affordable >= min(2 * len(self.held_out), MOST_HELD_OUT):
                backup = self.judge(self.fitted.spread(affordable))
            if len(watch.outputs.seen) < min(len(self.fitted), SAMPLES_FOR_OUTPUTS):
                for _ in watch.read(self.fitted.spread(SAMPLES_FOR_OUTPUTS), "Running the float model"):
                    pass
            samples = samples or self.held_out or self.samples
            readings = watch.read(samples, "Running the float model")
            watch.judges[key] = Judge(samples, watch.outputs, (reading.outputs for reading in readings), backup)
        return watch.judges[key]

    def free_weights(self) -> None:
        """Frees the float model's copy on the device. A pass that is not recorded yet makes a new one."""
        self._watched.prober.cache_clear()

    @property
    def work_per_sample(self) -> float:
        """About how many multiply-adds the float graph takes for one sample."""
        return self.samples.work(self.prepared) / len(self.samples)

    @property
    def _watched(self) -> "_Watch":
        assert self._watch is not None, "a step measured before `watch` was called"
        return self._watch


class _Watch:
    """One compiled program that reads a prepared graph's tensors, and what it has measured so far."""

    def __init__(
        self,
        graph: Graph,
        samples: Samples,
        values: dict[str, int],
        axes: Mapping[str, int],
        matrices: dict[str, Matrices],
    ) -> None:
        self.graph = graph
        self.values = values
        self.axes = axes
        self.matrices = matrices
        self.probes = {probe.tensor: probe for probe in histogram_probes(graph, values, axes)}
        self.limits = saturations(graph)
        parts = find_parts(graph)
        self.outputs = OutputStatistics(graph, parts)
        judged = replace(graph, outputs=tuple(dict.fromkeys((*graph.outputs, *judged_tensors(parts)))))
        sampled = [each.probe for each in matrices.values()]
        self.prober = functools.cache(functools.partial(Prober, judged, samples, list(self.probes.values()), sampled))
        self._recordings: dict[Samples, Recording] = {}
        self.extremes: dict[str, np.ndarray] | None = None
        self.histograms: dict[Hashable, Histogram] = {}
        self.moments: dict[Hashable, Moments] = {}
        self.roundings: dict[Hashable, RoundingError] = {}
        self.judges: dict[Hashable, Judge] = {}

    def covers(self, values: Mapping[str, int], axes: Mapping[str, int], matrices: Mapping[str, Matrices]) -> bool:
        """Whether the program takes all that another plan needs."""
        has_values = all(self.values.get(name, 0) >= count for name, count in values.items())
        return has_values and axes.items() <= self.axes.items() and matrices.keys() <= self.matrices.keys()

    def read(self, samples: Samples, description: str, probes: Collection[Probe] = ()) -> Iterator[Reading]:
        """A pass that takes the rows of these probes. The outputs' statistics gain from every pass."""
        if samples in self._recordings:
            yield from self._recordings[samples].replay(probes)
            return
        recording = Recording(len(samples))
        for reading in self.prober().read(samples, description):
            self.outputs.add(reading.batch, reading.outputs, rows_are_samples=samples.piece is not None)
            recording.add(reading)
            yield reading
        if recording.is_complete:
            self._recordings[samples] = recording


def traceable_part(graph: Graph) -> Graph:
    """What can be measured of a graph: all that comes before any op that runs on the host, such as box suppression."""
    if not isinstance(graph, Graph):
        raise GraphError(f"expected a jg.Graph, not a {type(graph).__name__}. Get one from jg.load or jg.trace.")
    split = split_at_host(graph)
    if split is None:
        return graph
    if split.head is None or _weight_count(split.head) < _weight_count(split.tail):
        blocking = next(node for node in graph.nodes if node.op.runs_on_host)
        raise UnsupportedError(
            f"calibration cannot go past {blocking}, and most of the model lies behind it. "
            "Use a recipe that needs no data, such as w8 or w8a8-dynamic, and pass no data."
        )
    return split.head


def _weight_count(graph: Graph) -> int:
    names = {node.inputs[index] for node in graph.nodes for index, _ in graph.weight_inputs(node)}
    return sum(graph.constants[name].size for name in names & graph.constants.keys())


def _check_variation(samples: Samples) -> None:
    census = samples.census
    is_one_sample_repeated = len(np.unique(census.units)) > 1 and (census.units == samples.numbers).all()
    if census.distinct == 1 and (is_one_sample_repeated or census.flat | census.empty == census.repeated):
        raise DataError(
            "the calibration data never varies, so it says nothing of the ranges that real data has. "
            "Pass different samples of real data; about 128 are enough."
        )


def _scaling(plan: Plan, tensor: str) -> tuple[str, Hashable, bool]:
    """What a tensor's values depend on: its origin, how equalization scaled that, and whether min-max reads it."""
    site = plan.sites.get(tensor)
    powers = plan.rescaled[tensor].powers if tensor in plan.rescaled else None
    return plan.origin(tensor), powers, site is not None and site.settings.observer == "minmax"


def _input_rows(plan: Plan, layer: str, reading: Reading, probe: Probe) -> np.ndarray:
    """A reading's rows of a layer's input, as the plan has rescaled it."""
    rows, tensor = reading.without_padding(probe, reading.rows[probe]), plan.graph.node(layer).inputs[0]
    return rows / plan.rescaled[tensor].factors if tensor in plan.rescaled else rows


def _rows_key(plan: Plan, layer: str, matrices: Matrices) -> Hashable:
    return matrices.probe, matrices.groups, matrices.blocks, _scaling(plan, plan.graph.node(layer).inputs[0])[:2]


def _grid_key(plan: Plan, layer: str) -> Hashable:
    tensor = plan.graph.node(layer).inputs[0]
    return plan.sites[tensor].format, *(parameter.tobytes() for parameter in plan.parameters(tensor))
