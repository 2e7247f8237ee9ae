"""The passes over calibration data that a plan needs, all served by one compiled program."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from jgraph.errors import RecipeError
from jgraph.ir import Graph, Node
from jgraph.ir.range_rules import Clamped
from jgraph.quantization.calibration.histogram import Histogram
from jgraph.quantization.calibration.moments import Matrices, Moments
from jgraph.quantization.calibration.observers import choose_range
from jgraph.quantization.calibration.probing import Probe, Prober, Reading
from jgraph.quantization.calibration.samples import Samples
from jgraph.quantization.calibration.statistics import add_reading, channel_extremes, histogram_probes
from jgraph.quantization.placement.flow import activations, final_tensors, response, saturations
from jgraph.quantization.plan import Plan
from jgraph.quantization.ranges import Range, union

TOLERATED_GROWTH = 1.2


class Survey:
    """Measures a plan's float graph. Plans that are equalized later are measured through the tensors' origins.

    Args:
        axes: The channel axis of each tensor that may be rescaled.
        layers: The layers whose inputs' moments are wanted.
    """

    def __init__(self, plan: Plan, samples: Samples, axes: Mapping[str, int], layers: list[Node]) -> None:
        self.graph, self.axes = plan.graph, axes
        observers = dict.fromkeys(activations(plan.graph) if plan.everywhere else (), plan.recipe.observer)
        observers |= {
            name: site.settings.observer for name, site in plan.sites.items() if name in axes or site.group == name
        }
        observers = {name: observer for name, observer in observers.items() if name not in plan.graph.constants}
        self.probes = {probe.tensor: probe for probe in histogram_probes(plan.graph, observers, axes)}
        self.matrices = {layer.name: Matrices.of(plan.graph, layer, len(samples)) for layer in layers}
        sampled = [matrices.probe for matrices in self.matrices.values()]
        self.prober = Prober(plan.graph, samples, list(self.probes.values()), sampled)
        self.histograms: dict[str, Histogram] = {}
        self.limits = saturations(plan.graph)

    def extremes(self, samples: Samples) -> dict[str, np.ndarray]:
        """Each measured tensor's extremes as `channel_extremes` gives them."""
        return channel_extremes(self.prober.read(samples, "Measuring channels", only=()), set(self.axes))

    def ranges(self, plan: Plan, samples: Samples) -> Plan:
        """The plan with every site's range."""
        self.histograms = {name: Histogram() for name in _groups(plan) if known_range(plan, name) is None}
        return with_ranges(plan, self._observe(plan, samples))

    def widen(self, plan: Plan, samples: Samples) -> Plan:
        """The plan with ranges that also cover these further samples."""
        widened = {}
        for name, found in self._observe(plan, samples).items():
            old = plan.ranges[name][0]
            new = union([found, old])
            # The biases are fitted to the present steps, so a range that allows for new data moves only if it must.
            if plan.sites[name].settings.observer != "mse" or new[1] - new[0] > TOLERATED_GROWTH * (old[1] - old[0]):
                widened[name] = new
        return with_ranges(plan, widened)

    def moments(self, plan: Plan, samples: Samples) -> dict[str, tuple[Matrices, Moments]]:
        """The moments of the layers' inputs, as a plan that has its ranges rescales and rounds them."""
        keys = {
            name: (m.probe, m.groups, m.blocks, plan.graph.node(name).inputs[0], name in plan.readers)
            for name, m in self.matrices.items()
        }
        shared = {key: (self.matrices[name], Moments()) for name, key in keys.items()}
        for reading in self.prober.read(samples, "Measuring covariances", {key[0] for key in shared}) if shared else ():
            for (probe, _, _, tensor, reads_codes), (matrices, moments) in shared.items():
                rows = reading.without_padding(probe, reading.rows[probe])
                rows = rows / plan.rescaled[tensor].factors if tensor in plan.rescaled else rows
                moments.add(matrices.rows(rows))
                if reads_codes:
                    moments.add_rounding(matrices.rows(rounding_error(plan, tensor, rows)))
        return {name: (self.matrices[name], shared[key][1]) for name, key in keys.items()}

    def beside(self, graph: Graph, samples: Samples) -> Iterator[tuple[Reading, dict[str, np.ndarray]]]:
        """For each batch, the float graph's reading and another graph's outputs."""
        program = samples.lower(graph)
        return samples.map(
            lambda batch: (self.prober.read_batch(samples, batch, only=()), samples.run(program, batch)), "Checking"
        )

    def _observe(self, plan: Plan, samples: Samples) -> dict[str, Range]:
        if self.histograms:
            for reading in self.prober.read(samples, "Calibrating", set(self.probes.values())):
                self._count(plan, reading)
        return self._choose(plan)

    def _count(self, plan: Plan, reading: Reading) -> None:
        for name, histogram in self.histograms.items():
            probe: Probe = self.probes[plan.origin(name)]
            bounds = self.limits.get(probe.tensor) if probe.rows else None
            add_reading(
                histogram, reading, probe, bounds, plan.rescaled[name].factors if name in plan.rescaled else None
            )

    def _choose(self, plan: Plan) -> dict[str, Range]:
        ranges, final = {}, final_tensors(plan.graph)
        for name in self.histograms.keys() & plan.sites.keys():
            histogram, settings = self.histograms[name], plan.sites[name].settings
            seen = histogram.low, histogram.high
            histogram = histogram.extended() if settings.observer == "mse" else histogram
            low, high = choose_range(histogram, settings, response(plan.graph, name))
            # In a result, the rare values are often those that count, such as a detector's few high scores.
            if settings.observer == "mse" and name in final:
                low, high = union([(low, high), seen])
            producer = plan.graph.producer(name)
            # Only a rescaled clamp can pass its bounds, and it is absorbed only within them.
            if producer and isinstance(rule := producer.op.ranges, Clamped):
                low, high = max(low, rule.low), min(high, rule.high)
            ranges[name] = low, high
        return ranges


