"""Which nodes of a quantized graph a target runs on integer kernels. The export and integer mode both ask here.

In a graph, a quantized layer is a float op between Dequantize and Quantize nodes. A runtime fuses these into one
kernel on codes, if their formats fit one of the kernel's signatures.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jgraph import ops
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.ir.range_rules import Clamped
from jgraph.numerics import Format, quantize
from jgraph.targets.kernels import DYNAMIC, Kernel
from jgraph.targets.registry import get_target
from jgraph.targets.target import Target


@dataclass(frozen=True)
class Fusion:
    """The nodes around an op that its integer kernel stands for.

    Attributes:
        inputs: The Dequantize of each input but a bias.
        bias: The Dequantize of a bias that joins the integer sums. Any other bias is added to the float result.
        output: The Quantize of the result; None if the kernel gives floats.
        dynamic: Whether the first input's scale is known only at run time.
    """

    inputs: tuple[Node, ...]
    bias: Node | None
    output: Node | None
    dynamic: bool


class _StaysFloat(Exception):
    """Carries the reason why a node gets no integer kernel."""


def fusions(graph: Graph, target: Target) -> dict[str, Fusion]:
    """The fusion of each node that has one, by the node's name."""
    found = {node.name: fuse(graph, node, target) for node in graph.nodes}
    return {name: fusion for name, fusion in found.items() if isinstance(fusion, Fusion)}


def fuse(graph: Graph, node: Node, target: Target | str) -> Fusion | str:
    """A node's fusion, or the reason why it runs in float."""
    try:
        return _find_fusion(graph, node, get_target(target))
    except _StaysFloat as reason:
        return str(reason)


def origin(graph: Graph, tensor: str, passes_on: Callable[[Node], bool]) -> Node | None:
    """The node that computes a tensor's values, looking back through the nodes that only pass them on."""
    source = graph.producer(tensor)
    while source and passes_on(source):
        source = graph.producer(source.inputs[0])
    return source


def dequantizer(graph: Graph, tensor: str, target: Target) -> Node | None:
    """The Dequantize whose values a tensor holds, perhaps moved about."""
    source = origin(graph, tensor, lambda node: node.op.name in target.movers)
    if source is None or not isinstance(source.op, ops.Dequantize):
        return None
    if source.output == tensor:
        return source
    # With a negative scale the greatest code stands for the least value, so a MaxPool could not run on codes.
    return source if is_per_tensor(graph, source) and keeps_order(graph, source) else None


def quantizer(graph: Graph, tensor: str, target: Target) -> Node | None:
    """The Quantize that all of a tensor's values go to, perhaps moved about or clamped on the way."""
    last, node = tensor, graph.sole_consumer(tensor)
    while node and (node.op.name in target.movers or isinstance(node.op.ranges, Clamped)):
        last = node.output
        node = graph.sole_consumer(last)
    if node is None or not isinstance(node.op, ops.Quantize) or node.inputs[0] != last:
        return None
    return node if last == tensor or keeps_order(graph, node) else None


def constant_dequantizer(graph: Graph | GraphBuilder, tensor: str) -> Node | None:
    """The Dequantize that writes a tensor from constants, if one does."""
    node = graph.producer(tensor)
    return node if node and isinstance(node.op, ops.Dequantize) and graph.constants.keys() >= {*node.inputs} else None


def stored_weight(graph: Graph, tensor: str) -> Node | None:
    """A tensor's `constant_dequantizer`, if it has float32 scales and more than a single number."""
    if (node := constant_dequantizer(graph, tensor)) is None:
        return None
    codes, scale, _ = (graph.constants[name] for name in node.inputs)
    return node if codes.ndim > 0 and scale.dtype == np.float32 else None


def way_to(graph: Graph, tensor: str, end: Node) -> list[Node]:
    """The nodes between a tensor and its `quantizer`."""
    nodes = []
    while (node := graph.consumers(tensor)[0]) is not end:
        nodes.append(node)
        tensor = node.output
    return nodes


def code_bounds(graph: Graph, node: Node, end: Node) -> tuple[int, int] | None:
    """The codes of a later Quantize that a node clamps to; None if it cuts off nothing that saturation would leave."""
    if not isinstance(rule := node.op.ranges, Clamped):
        return None
    scale, zero_point = (graph.constants[name] for name in end.inputs[1:])
    low, high = quantize(np.array([rule.low, rule.high]), scale, zero_point).tolist()
    return None if (low, high) == Format.of(zero_point.dtype).bounds else (low, high)


def code_type(graph: Graph, node: Node) -> str:
    """The name of the type that a Quantize writes or a Dequantize reads."""
    return graph.descriptors[node.inputs[2]].dtype.name


def is_per_tensor(graph: Graph, node: Node) -> bool:
    """Whether a Quantize or Dequantize has a single scale."""
    return graph.descriptors[node.inputs[1]].size == 1


def is_static(graph: Graph, node: Node) -> bool:
    """Whether a Quantize or Dequantize has constant scales and zero points."""
    return all(name in graph.constants for name in node.inputs[1:])


def keeps_order(graph: Graph, node: Node) -> bool:
    """Whether a Quantize's or Dequantize's greater codes stand for greater values. Run-time scales are positive."""
    scale = graph.constants.get(node.inputs[1])
    return scale is None or bool((scale > 0).all())


