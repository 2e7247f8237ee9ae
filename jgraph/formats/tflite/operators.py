"""Groups the nodes of a graph in LiteRT's form into LiteRT's operators.

A graph states quantization with Quantize and Dequantize nodes, and a .tflite file states it on each tensor. So one
integer operator is several nodes: a Dequantize for each input, the op, perhaps a fused activation, and a Quantize. The
writer and integer mode both walk the same groups, which is why integer mode computes what the written file does.

An Identity between two nodes keeps them in separate operators. That is how a graph says DEQUANTIZE, a float operator
and QUANTIZE, where the three would otherwise be one integer operator.
"""

from dataclasses import dataclass
from typing import Literal

from jgraph import ops
from jgraph.formats.tflite.schema import FUSED_ACTIVATIONS
from jgraph.ir import Graph, Node
from jgraph.ir.pruning import leading_to
from jgraph.numerics.arrays import is_float

# Metadata of a graph that was read from a quantized file. Its operators are already LiteRT's, and no rewrite may
# change what they compute.
AS_READ = {"tflite.arithmetic": "as read"}

LAYERS = (ops.Conv, ops.ConvTranspose, ops.Gemm, ops.MatMul)

# Ops that copy codes. They are integer operators only if all their codes have the same scale and zero point.
MOVERS = (
    *(ops.Reshape, ops.Flatten, ops.Squeeze, ops.Unsqueeze, ops.Transpose, ops.Expand, ops.Tile),
    *(ops.Slice, ops.Split, ops.Pad, ops.Gather, ops.GatherND, ops.Where, ops.DepthToSpace, ops.SpaceToDepth),
    *(ops.MaxPool, ops.GlobalMaxPool, ops.ReduceMax, ops.ReduceMin, ops.Max, ops.Min),
)

# Ops that compute codes from codes.
ARITHMETIC = (
    *LAYERS,
    *(ops.Add, ops.Sub, ops.Mul, ops.Concat, ops.Resize),
    *(ops.AveragePool, ops.GlobalAveragePool, ops.ReduceMean, ops.ReduceSum, ops.Softmax, ops.LogSoftmax),
    *(ops.Relu, ops.Clip, ops.LeakyRelu, ops.PRelu, ops.Elu, ops.Gelu, ops.HardSwish, ops.Sigmoid, ops.Tanh),
    *(ops.Abs, ops.Exp),
)

# Ops that read codes and write plain integers.
SEARCHES = (ops.ArgMax, ops.ArgMin, ops.Shape)

_FUSES_ACTIVATION = (ops.Conv, ops.ConvTranspose, ops.Add, ops.Sub, ops.Mul, ops.Div, ops.MaxPool, ops.AveragePool)


@dataclass(frozen=True)
class Operator:
    """The nodes that are one operator of a .tflite file.

    Attributes:
        node: What the operator computes. For a change of scale, it is the Quantize.
        kind: "integer" reads codes. "dynamic" has quantized weights, and quantizes its float input as it runs.
            "plain" is the node as it stands, on floats or on integers.
        sources: For each of `inputs`, the Dequantize that the operator absorbs, or None.
        bias_add: The Add that gives a MatMul its bias, which is then the third of `inputs`.
        activation: The fused activation.
        quantizers: The Quantize that the operator absorbs at each output that is used, if it writes codes.
        inputs: The tensors that the operator reads, in the node's order: codes where a Dequantize is absorbed.
        outputs: The tensors that the operator writes.
    """

    node: Node
    kind: Literal["integer", "dynamic", "plain"]
    sources: tuple[Node | None, ...]
    bias_add: Node | None
    activation: Node | None
    quantizers: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def quantize(self) -> Node | None:
        """The Quantize that the operator absorbs at its first output."""
        return self.quantizers[0] if self.quantizers else None


def operators(graph: Graph) -> list[Operator]:
    """A graph's operators, in an order in which they can run.

    A Dequantize is an operator of its own only if something reads its floats.
    """
    found: list[Operator] = []
    written: set[str] = set()
    for node in graph.nodes:
        if node.output in written:
            continue
        operator = _integer(graph, node) or _dynamic(graph, node) or _plain(graph, node)
        written.update(operator.outputs)
        written.update(fused.output for fused in (operator.bias_add, operator.activation) if fused)
        found.append(operator)
    # An operator runs no earlier than its bias is added, since the bias's Dequantize may come after the MatMul.
    position = {node.output: index for index, node in enumerate(graph.nodes)}
    found.sort(key=lambda operator: position[(operator.bias_add or operator.node).output])
    return leading_to(found, graph.outputs)


def is_as_read(graph: Graph) -> bool:
    """Whether a graph holds the operators of a quantized .tflite file, which must keep their arithmetic."""
    return AS_READ.items() <= graph.metadata.items()


def is_depthwise(graph: Graph, node: Node) -> bool:
    """Whether a Conv is a DEPTHWISE_CONV_2D: it has several groups, each of one input channel."""
    assert isinstance(node.op, ops.Conv)
    return node.op.group > 1 and graph.descriptors[node.inputs[0]].shape[node.op.channel_axis] == node.op.group


