"""Which nodes of a quantized graph a target runs on integer kernels. The export and integer mode both ask here."""

from dataclasses import dataclass

import numpy as np

from jgraph import ops
from jgraph.ir import Graph, Node
from jgraph.ir.range_rules import Clamped
from jgraph.numerics import Format, quantize
from jgraph.targets.spelling import foreign_spelling
from jgraph.targets.target import Target

# The export widens these to 8 bits, which the kernels take.
NARROW_WEIGHT_TYPES = ("int2", "uint2", "int4", "uint4")


@dataclass(frozen=True)
class Fusion:
    """The nodes round an op that its integer kernel stands for.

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


def fusions(graph: Graph, target: Target) -> dict[str, Fusion]:
    """The fusion of each node that has one, by the node's name."""
    found = {node.name: fuse(graph, node, target) for node in graph.nodes}
    return {name: fusion for name, fusion in found.items() if isinstance(fusion, Fusion)}


def fuse(graph: Graph, node: Node, target: Target) -> Fusion | str:
    """A node's fusion, or the reason why it runs in float."""
    kernel = target.kernels.get(node.op.name)
    if kernel is None or kernel.composite:
        return f"the runtime has no integer {node.op.name}"
    inputs = []
    for index, name in enumerate(node.inputs[:2] if kernel.weighted else node.inputs):
        source, is_weight = dequantizer(graph, name, target), kernel.weighted and index == 1
        if source is None:
            return f"its {'weight' if is_weight and name in graph.constants else 'input'} is not quantized"
        if fault := _weight_fault(graph, node, source, target) if is_weight else _tensor_fault(graph, source, target):
            return fault
        inputs.append(source)
    dynamic = not _is_static(graph, inputs[0])
    if (dynamic and not kernel.dynamic) or not all(_is_static(graph, source) for source in inputs[1:]):
        return "its scales are not constant"
    if isinstance(node.op, ops.Conv) and (fault := _filter_fault(graph, node, inputs[1], dynamic)):
        return fault
    if isinstance(node.op, ops.AveragePool) and (fault := _window_fault(graph, node.op)):
        return fault
    bias = _integer_bias(graph, node, inputs, target) if kernel.weighted and not dynamic else None
    activations = inputs[:1] if kernel.weighted else inputs
    output = quantizer(graph, node.output, target)
    if dynamic or (kernel.weighted and node.input(2) and bias is None):
        fault = "its bias is not int32 at the product of its input's and its weight's scales"
    elif output is None or not _is_static(graph, output):
        fault = "its result is not quantized"
    elif not (fault := _tensor_fault(graph, output, target)):
        mixed = len({code_type(graph, each) for each in (*activations, output)}) > 1
        fault = "its inputs and its result have different types" if mixed else ""
    if fault and not (kernel.float_output or dynamic):
        return fault
    return Fusion(tuple(inputs), bias, None if fault else output, dynamic)


def dequantizer(graph: Graph, tensor: str, target: Target) -> Node | None:
    """The Dequantize whose values a tensor holds, perhaps moved about."""
    source = direct = graph.producer(tensor)
    while source and source.op.name in target.movers:
        source = graph.producer(source.inputs[0])
    if source is None or not isinstance(source.op, ops.Dequantize):
        return None
    return source if source is direct or is_per_tensor(graph, source) else None


def quantizer(graph: Graph, tensor: str, target: Target) -> Node | None:
    """The Quantize that all of a tensor's values go to, perhaps moved about or clamped on the way."""
    node = graph.sole_consumer(tensor)
    while node and (node.op.name in target.movers or isinstance(node.op.ranges, Clamped)):
        tensor = node.output
        node = graph.sole_consumer(tensor)
    return node if node and isinstance(node.op, ops.Quantize) and node.inputs[0] == tensor else None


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


def same_parameters(graph: Graph, first: Node, second: Node) -> bool:
    """Whether two Quantizes or Dequantizes certainly have the same single scale and zero point."""

    def equal(one: str, other: str) -> bool:
        a, b = graph.constants.get(one), graph.constants.get(other)
        return one == other or (a is not None and b is not None and (a.dtype, a.tobytes()) == (b.dtype, b.tobytes()))

    return is_per_tensor(graph, first) and all(map(equal, first.inputs[1:], second.inputs[1:]))


def _is_static(graph: Graph, node: Node) -> bool:
    return all(name in graph.constants for name in node.inputs[1:])


def _tensor_fault(graph: Graph, node: Node, target: Target) -> str:
    if code_type(graph, node) not in target.code_types:
        return f"the runtime's kernels take no {code_type(graph, node)}"
    if graph.descriptors[node.inputs[1]].dtype != np.float32:
        return "its scales are not float32"
    return "" if is_per_tensor(graph, node) else "an activation has more than one scale"


def _weight_fault(graph: Graph, node: Node, source: Node, target: Target) -> str:
    assert isinstance(source.op, ops.Dequantize)
    constant = source.inputs[0] in graph.constants
    if code_type(graph, source) not in target.code_types + NARROW_WEIGHT_TYPES * constant:
        return f"the runtime's kernels take no {code_type(graph, source)}"
    if is_per_tensor(graph, source):
        return ""
    ndim = graph.descriptors[source.output].ndim
    stacked = ndim > 2 and not isinstance(node.op, ops.Conv)
    if source.op.block_size or stacked or source.op.axis % ndim != node.op.weight_axis(1, ndim):
        return "its weight has other scales than one per output channel"
    return ""


def _filter_fault(graph: Graph, node: Node, weight: Node, dynamic: bool) -> str:
    if weight.inputs[0] not in graph.constants or weight.output != node.inputs[1]:
        return "its weight is not a constant"
    uneven = len(set(graph.constants[weight.inputs[2]].flat)) > 1
    return "its weight has more than one zero point" if dynamic and uneven else ""


def _window_fault(graph: Graph, op: ops.AveragePool) -> str:
    if max(op.dilations, default=1) > 1:
        return "its window is dilated"
    # Another tool's file gets the kernel all the same.
    miscounts = op.ceil_mode and op.count_include_pad and not foreign_spelling(graph)
    return "the kernel would count positions beyond the padding" if miscounts else ""


def _integer_bias(graph: Graph, node: Node, inputs: list[Node], target: Target) -> Node | None:
    source = graph.producer(node.input(2))
    if source is None or not isinstance(source.op, ops.Dequantize) or not graph.constants.keys() >= {*source.inputs}:
        return None
    codes, scale, zero_point = (graph.constants[name] for name in source.inputs)
    expected = np.prod(np.broadcast_arrays(*(graph.constants[each.inputs[1]].reshape(-1) for each in inputs)), axis=0)
    if codes.dtype != np.int32 or (codes.size,) != codes.shape[-1:]:
        return None
    fits = scale.size in (1, expected.size) or expected.size == 1
    close = fits and np.allclose(scale.reshape(-1), expected, rtol=target.bias_tolerance, atol=0)
    return source if close and not zero_point.any() else None
