"""The start of every plan: a simplified float graph, each layer's settings, and the user's ranges."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np

from jgraph import ops
from jgraph.errors import GraphError, RecipeError, suggest
from jgraph.ir import Graph, Node
from jgraph.ir.range_rules import Clamped
from jgraph.numerics.arrays import is_float
from jgraph.passes.fold_affine import fold_affine
from jgraph.passes.fold_constants import fold_constants
from jgraph.passes.recover import recover_layers
from jgraph.passes.single_precision import to_single_precision
from jgraph.quantization.placement.flow import activations, forwarding
from jgraph.quantization.plan import Plan, Slot
from jgraph.quantization.ranges import Ranges
from jgraph.quantization.recipe import Recipe, Settings

# A smaller table is more likely to hold anchors or thresholds than learned weights, and saves nothing.
SMALLEST_TABLE = 256


def prepare(graph: Graph, recipe: Recipe, ranges: Mapping[str, Any] | None) -> Plan:
    """A plan in which nothing is placed yet."""
    if not isinstance(graph, Graph):
        raise GraphError(f"expected a jg.Graph, not a {type(graph).__name__}. Get one from jg.load or jg.trace.")
    if graph.weights or graph.report:
        raise GraphError("this graph is quantized already. Start from the float model.")
    prepared = fold_affine(fold_constants(recover_layers(fold_constants(to_single_precision(graph)))))
    for slot, _ in weight_slots(prepared):
        name = prepared.node(slot.node).inputs[slot.input]
        if not np.isfinite(prepared.constants[name]).all():
            raise GraphError(f"the weight {name!r} of layer {slot.node!r} holds NaN or infinity.")
    settings, given = _resolve_rules(graph, prepared, recipe), _forward_given(graph, prepared, ranges)
    # With no weights to build an integer region around, quantizing can only mean all of it.
    return Plan(prepared, recipe, settings, given, everywhere=next(weight_slots(prepared), None) is None)


def weight_slots(graph: Graph) -> Iterator[tuple[Slot, int]]:
    """Every float weight, and the axis of its output channels."""
    for node in graph.nodes:
        for index, axis in graph.weight_inputs(node):
            value = graph.constants.get(node.inputs[index])
            smallest = SMALLEST_TABLE if node.op.name.startswith("Gather") else 1
            if value is not None and is_float(value.dtype) and value.size >= smallest:
                yield Slot(node.name, index), axis % value.ndim


def _resolve_rules(source: Graph, graph: Graph, recipe: Recipe) -> dict[str, Settings]:
    base = Settings(**{key: value for key, value in recipe.given().items() if key in Settings.__dataclass_fields__})
    settings = dict.fromkeys((node.name for node in graph.nodes), base)
    former = {node.name: node.op.name for node in source.nodes}

    def op_names(node: Node) -> set[str]:
        return {node.op.name, former.get(node.name, node.op.name)}

    for rule in recipe.rules:
        literal = rule.layer in settings and not {"*", "?"} & set(rule.layer or "")
        candidates = [graph.node(rule.layer or "")] if literal else graph.nodes
        matched = [node.name for node in candidates if rule.matches(node.name, op_names(node))]
        if not matched:
            if any(rule.matches(name, [op]) for name, op in former.items()):
                raise RecipeError(f"{rule} matches only layers that are folded into others. Name those others.")
            mistyped_op = rule.op and not any(rule.op in op_names(node) for node in graph.nodes)
            hint = suggest(rule.op or "", set(former.values())) if mistyped_op else suggest(rule.layer or "", settings)
            raise RecipeError(f"{rule} matches no layer. {hint}")
        settings |= {name: replace(settings[name], **rule.given()) for name in matched}
    return settings


def _forward_given(source: Graph, graph: Graph, ranges: Mapping[str, Any] | None) -> Ranges:
    """The user's ranges, forwarded through the prepared graph."""
    if ranges is not None and not isinstance(ranges, Mapping):
        raise RecipeError(f"ranges must be a jg.Ranges or a dict by tensor name, not a {type(ranges).__name__}.")
    given = ranges if isinstance(ranges, Ranges) else Ranges(ranges or {})
    own, sources = given.own(), dict(given.sources)
    for name in own:
        source.descriptor(name)
    # An input or output of another precision is quantized in the float32 form that preparation gave it.
    for node in graph.nodes:
        for end, single in permutations((node.inputs[0], node.output)) if isinstance(node.op, ops.Cast) else ():
            if end in own and end in (*graph.inputs, *graph.outputs) and single not in source.descriptors:
                own[single], sources[single] = own.pop(end), sources.pop(end)
    for node in graph.nodes:
        rule, before = node.op.ranges, node.input(0)
        # A ReLU or Clip is absorbed, so a range that the user gave its input would otherwise go unused.
        if isinstance(rule, Clamped) and sources.get(before) == "given" and sources.get(node.output) != "given":
            low, high = np.clip(own[before], rule.low, rule.high)
            own[node.output], sources[node.output] = (low, high), "given"
    forwarded, constants = forwarding(graph, activations(graph))
    return Ranges(
        (constants if own else {}) | own, dict.fromkeys(constants, "constant") | sources, given.forwarded | forwarded
    )
