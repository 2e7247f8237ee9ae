"""Facts about how values flow through a graph, which ranges and placement both rest on."""

import math

import numpy as np

from jgraph import ops
from jgraph.ir import Graph, Node, Op
from jgraph.ir.range_rules import Clamped, NotQuantized, SameAsInput, UnionOfInputs
from jgraph.numerics.arrays import is_float
from jgraph.ops.base import Elementwise
from jgraph.quantization.ranges import Range, union

EVERYTHING = (-math.inf, math.inf)

# Where an activation flattens out: beyond these it moves by less than a tenth of an 8-bit step.
SIGMOID_SATURATION = 8.0
SATURATION: dict[type[Op], Range] = {
    ops.Sigmoid: (-SIGMOID_SATURATION, SIGMOID_SATURATION),
    ops.Tanh: (-SIGMOID_SATURATION / 2, SIGMOID_SATURATION / 2),
    ops.Silu: (-SIGMOID_SATURATION, math.inf),
    ops.HardSwish: (-3.0, math.inf),
    ops.Gelu: (-4.0, math.inf),
}


def activations(graph: Graph) -> list[str]:
    """The float tensors that depend on the inputs' values, in order. Shape arithmetic does not."""
    live = dict.fromkeys(graph.inputs)
    never_quantized: set[str] = set()
    for node in graph.nodes:
        if node.op.reads_values and any(name in live for name in node.inputs):
            live.update(dict.fromkeys(node.outputs))
            if isinstance(node.op.ranges, NotQuantized) and not isinstance(node.op, ops.Dequantize | ops.FakeQuant):
                never_quantized.update(node.outputs)
    return [name for name in live if is_float(graph.descriptors[name].dtype) and name not in never_quantized]


def value_inputs(graph: Graph, node: Node) -> tuple[str, ...]:
    """The inputs whose values a node only moves or picks from; none if it computes new ones."""
    rule = node.op.ranges
    if isinstance(rule, SameAsInput):
        return node.inputs[:1]
    if not isinstance(rule, UnionOfInputs):
        return ()
    names = node.inputs if rule.inputs is None else [node.input(index) for index in rule.inputs]
    # Every quantized range holds zero, so padding with it adds nothing.
    return tuple(name for name in names if name and (name not in graph.constants or graph.constants[name].any()))


def is_mover(graph: Graph, node: Node) -> bool:
    """Whether a node only moves or picks values of its first input, so that its outputs can share that one's codes."""
    return value_inputs(graph, node) == node.inputs[:1] and bool(node.inputs) and not isinstance(node.op, ops.Where)


def saturations(graph: Graph) -> dict[str, Range]:
    """For each tensor, the interval beyond which its consumers all treat values alike."""
    found: dict[str, Range] = dict.fromkeys(graph.outputs, EVERYTHING)
    for node in reversed(graph.nodes):
        op = node.op
        if not op.reads_values:
            continue
        if isinstance(op.ranges, SameAsInput):
            needed = union([found[name] for name in node.outputs if name in found] or [EVERYTHING])
        elif isinstance(op.ranges, Clamped):
            needed = op.ranges.low, op.ranges.high
        elif isinstance(op, ops.HardSigmoid) and op.alpha > 0:
            needed = -op.beta / op.alpha, (1 - op.beta) / op.alpha
        else:
            needed = SATURATION.get(type(op), EVERYTHING)
        for name in node.inputs:
            found[name] = union([needed, found.get(name, needed)])
    return found


def final_tensors(graph: Graph) -> set[str]:
    """The tensors whose values reach an output one by one, with no layer on the way to average their errors out."""
    final = set(graph.outputs)
    for node in reversed(graph.nodes):
        if not final.isdisjoint(node.outputs):
            final.update(node.inputs if isinstance(node.op, Elementwise) else value_inputs(graph, node))
    return final


def response(graph: Graph, tensor: str) -> Elementwise | None:
    """The activation function through which all of a tensor's values go next, if there is one."""
    node = graph.sole_consumer(tensor)
    while node and isinstance(node.op.ranges, SameAsInput) and len(node.outputs) == 1:
        node = graph.sole_consumer(node.output)
    if node and isinstance(node.op, Elementwise) and len(node.inputs) == 1 and not isinstance(node.op, ops.Cast):
        return node.op
    return None


def forwarding(graph: Graph, tensors: list[str]) -> tuple[dict[str, tuple[str, ...]], dict[str, Range]]:
    """Which of these tensors take the union of others' ranges, and the ranges of the constants among those."""
    known = set(tensors)
    forwarded: dict[str, tuple[str, ...]] = {}
    constants: dict[str, Range] = {}
    for node in graph.nodes:
        sources = value_inputs(graph, node)
        values = {name: graph.constants[name] for name in sources if name in graph.constants}
        usable = all(name in known or (name in values and values[name].size) for name in sources)
        # The union of a Min's or a Max's inputs would hold its output, but is far too wide.
        picks = isinstance(node.op, ops.Min | ops.Max)
        if sources and usable and not picks and all(np.isfinite(value).all() for value in values.values()):
            outputs = [name for name in node.outputs if name in known]
            forwarded |= dict.fromkeys(outputs, sources)
            constants |= {name: (float(x.min()), float(x.max())) for name, x in values.items() if outputs}
    return forwarded, constants