def with_ranges(plan: Plan, measured: Mapping[str, Range]) -> Plan:
    """The plan with a range for every site: the user's, a constant's own, or the measured one."""
    chosen = {}
    for name in _groups(plan):
        found = known_range(plan, name)
        if found is None and name in measured:
            found = measured[name], plan.sites[name].settings.observer
        chosen[name] = found or plan.ranges.get(name)
    if missing := [name for name, found in chosen.items() if found is None]:
        raise RecipeError(
            f"there is no range for {', '.join(map(repr, missing[:3]))}{' and others' * (len(missing) > 3)}. "
            "Pass calibration data, or ranges= from jg.calibrate or jg.static_ranges."
        )
    return replace(plan, ranges={name: chosen[site.group] for name, site in plan.sites.items()})  # type: ignore[misc]


def rounding_error(plan: Plan, tensor: str, rows: np.ndarray) -> np.ndarray:
    """The sum over [item, row] of what rounding adds to a site's values. It is not always near zero: the many small
    values in the dip of a SiLU may all round up. Clipping is left out, since it hits few values and says little of the
    rest."""
    (scale, zero_point), format = plan.parameters(tensor), plan.sites[tensor].format
    if format.is_float:
        return np.zeros_like(rows[:1, :1])
    least, greatest = (np.float32(end - int(zero_point)) for end in format.bounds)
    # Rounding the zero point may cut off part of a small negative side, and that is no rare event.
    steps = np.clip(rows / scale, least - np.float32(least > -8), greatest)
    return (np.maximum(np.rint(steps), least) - steps).sum((0, 1), keepdims=True) * scale


def known_range(plan: Plan, group: str) -> tuple[Range, str] | None:
    """The range of a group of sites, and its source, if it takes no measuring."""
    if group in plan.given:
        return plan.given[group], plan.given.sources.get(group, "forwarded")
    if group in plan.graph.constants:
        value = plan.graph.constants[group]
        return (float(value.min(initial=0)), float(value.max(initial=0))), "constant"
    # A tensor that preparation made is known only through what it is moved into.
    node = plan.graph.sole_consumer(group)
    site = plan.sites.get(node.output) if node else None
    if node and site and site.group == group and node.output in plan.given:
        return plan.given[node.output], plan.given.sources.get(node.output, "forwarded")
    return None


def _groups(plan: Plan) -> list[str]:
    return list(dict.fromkeys(site.group for site in plan.sites.values()))
