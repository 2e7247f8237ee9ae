"""Keeps each kernel's rescaling factor within what it can apply.

A kernel multiplies its integer result by its inputs' scales over its output's. Some hold that factor in a fixed-point
number, and refuse a model in which it is too large. That happens when an output is far narrower than its inputs, as
in a layer that is nearly dead, so a wider output range costs next to nothing.
"""

import math
from dataclasses import replace

from jgraph import ops
from jgraph.ir import Node
from jgraph.quantization.plan import Plan, Slot

# Stays clear of the limit, whatever precision the runtime computes the factor in.
MARGIN = 1.01


def limit_rescales(plan: Plan) -> Plan:
    """A plan that has its ranges and weights, with wider ranges for the outputs whose kernels need them."""
    ranges = dict(plan.ranges)
    plan = replace(plan, ranges=ranges)
    for name, site in plan.sites.items():
        node = plan.writer(name)
        kernel = plan.target.kernels.get(node.op.name) if node and node.name in plan.readers else None
        if node is None or kernel is None or math.isinf(kernel.largest_rescale) or site.fixed:
            continue
        scale = float(plan.parameters(name, plan.format_at(node, name))[0])
        growth = MARGIN * _input_scale(plan, node) / (kernel.largest_rescale * scale)
        if growth > 1:
            (low, high), source = ranges[site.group]
            low, high = min(low, 0), max(high, 0)
            widened = (low * growth, high * growth) if low < high else (0.0, growth)
            members = (other for other, found in plan.sites.items() if found.group == site.group)
            ranges.update(dict.fromkeys(members, (widened, f"{source}, widened for its kernel")))
    return plan


def _input_scale(plan: Plan, node: Node) -> float:
    """The largest scale of a kernel's integer result."""
    tensors = [node.inputs[index] for index in plan.readers[node.name]]
    scales = [float(plan.parameters(name, plan.format_at(node, name))[0]) for name in tensors]
    if weight := plan.weights.get(Slot(node.name, 1)):
        return scales[0] * float(weight.scale.max())
    return math.prod(scales) if isinstance(node.op, ops.Mul | ops.MatMul) else max(scales)