def is_fully_connected(graph: Graph, node: Node) -> bool:
    """Whether a node is a FULLY_CONNECTED: a Gemm, or a MatMul by a constant matrix."""
    if isinstance(node.op, ops.MatMul):
        return _is_constant(graph, node.inputs[1]) and graph.descriptors[node.inputs[1]].ndim == 2
    return isinstance(node.op, ops.Gemm)


def is_rsqrt(graph: Graph, node: Node) -> bool:
    """Whether a node is an RSQRT: a Pow whose exponent is the constant -0.5."""
    exponent = graph.constants.get(node.input(1))
    return isinstance(node.op, ops.Pow) and exponent is not None and exponent.size == 1 and exponent.item() == -0.5


def _integer(graph: Graph, node: Node) -> Operator | None:
    bias_add, activation, operands = fused_nodes(graph, node)
    if isinstance(node.op, ops.Quantize) or is_rsqrt(graph, node):
        floats = [0]
    elif isinstance(node.op, (*ARITHMETIC, *MOVERS, *SEARCHES)):
        data = [index for index, name in enumerate(operands) if name and index not in node.op.static_inputs]
        floats = [index for index in data if is_float(graph.descriptors[operands[index]].dtype)]
    else:
        return None
    sources = tuple(_dequantizer(graph, name) if index in floats else None for index, name in enumerate(operands))
    if not floats or not all(sources[index] for index in floats):
        return None
    inputs = tuple(source.inputs[0] if source else name for name, source in zip(operands, sources))
    if isinstance(node.op, ops.Quantize):
        return Operator(node, "integer", sources, None, None, (node,), inputs, node.outputs)
    if isinstance(node.op, SEARCHES):
        return Operator(node, "integer", sources, None, None, (), inputs, node.outputs)
    quantizers: list[Node] = []
    for name in (activation or bias_add or node).outputs:
        reader = graph.sole_consumer(name)
        if reader and isinstance(reader.op, ops.Quantize):
            quantizers.append(reader)
        elif graph.consumers(name) or name in graph.outputs:
            return None
    ends = [*filter(None, sources), *quantizers]
    if isinstance(node.op, MOVERS) and not all(_same_per_tensor_parameters(graph, ends[0], end) for end in ends):
        return None
    codes = {quantizer.inputs[0]: quantizer.output for quantizer in quantizers}
    outputs = tuple(codes.get(name, name) for name in (activation or bias_add or node).outputs)
    return Operator(node, "integer", sources, bias_add, activation, tuple(quantizers), inputs, outputs)


def _dynamic(graph: Graph, node: Node) -> Operator | None:
    if not isinstance(node.op, LAYERS):
        return None
    data, weight = _dequantizer(graph, node.inputs[0]), _dequantizer(graph, node.inputs[1])
    quantizer = graph.producer(data.inputs[0]) if data else None
    if not quantizer or not isinstance(quantizer.op, ops.DynamicQuantize):
        return None
    if not weight or weight.inputs[0] not in graph.constants:
        return None
    bias_add, activation, operands = fused_nodes(graph, node)
    sources = (None, weight, None)[: len(operands)]
    inputs = (quantizer.inputs[0], weight.inputs[0], *operands[2:])
    return Operator(
        node, "dynamic", sources, bias_add, activation, (), inputs, (activation or bias_add or node).outputs
    )


def _plain(graph: Graph, node: Node) -> Operator:
    bias_add, activation, operands = fused_nodes(graph, node)
    outputs = (activation or bias_add or node).outputs
    return Operator(node, "plain", (None,) * len(operands), bias_add, activation, (), operands, outputs)


def fused_nodes(graph: Graph, node: Node) -> tuple[Node | None, Node | None, tuple[str, ...]]:
    """The Add of a bias and the activation that fuse into a node, and the node's inputs with that bias."""
    fuses = isinstance(node.op, _FUSES_ACTIVATION) or is_fully_connected(graph, node)
    if not fuses or not is_float(graph.descriptors[node.output].dtype):
        return None, None, node.inputs
    bias_add, operands = None, node.inputs
    reader = graph.sole_consumer(node.output)
    if reader and isinstance(node.op, ops.MatMul) and isinstance(reader.op, ops.Add):
        bias = reader.inputs[1] if reader.inputs[0] == node.output else reader.inputs[0]
        if _is_constant(graph, bias) and graph.descriptors[bias].shape == graph.descriptors[node.output].shape[-1:]:
            bias_add, operands = reader, (*node.inputs, bias)
            reader = graph.sole_consumer(reader.output)
    activation = reader if reader and reader.op in FUSED_ACTIVATIONS.values() else None
    return bias_add, activation, operands


def _is_constant(graph: Graph, tensor: str) -> bool:
    """Whether a tensor is a constant, or the Dequantize of one."""
    source = _dequantizer(graph, tensor)
    return (source.inputs[0] if source else tensor) in graph.constants


def _dequantizer(graph: Graph, tensor: str) -> Node | None:
    source = graph.producer(tensor)
    return source if source and isinstance(source.op, ops.Dequantize) else None


def _same_per_tensor_parameters(graph: Graph, first: Node, second: Node) -> bool:
    for names in zip(first.inputs[1:], second.inputs[1:]):
        a, b = (graph.constants.get(name) for name in names)
        if a is None or b is None or a.size != 1 or b.size != 1 or a.dtype != b.dtype or a.item() != b.item():
            return False
    return True
