"""The quantizer: a chain of steps from a float graph to a plan, and from that to a quantized graph."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

from jax.sharding import Mesh

from jgraph.ir import Graph
from jgraph.quantization import equalization
from jgraph.quantization.emission import to_graph
from jgraph.quantization.measurement import Survey, with_ranges
from jgraph.quantization.placement import place, unlike_joins
from jgraph.quantization.plan import Plan
from jgraph.quantization.preparation import prepare, weight_slots
from jgraph.quantization.recipe import Recipe
from jgraph.quantization.refinement import layers_to_refine, refine
from jgraph.quantization.repair import check
from jgraph.quantization.samples import Samples
from jgraph.quantization.weights import compensable_layers, quantize_weights

RecipeLike = Recipe | str | PathLike[str]


def quantize(
    graph: Graph,
    data: Any = None,
    recipe: RecipeLike = "w8a8",
    *,
    ranges: Mapping[str, Any] | None = None,
    device: Any = None,
    mesh: Mesh | None = None,
) -> Graph:
    """Quantizes a float graph. The result's `report` says what was done, and what stayed in float and why.

    Args:
        graph: The float graph.
        data: Calibration samples, in any form that `jgraph.data` takes. Without them, weights round to the nearest
            code, and `ranges` must cover every activation that the recipe quantizes ahead of time.
        recipe: A preset's name, a `Recipe`, or a TOML file.
        ranges: Ranges by tensor name, which win over measured ones.
        device: Where to run.
        mesh: Devices to split each batch across.
    """
    plan = prepare(graph, Recipe.of(recipe), ranges)
    return to_graph(finish(plan, None if data is None else Samples.of(graph, data, device, mesh)))


def finish(plan: Plan, samples: Samples | None) -> Plan:
    """Makes every decision that a prepared plan leaves open."""
    weightless = next(weight_slots(plan.graph), None) is None
    plan = place(replace(plan, everywhere=weightless or (samples is None and plan.given.is_static)))
    if samples is None:
        plan = place(replace(plan, excluded=unlike_joins(plan, plan.given)))
        return quantize_weights(with_ranges(plan, {}))
    fitted, held_out = samples.split() if plan.recipe.repair else (samples, None)
    refined = layers_to_refine(plan, fitted)
    channels = equalization.map_channels(plan) if plan.recipe.equalize else None
    axes = equalization.channel_axes(plan, channels) if channels else {}
    survey = Survey(plan, fitted, axes, [node for node in compensable_layers(plan) if node not in refined])
    if axes or plan.everywhere:
        extremes = survey.extremes(fitted)
        spans = {name: (found[0, 0].min(), found[0, 1].max()) for name, found in extremes.items()}
        plan = place(replace(plan, excluded=unlike_joins(plan, spans | dict(plan.given))))
        plan = equalization.equalize(plan, channels, extremes) if channels else plan
    plan = survey.ranges(plan, fitted)
    plan = quantize_weights(plan, survey.moments(plan, fitted), later={node.name for node in refined})
    plan = refine(plan, [plan.graph.node(node.name) for node in refined], fitted)
    if held_out:
        plan = check(plan, held_out, lambda: survey.prober.read(held_out, "Checking", only=()))
        plan = survey.widen(plan, held_out)
    return plan