def same_parameters(graph: Graph, first: Node, second: Node) -> bool:
    """Whether two Quantizes or Dequantizes certainly have the same single scale and zero point."""

    def equal(one: str, other: str) -> bool:
        a, b = graph.constants.get(one), graph.constants.get(other)
        return one == other or (a is not None and b is not None and (a.dtype, a.tobytes()) == (b.dtype, b.tobytes()))

    return is_per_tensor(graph, first) and all(map(equal, first.inputs[1:], second.inputs[1:]))


def _find_fusion(graph: Graph, node: Node, target: Target) -> Fusion:
    kernel = target.kernels.get(node.op.name)
    if kernel is None or kernel.composite:
        raise _StaysFloat(f"the runtime has no integer {node.op.name}")
    if node.output not in graph.descriptors:
        raise _StaysFloat("its branch does not fit the example shapes")
    names = node.inputs[:1] if kernel.weighted else node.inputs
    activations = [_activation(graph, name, kernel, target) for name in names]
    dynamic = not is_static(graph, activations[0])
    inputs = list(activations)
    if kernel.weighted:
        inputs.append(_weight(graph, node, DYNAMIC if dynamic else code_type(graph, activations[0]), target))
    if (dynamic and not kernel.dynamic) or not all(is_static(graph, source) for source in inputs[1:]):
        raise _StaysFloat("its scales are not constant")
    if reason := kernel.refuses(graph, node):
        raise _StaysFloat(reason)
    if dynamic:
        return Fusion(tuple(inputs), None, None, dynamic)
    bias = _integer_bias(graph, node, inputs, target) if kernel.weighted else None
    try:
        if kernel.weighted and node.input(2) and bias is None:
            raise _StaysFloat("its bias is not int32 at the product of its input's and its weight's scales")
        output = _result(graph, node, activations, kernel, target)
    except _StaysFloat:
        if not kernel.float_output:
            raise
        output = None
    return Fusion(tuple(inputs), bias, output, dynamic)


def _activation(graph: Graph, tensor: str, kernel: Kernel, target: Target) -> Node:
    source = dequantizer(graph, tensor, target)
    if source is None:
        raise _StaysFloat("its input is not quantized")
    _check_activation(graph, source, kernel)
    return source


def _result(graph: Graph, node: Node, activations: list[Node], kernel: Kernel, target: Target) -> Node:
    output = quantizer(graph, node.output, target)
    if output is None or not is_static(graph, output):
        raise _StaysFloat("its result is not quantized")
    _check_activation(graph, output, kernel)
    if any(code_type(graph, source) != code_type(graph, output) for source in activations):
        raise _StaysFloat("its inputs and its result have different types")
    return output


def _check_activation(graph: Graph, node: Node, kernel: Kernel) -> None:
    if kernel.signature(code_type(graph, node)) is None:
        raise _StaysFloat(f"the runtime's kernels take no {code_type(graph, node)}")
    if graph.descriptors[node.inputs[1]].dtype != np.float32:
        raise _StaysFloat("its scales are not float32")
    if not is_per_tensor(graph, node):
        raise _StaysFloat("an activation has more than one scale")


def _weight(graph: Graph, node: Node, activations: str, target: Target) -> Node:
    """The Dequantize of a layer's second input, which may be a constant or another activation."""
    kernel, source = target.kernels[node.op.name], dequantizer(graph, node.inputs[1], target)
    if source is None:
        raise _StaysFloat(f"its {'weight' if node.inputs[1] in graph.constants else 'input'} is not quantized")
    assert isinstance(source.op, ops.Dequantize)
    dtype = code_type(graph, source)
    is_constant = source.inputs[0] in graph.constants
    signature = kernel.signature(activations, dtype)
    if signature is None or not (is_constant or dtype in target.code_types):
        raise _StaysFloat(f"the runtime's kernels take no {dtype}")
    if is_per_tensor(graph, source):
        return source
    ndim = graph.descriptors[source.output].ndim
    is_stack = ndim > 2 and isinstance(node.op, ops.MatMul)
    per_output = not source.op.block_size and not is_stack and source.op.axis % ndim == node.op.weight_axis(1, ndim)
    if not per_output or "channel" not in signature.granularities:
        raise _StaysFloat("its weight has other scales than one per output channel")
    return source


def _integer_bias(graph: Graph, node: Node, inputs: list[Node], target: Target) -> Node | None:
    """The Dequantize of a layer's bias, if its codes can be added to the integer sums as they are."""
    if (source := constant_dequantizer(graph, node.input(2))) is None:
        return None
    codes, scale, zero_point = (graph.constants[name] for name in source.inputs)
    x_scale, weight_scale = (graph.constants[each.inputs[1]].reshape(-1) for each in inputs)
    expected = x_scale * weight_scale
    signature = target.kernels[node.op.name].signature(code_type(graph, inputs[0]))
    is_vector = codes.shape[-1:] == (codes.size,)
    if signature is None or codes.dtype.name != signature.bias or not is_vector or zero_point.any():
        return None
    if scale.size not in (1, expected.size) and expected.size != 1:
        return None
    return source if np.allclose(scale.reshape(-1), expected, rtol=target.bias_tolerance, atol=0) else None
