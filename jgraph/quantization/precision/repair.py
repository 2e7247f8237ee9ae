"""Checks a plan on samples that it was not fitted to, and repairs the few quantizers that dominate a poor result."""

from dataclasses import replace

import numpy as np

from jgraph.ir import Node
from jgraph.numerics.arrays import is_float
from jgraph.numerics.noise import decibels, energies
from jgraph.quantization.calibration.measurement import Survey, with_ranges
from jgraph.quantization.calibration.samples import Samples
from jgraph.quantization.emission.emitter import to_graph
from jgraph.quantization.placement.flow import is_mover
from jgraph.quantization.placement.placer import place
from jgraph.quantization.plan import Plan
from jgraph.quantization.precision.cost import CONVERSION_COST, total_work, work
from jgraph.quantization.precision.error_estimates import WEIGHED_SAMPLES, Source, estimate_errors
from jgraph.quantization.weights.quantizing import quantize_weights

# Below GOOD dB, repairs are looked for. Below POOR dB, they may cost more, and the report warns if they do not help.
GOOD, POOR = 20.0, 8.0
# What stands for no error at all, since JSON has no infinity.
EXACT = 150.0
# The share of the graph's work that repairs may move to float kernels.
AFFORDABLE, AFFORDABLE_IF_URGENT = 0.06, 0.3
# The share of all weights that repairs may store in 16 bits.
WIDENED_SHARE = 0.1
# A quantizer with under DOMINANT of the error is left alone. One with over URGENT may cost as much as a poor result.
DOMINANT, URGENT = 0.03, 0.3


def check(plan: Plan, survey: Survey, held_out: Samples) -> Plan:
    """The plan with its SQNR on the held-out samples, repaired if that is low and a repair raises it."""
    plan = _measured(plan, survey, held_out)
    if not plan.recipe.repair or not plan.sqnr or _overall(plan) >= GOOD:
        return plan
    errors = estimate_errors(plan, held_out.head(WEIGHED_SAMPLES))
    repaired, sources = _repair(plan, errors)
    if sources and _overall(repaired := _measured(repaired, survey, held_out)) > _overall(plan):
        gain = _overall(repaired) - _overall(plan)
        plan = repaired.noting(f"Gained {gain:.1f} dB by giving more precision to {_list(plan, sources)}.")
        errors = {source: error for source, error in errors.items() if source not in sources}
    if _overall(plan) < POOR:
        worst = sorted(errors, key=errors.__getitem__, reverse=True)[:3]
        warning = (
            f"the outputs reach only {_overall(plan):.1f} dB SQNR. The most error comes from {_list(plan, worst)}."
        )
        plan = replace(plan, warnings=(*plan.warnings, f"{warning} See jg.sensitivity, or try the w8a16 recipe."))
    return plan


def _measured(plan: Plan, survey: Survey, samples: Samples) -> Plan:
    powers = {name: np.zeros(2) for name in plan.graph.outputs if is_float(plan.graph.descriptors[name].dtype)}
    for reading, outputs in survey.beside(to_graph(plan), samples):
        for name, total in powers.items():
            total += energies(name, reading.outputs[name], outputs[name])
    sqnr = {name: min(round(decibels(*total), 2), EXACT) for name, total in powers.items() if total[0]}
    return replace(plan, sqnr=sqnr)


def _overall(plan: Plan) -> float:
    """The SQNR of all outputs' relative errors added up, which the worst output dominates."""
    return -10 * np.log10(sum(10 ** (-value / 10) for value in plan.sqnr.values()))


def _repair(plan: Plan, errors: dict[Source, float]) -> tuple[Plan, list[Source]]:
    graph, total = plan.graph, sum(errors.values())
    whole, spent = total_work(graph), 0.0
    sizes = {slot.node: weight.codes.size for slot, weight in plan.weights.items()}
    room = WIDENED_SHARE * sum(sizes.values())
    excluded, chosen = dict(plan.excluded), []

    def price(source: Source) -> float:
        moved = [node for node in _layers(plan, source) if node.name not in excluded and node.name in plan.readers]
        converted = max((graph.descriptors[node.inputs[0]].size for node in moved), default=0)
        return sum(work(graph, node) for node in moved) + CONVERSION_COST * converted

    dominant = [source for source, error in errors.items() if error > DOMINANT * total]
    for source in sorted(dominant, key=lambda source: errors[source] / (price(source) + 1), reverse=True):
        layers, size = _layers(plan, source), sizes[source.name] if source.kind == "weights" else 0
        # What the user asked for by a rule or a range stands.
        settings = ("activations", "weights") if source.kind == "weights" else ("activations",)
        is_users = source.name in plan.given or any(plan.has_rule(x.name, key) for x in layers for key in settings)
        is_urgent = _overall(plan) < POOR or errors[source] > URGENT * total
        if (
            is_users
            or spent + price(source) > whole * (AFFORDABLE_IF_URGENT if is_urgent else AFFORDABLE)
            or size > room
        ):
            continue
        spent, room = spent + price(source), room - size
        reason = f"quantizing {_list(plan, [source])} caused {errors[source] / total:.0%} of the error"
        excluded = {node.name: reason for node in layers} | excluded
        chosen.append(source)
    widened = [source.name for source in chosen if source.kind == "weights"]
    plan = place(replace(plan, excluded=excluded).resetting(widened, weights="int16", rounding="nearest"))
    return quantize_weights(with_ranges(plan, {})), chosen


def _layers(plan: Plan, source: Source) -> list[Node]:
    """The nodes that must compute in float for a quantizer to go."""
    graph = plan.graph
    if source.kind == "weights":
        return [graph.node(source.name)]
    producer = plan.writer(source.name)
    kernel = plan.target.kernels.get(producer.op.name) if producer else None
    must_write = (
        producer and producer.name in plan.readers and (plan.everywhere or not (kernel and kernel.float_output))
    )
    layers, tensors = [producer] if producer and must_write else [], [source.name]
    while tensors:
        for node in graph.consumers(tensors.pop()):
            if node.name in plan.readers or node.name in plan.dynamic:
                layers.append(node)
                tensors += node.outputs if is_mover(graph, node) else ()
    return layers


def _list(plan: Plan, sources: list[Source]) -> str:
    return ", ".join(
        f"the weights of {name!r}" if kind == "weights" else repr(plan.origin(name)) for kind, name in sources
    )
