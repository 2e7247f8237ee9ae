"""Gives more bits to a small share of the weights: those where they cut the most error for their size."""

from collections import Counter
from collections.abc import Mapping

from jgraph.quantization.placement.placer import has_weight_kernel
from jgraph.quantization.plan import Plan
from jgraph.quantization.precision.error_estimates import Source
from jgraph.quantization.preparation import weight_slots


def spares_narrow_weights(plan: Plan) -> bool:
    """Whether the recipe spares weights of under 8 bits, where the choice matters enough to measure it."""
    format = plan.recipe.weight_format
    return bool(plan.recipe.spare and format and format.bits < 8)


def spare(plan: Plan, errors: Mapping[Source, float] | None = None) -> Plan:
    """The plan with wider formats for some layers, whose weights are then yet to be quantized.

    Without `errors`, all layers are taken to hurt alike, so the smallest are spared.
    """
    format, graph = plan.recipe.weight_format, plan.graph
    if not plan.recipe.spare or format is None or format.is_float or format.bits > 8:
        return plan
    sizes: Counter[str] = Counter()
    for slot, _ in weight_slots(graph):
        sizes[slot.node] += graph.constants[graph.node(slot.node).inputs[slot.input]].size
    # Sixteen bits would take a layer off its integer kernel, so only layers that have none get those.
    names = [name for name in sizes if format.bits < 8 or not has_weight_kernel(graph, plan.target, graph.node(name))]
    names = [name for name in names if not plan.has_rule(name, "weights")]
    names.sort(key=lambda name: (errors.get(Source("weights", name), 0) if errors else 1) / sizes[name], reverse=True)
    room, chosen = plan.recipe.spare * sizes.total(), []
    for name in names:
        if sizes[name] <= room:
            room -= sizes[name]
            chosen.append(name)
    wider = "int8" if format.bits < 8 else "int16"
    plan = plan.resetting(chosen, weights=wider)
    return plan.noting(f"Gave {wider} weights to {len(chosen)} of {len(sizes)} layers.") if chosen else plan
