"""Refits layers in order, each to the inputs that the quantized layers before it really give."""

import math
from dataclasses import replace

import numpy as np

from jgraph.ir import Descriptor, Graph
from jgraph.passes.draft import Draft
from jgraph.passes.fold_affine import output_channel_axis
from jgraph.progress import track
from jgraph.quantization.cost import total_work
from jgraph.quantization.measurement import rounding_error
from jgraph.quantization.moments import Matrices, Moments
from jgraph.quantization.plan import Plan, Slot
from jgraph.quantization.probing import Prober
from jgraph.quantization.samples import Samples
from jgraph.quantization.weights import compensable_layers, quantize_weights

# Each refitted layer costs two passes over the data. All of them together may take about this many multiply-adds.
BUDGET = 1e13
FEWEST_LAYERS, MOST_LAYERS = 2, 64


def layers_to_refine(plan: Plan, samples: Samples) -> list[str]:
    """The layers whose rounding is "refined", or, in a large model, as many as the budget allows, evenly spaced."""
    layers = [node.name for node in compensable_layers(plan) if plan.settings[node.name].rounding == "refined"]
    if not layers:
        return []
    graph = plan.graph
    example = sum(graph.descriptors[name].size for name in graph.inputs)
    values = sum(x.size for batch in samples.read("Sizing the data") for x in batch.inputs.values())
    count = np.clip(BUDGET / (2 * total_work(graph) * values / example), FEWEST_LAYERS, MOST_LAYERS)
    return layers[:: -math.ceil(len(layers) / count)][::-1]


def refine(plan: Plan, layers: list[str], samples: Samples) -> Plan:
    """Quantizes these layers, given that the plan has every other weight already."""
    if not layers:
        return plan
    matrices = {name: Matrices.of(plan.graph, plan.graph.node(name), len(samples)) for name in layers}
    exact = _with_weights(replace(plan, weights={}, corrections={}))
    prober = Prober(exact, samples, [], [found.probe for found in matrices.values()], fixed_weights=False)
    for name, found in track(matrices.items(), "Refining weights", len(layers)):
        params, moments = samples.lower(_with_weights(plan), prober.tensors).params, Moments()
        for batch in samples.read("Measuring drift"):
            readings = [prober.read_batch(samples, batch, each, [found.probe]) for each in (None, params)]
            before, now = (readings[0].without_padding(found.probe, each.rows[found.probe]) for each in readings)
            moments.add(found.rows(now), found.rows(now - before))
            if name in plan.readers:
                moments.add_rounding(found.rows(rounding_error(plan, found.probe.tensor, now)))
        others = [other for other in layers if other != name]
        plan = quantize_weights(plan, {name: (found, moments)}, later=others)
    return plan.noting(f"Refitted {len(layers)} layers to the error of those before them.")


def _with_weights(plan: Plan) -> Graph:
    """The float graph with the values of the weights that are quantized so far. Its structure never varies."""
    draft = Draft.of(plan.graph)
    for slot, weight in plan.weights.items():
        draft.constants[plan.graph.node(slot.node).inputs[slot.input]] = weight.dequantize()
    layers = {plan.bias_slot(layer): layer for layer in compensable_layers(plan)}
    # The activations stay float here, so their rounding needs no correction.
    unrounded = replace(plan, readers={})
    for node in plan.graph.nodes:
        for index in range(3):
            if layer := layers.get(Slot(node.name, index)):
                shape = plan.graph.descriptors[layer.output].shape
                zeros = np.zeros(shape[output_channel_axis(layer, len(shape))], np.float32)
                bias = zeros if (found := unrounded.bias(layer)) is None else found
                name = draft.declare(f"{layer.name}/bias", Descriptor(bias.shape, bias.dtype))
                draft.constants[name] = bias
                node = replace(node, inputs=(*node.inputs[:index], name, *node.inputs[index + 1 :]))
        draft.append(node)
    return draft.build(plan.graph.outputs)
