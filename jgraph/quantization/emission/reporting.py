"""Writes down what a plan does."""

from jgraph.ir import Node, QuantizedWeight
from jgraph.ir.report import LayerRecord, Report, TensorRecord
from jgraph.quantization.plan import Plan, Slot
from jgraph.quantization.preparation import weight_slots
from jgraph.quantization.recipe import FLOAT


def report(plan: Plan) -> Report:
    slots: dict[str, list[Slot]] = {}
    for slot, _ in weight_slots(plan.graph):
        slots.setdefault(slot.node, []).append(slot)
    listed = {*slots, *plan.readers, *plan.dynamic, *plan.reasons}
    layers = [_layer(plan, node, slots.get(node.name, [])) for node in plan.graph.nodes if node.name in listed]
    tensors = []
    for name, site in plan.sites.items():
        (low, high), source = plan.ranges[name]
        scale, zero_point = plan.parameters(name)
        source = source if site.group == name else f"shared with {site.group}"
        tensors.append(TensorRecord(name, str(site.format), low, high, float(scale), float(zero_point), source))
    rescaled = [item for name, item in plan.rescaled.items() if item.origin not in plan.graph.descriptors]
    return Report(
        plan.recipe.name,
        plan.target.name,
        tuple(layers),
        tuple(tensors),
        dict(plan.sqnr),
        plan.steps,
        (*plan.warnings, *_unused_ranges(plan)),
        tuple(rescaled),
    )


def _layer(plan: Plan, node: Node, slots: list[Slot]) -> LayerRecord:
    weights = {_describe(plan.weights[slot]) if slot in plan.weights else FLOAT for slot in slots}
    activations, reason = FLOAT, plan.reasons.get(node.name, "")
    if node.name in plan.dynamic:
        activations = "uint8, dynamic"
    elif node.name in plan.readers:
        activations = str(plan.sites[node.inputs[plan.readers[node.name][0]]].format)
    if FLOAT in weights:
        reason = plan.excluded.get(node.name, "the recipe keeps its weights in float")
    return LayerRecord(node.name, node.op.name, ", ".join(sorted(weights)), activations, reason)


def _describe(weight: QuantizedWeight) -> str:
    spread = (
        f"blocks of {weight.block_size}" if weight.block_size else "per channel" if weight.scale.ndim else "per tensor"
    )
    return f"{weight.codes.dtype.name} {spread}"


def _unused_ranges(plan: Plan) -> list[str]:
    used = {*plan.sites, *(node.input(0) for name in plan.sites if (node := plan.graph.producer(name)))}
    unused = [name for name, source in plan.given.sources.items() if source == "given" and name not in used]
    if not unused or len(unused) > len(plan.given.sources) // 2 > 4:
        return []
    return [f"the ranges given for {', '.join(map(repr, unused))} go unused, because those tensors are not quantized."]
