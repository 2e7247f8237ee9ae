"""The quantizer: a chain of steps from a float graph to a plan, and from that to a quantized graph."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

from jax.sharding import Mesh

from jgraph.ir import Graph
from jgraph.quantization.calibration.measurement import Survey, with_ranges
from jgraph.quantization.calibration.samples import Samples
from jgraph.quantization.emission.emitter import to_graph
from jgraph.quantization.equalization import equalizer as equalization
from jgraph.quantization.placement.placer import place, unlike_joins
from jgraph.quantization.plan import Plan
from jgraph.quantization.precision.error_estimates import WEIGHED_SAMPLES, estimate_errors
from jgraph.quantization.precision.repair import check
from jgraph.quantization.precision.sparing import spare, spares_narrow_weights
from jgraph.quantization.preparation import prepare
from jgraph.quantization.recipe import Recipe
from jgraph.quantization.weights.quantizing import compensable_layers, quantize_weights
from jgraph.quantization.weights.refinement import refine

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
    if data is None:
        return to_graph(plan_without_data(plan))
    return to_graph(plan_with_data(plan, Samples.of(graph, data, device, mesh)))


def plan_without_data(plan: Plan) -> Plan:
    """Finishes a prepared plan from the user's ranges alone. Static ranges ask for every layer, as in Arm NN."""
    plan = replace(plan, everywhere=plan.everywhere or plan.given.is_static)
    plan = place(replace(plan, excluded=unlike_joins(plan, plan.given)))
    return quantize_weights(spare(with_ranges(plan, {})))


def plan_with_data(plan: Plan, samples: Samples) -> Plan:
    """Finishes a prepared plan."""
    by_error = spares_narrow_weights(plan)
    fitted, held_out = samples.split() if plan.recipe.repair or by_error else (samples, None)
    plan, survey = plan_activations(plan, fitted)
    moments = survey.moments(plan, fitted)
    if by_error:
        plan = quantize_weights(plan, moments)
    plan = spare(plan, estimate_errors(plan, (held_out or fitted).head(WEIGHED_SAMPLES)) if by_error else None)
    plan = refine(quantize_weights(plan, moments), fitted)
    return survey.widen(check(plan, survey, held_out), held_out) if held_out else plan


def plan_activations(plan: Plan, samples: Samples) -> tuple[Plan, Survey]:
    """The plan placed, equalized and with its ranges, and the survey that measured it."""
    plan = place(plan)
    channels = equalization.map_channels(plan) if plan.recipe.equalize else None
    axes = equalization.channel_axes(plan, channels) if channels else {}
    survey = Survey(plan, samples, axes, compensable_layers(plan))
    if axes or plan.everywhere:
        extremes = survey.extremes(samples)
        spans = {name: (found[0, 0].min(), found[0, 1].max()) for name, found in extremes.items()}
        plan = place(replace(plan, excluded=unlike_joins(plan, spans | dict(plan.given))))
        plan = equalization.equalize(plan, channels, extremes) if channels else plan
    return survey.ranges(plan, samples), survey
