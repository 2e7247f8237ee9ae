"""A DequantizeLinear that ONNX Runtime computes once, as it loads the model.

The runtime never folds the standard op. It dequantizes the weight on every run, or fuses it into MatMulNBits, which
quantizes the activations too. This one is a function of the same name and meaning, made of standard ops that it folds.
"""

from dataclasses import dataclass

from onnx import ModelProto, helper, parser

from jgraph import ops
from jgraph.ir import Graph

DOMAIN = "jgraph"

_FUNCTION = """
<domain: "{domain}", opset_import: ["": {opset}]>
DequantizeLinear <axis: int = 1, block_size: int = 0> (codes, scale, zero_point) => (values) {{
    zero = Constant <value_int = 0> ()
    one = Constant <value_int = 1> ()
    rest = Constant <value_int = -1> ()
    given_axis = Constant <value_int: int = @axis> ()
    block = Constant <value_int: int = @block_size> ()

    real_codes = CastLike(codes, scale)

    # Scales keep the codes' other axes if they come in blocks, and otherwise have size 1 there.
    shape = Shape(real_codes)
    ranks = Shape(shape)
    rank = Gather(ranks, zero)
    axes = Range(zero, rank, one)
    own_axis = Mod(given_axis, rank)
    is_own = Equal(axes, own_axis)
    blocked = Greater(block, zero)
    others = Where(blocked, shape, one)
    spread = Where(is_own, rest, others)
    spread_scale = Reshape(scale, spread)

    # For each position along the axis, the index of its scale.
    length = Gather(shape, own_axis)
    positions = Range(zero, length, one)
    step = Max(block, one)
    blocks = Div(positions, step)
    counts = Shape(spread_scale)
    count = Gather(counts, own_axis)
    last = Sub(count, one)
    index = Min(blocks, last)

    real_zero_point = CastLike(zero_point, scale)
    spread_zero_point = Reshape(real_zero_point, spread)
    zero_points = Gather <axis: int = @axis> (spread_zero_point, index)
    scales = Gather <axis: int = @axis> (spread_scale, index)
    steps = Sub(real_codes, zero_points)
    values = Mul(steps, scales)
}}
"""


@dataclass(frozen=True)
class FoldedDequantize(ops.Dequantize):
    """Is written as DequantizeLinear, which `define_folded` then points to the function."""

    @property
    def name(self) -> str:
        return "Dequantize"


def define_folded(model: ModelProto, graph: Graph) -> None:
    """Adds the function to the model that was written from this graph, if a node needs it."""
    names = {node.name for node in graph.nodes if isinstance(node.op, FoldedDequantize)}
    for proto in model.graph.node:
        if proto.name in names:
            proto.domain = DOMAIN
    if names:
        model.functions.append(
            parser.parse_function(_FUNCTION.format(domain=DOMAIN, opset=model.opset_import[0].version))
        )
        model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
