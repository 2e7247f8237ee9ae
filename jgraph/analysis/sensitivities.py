"""Which weights and activations cause the error of quantization."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jgraph.ir import Graph
from jgraph.quantization.calibration.samples import Samples
from jgraph.quantization.precision.error_estimates import Source, estimate_errors
from jgraph.quantization.preparation import prepare
from jgraph.quantization.quantizer import RecipeLike, plan_with_data
from jgraph.quantization.recipe import Recipe
from jgraph.tables import Decibels, Percent, Table, Tabular


@dataclass(frozen=True, repr=False)
class Sensitivity(Tabular):
    """The output error that each quantizer causes alone.

    Attributes:
        errors: The noise-to-signal ratio by ("weights", layer name) or ("activation", tensor name), worst first.
        layers: The layer that holds each weight or writes each activation, to name in a `Rule`.
    """

    errors: dict[Source, float]
    layers: dict[Source, str]
    recipe: str
    exact: bool

    @property
    def shares(self) -> dict[str, float]:
        """Each quantizer's share of the error, worst first: a tensor by its name, and weights as "layer (weights)"."""
        total = sum(self.errors.values()) or 1
        return {name + " (weights)" * (kind == "weights"): error / total for (kind, name), error in self.errors.items()}

    def notes(self) -> list[str]:
        method = "measured one at a time" if self.exact else "estimated from backward passes"
        total = _decibels(sum(self.errors.values()))
        return [f"The error of each quantizer of recipe {self.recipe}, {method}. Together they allow about {total}."]

    def tables(self) -> list[Table]:
        rows = [
            (source.name, source.kind, self.layers[source], Percent(share), _decibels(error))
            for (source, error), share in zip(self.errors.items(), self.shares.values())
        ]
        return [Table("Sensitivity", ("name", "kind", "layer", "share", "SQNR alone"), rows, bars="share")]


def sensitivity(
    graph: Graph,
    data: Any,
    recipe: RecipeLike = "w8a8-fast",
    *,
    ranges: Mapping[str, Any] | None = None,
    exact: bool = False,
    device: Any = None,
    mesh: Any = None,
) -> Sensitivity:
    """Each weight's and activation's share of the output error, from one backward pass for each sample.

    Args:
        graph: The float graph.
        data: Samples, both to calibrate and to measure on. A few dozen are enough.
        recipe: The quantization to examine, before any repair. The default is plain 8 bits, which shows the model's
            own weak spots.
        ranges: Ranges that win over measured ones.
        exact: Switch each quantizer on in turn and measure it, at the cost of a pass over the data for every one.
    """
    recipe = Recipe.of(recipe)
    plan = prepare(graph, recipe.replace(repair=False), ranges)
    samples = Samples.of(graph, data, device, mesh)
    plan = plan_with_data(plan, samples)
    errors, layers = {}, {}
    for source, error in sorted(estimate_errors(plan, samples, exact).items(), key=lambda item: -item[1]):
        named, layer = source, source.name
        if source.kind == "activation":
            named, producer = Source(source.kind, plan.origin(source.name)), plan.writer(source.name)
            layer = producer.name if producer else next(iter(plan.graph.consumers(source.name))).name
        errors[named], layers[named] = error, layer
    return Sensitivity(errors, layers, recipe.name, exact)


def _decibels(ratio: float) -> Decibels:
    return Decibels(-10 * math.log10(ratio) if ratio > 0 else math.inf)
