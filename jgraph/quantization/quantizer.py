"""`jg.quantize`: prepares a plan, runs the steps on it, and turns it into a checked graph."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike

from jax.sharding import Mesh

from jgraph.backends.devices import DeviceLike
from jgraph.data import Data
from jgraph.errors import AccuracyWarning
from jgraph.ir import Graph
from jgraph.passes.host import split_at_host
from jgraph.passes.simplify import simplify
from jgraph.quantization.calibration.choosing import with_ranges
from jgraph.quantization.calibration.measurements import Measurements, traceable_part
from jgraph.quantization.emission.emitter import to_graph
from jgraph.quantization.placement.placer import place, unlike_joins
from jgraph.quantization.plan import Plan
from jgraph.quantization.precision.checking import checked_graph
from jgraph.quantization.precision.sparing import widen_weights
from jgraph.quantization.preparation import prepare
from jgraph.quantization.ranges import Range
from jgraph.quantization.recipe import Recipe
from jgraph.quantization.steps import STEPS, run_steps
from jgraph.quantization.weights.quantizing import quantize_weights
from jgraph.targets import Target, get_target, target_name

RecipeLike = Recipe | str | PathLike[str]


def quantize(
    graph: Graph,
    data: Data | Measurements | None = None,
    recipe: RecipeLike = "w8a8",
    *,
    target: Target | str | None = None,
    ranges: Mapping[str, Range] | None = None,
    device: DeviceLike = None,
    mesh: Mesh | None = None,
) -> Graph:
    """Quantizes a float graph. With data, it checks the result, and by default repairs it up to the recipe's floor.

    Args:
        graph: The float graph.
        data: Calibration samples in any form that `jgraph.data` takes, or `jg.Measurements` of them. Without them,
            weights round to the nearest code, nothing is checked, and `ranges` must cover every activation that the
            recipe quantizes ahead of time.
        recipe: A preset's name, a `Recipe`, or a TOML file.
        target: The runtime to plan for. By default it is the recipe's, or else the one that the graph was read for.
        ranges: Ranges by tensor name, which win over measured ones.
        device: Where to run.
        mesh: Devices to split each batch across.

    Returns:
        The quantized graph. Its `report` says what was done, what stayed in float and why, and how good each output is.

    Raises:
        DataError: If the data does not fit the graph, gives NaN, or never varies.
        RecipeError: If the recipe is invalid, or an activation has no range.
        UnsupportedError: If the target cannot run the graph or the recipe.

    Warns:
        AccuracyWarning: If an output is ruined: under 6 dB against its spread, or not finite.

    Example:
        >>> import numpy as np, jgraph as jg
        >>> graph = (jg.Stream((None, 8)) << jg.layers.Dense(4, name="fc")).build()
        >>> quantized = jg.quantize(graph, np.random.default_rng(0).normal(size=(64, 8)))
        >>> quantized.weights["fc"].codes.dtype.name, quantized.report.check.outputs[0].verdict
        ('int8', 'ok')
    """
    chosen = choose_recipe(graph, recipe, target)
    if data is None:
        return to_graph(plan_without_data(prepare(graph, chosen, ranges)))
    split = split_at_host(graph) if isinstance(graph, Graph) else None
    if split:
        # The steps see only what comes before the host's ops. The target must take the rest too.
        runtime = get_target(chosen.target)
        runtime.check_ops(runtime.decomposed(simplify(graph)))
    # A mistake in the graph or the recipe shows here, before any data is read.
    plan = prepare(traceable_part(graph), chosen, ranges)
    measurements = Measurements.of(graph, data, device, mesh)
    quantized = checked_graph(run_steps(plan, measurements, STEPS), measurements)
    measurements.checked = None  # The user's measurements need not keep this plan's weights alive.
    if split:
        quantized = split.with_head(quantized)
    assert quantized.report is not None
    if ruined := quantized.report.ruined:
        advice = "" if chosen.repair else " The recipe w8a8 repairs this."
        warnings.warn(f"Quantizing ruined the model. {ruined[0]}{advice}", AccuracyWarning, stacklevel=2)
    return quantized


def choose_recipe(graph: Graph, recipe: RecipeLike, target: Target | str | None) -> Recipe:
    """The recipe for the target that was passed; or else for its own, if it names one; or else for the graph's."""
    chosen = Recipe.of(recipe)
    if target is None and "target" not in chosen.changes() and isinstance(graph, Graph):
        target = target_name(graph)
    return chosen if target in (None, chosen.target) else chosen.replace(target=target)


def plan_without_data(plan: Plan) -> Plan:
    """Finishes a prepared plan from the user's ranges alone. Static ranges ask for every layer, as in Arm NN."""
    plan = replace(plan, everywhere=plan.everywhere or plan.given.is_static)
    plan = place(replace(plan, excluded=unlike_joins(plan, plan.given)))
    return quantize_weights(widen_weights(with_ranges(plan, {}), None))
