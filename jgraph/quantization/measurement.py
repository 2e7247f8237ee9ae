"""The passes over calibration data that a plan needs, all served by one compiled program."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jgraph.errors import RecipeError
from jgraph.ir import Node
from jgraph.ir.range_rules import Clamped
from jgraph.quantization.flow import activations, response, saturations
from jgraph.quantization.histogram import Histogram
from jgraph.quantization.moments import Matrices, Moments
from jgraph.quantization.observers import choose_range
from jgraph.quantization.plan import Plan
from jgraph.quantization.probing import Probe, Prober, Reading
from jgraph.quantization.ranges import Range, union
from jgraph.quantization.samples import Samples
from jgraph.quantization.statistics import add_reading, channel_extremes, histogram_probes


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
        self.prober = Prober(plan.graph, samples, list(self.probes.values()), [m.probe for m in self.matrices.values()])
        self.histograms: dict[str, Histogram] = {}
        self.limits = saturations(plan.graph)

    def extremes(self, samples: Samples) -> dict[str, np.ndarray]:
        """Each measured tensor's extremes as `channel_extremes` gives them."""
        return channel_extremes(self.prober.read(samples, "Measuring channels", only=()), set(self.axes))

    def fit(self, plan: Plan, samples: Samples) -> tuple[Plan, dict[str, tuple[Matrices, Moments]]]:
        """The plan with every site's range, and the moments of the layers' inputs as that plan has them."""
        self.histograms = {name: Histogram() for name in _groups(plan) if known_range(plan, name) is None}
        shared = {(found.probe, found.groups, found.blocks): (name, Moments()) for name, found in self.matrices.items()}
        for reading in self.prober.read(samples, "Calibrating"):
            self._count(plan, reading)
            for name, moments in shared.values():
                found, rescaling = self.matrices[name], plan.rescaled.get(plan.graph.node(name).inputs[0])
                rows = reading.rows[found.probe]
                moments.add(found.rows(rows / rescaling.factors if rescaling else rows))
        layers = {name: (m, shared[m.probe, m.groups, m.blocks][1]) for name, m in self.matrices.items()}
        return with_ranges(plan, self._choose(plan)), layers

    def widen(self, plan: Plan, samples: Samples) -> Plan:
        """The plan with ranges that also cover these samples."""
        for reading in self.prober.read(samples, "Calibrating", only=set(self.probes.values())):
            self._count(plan, reading)
        return with_ranges(plan, {name: union([new, plan.ranges[name][0]]) for name, new in self._choose(plan).items()})

    def _count(self, plan: Plan, reading: Reading) -> None:
        for name, histogram in self.histograms.items():
            probe: Probe = self.probes[plan.origin(name)]
            bounds = self.limits.get(probe.tensor) if probe.rows else None
            add_reading(
                histogram, reading, probe, bounds, plan.rescaled[name].factors if name in plan.rescaled else None
            )

    def _choose(self, plan: Plan) -> dict[str, Range]:
        ranges = {}
        for name in self.histograms.keys() & plan.sites.keys():
            histogram, settings = self.histograms[name], plan.sites[name].settings
            histogram = histogram.extended() if settings.observer == "mse" else histogram
            low, high = choose_range(histogram, settings, response(plan.graph, name))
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
