"""A weight's Dequantize as plain arithmetic, which every runtime folds as it loads. `weights.py` reads it back."""

import numpy as np

from jgraph import ops
from jgraph.ir import GraphBuilder, Node
from jgraph.numerics.arrays import along


def add_folded(builder: GraphBuilder, weight: Node, name: str, output: str) -> Node:
    """Adds a weight's Dequantize as Cast, Sub and Mul, of which the last has this name and output."""
    op = weight.op
    assert isinstance(op, ops.Dequantize)
    codes, scale, zero_point = weight.inputs
    shape = builder.descriptors[codes].shape
    axis = op.axis % len(shape)

    def spread(parameter: str, as_float: bool) -> str:
        value = builder.constants[parameter]
        if value.size > 1 and not op.block_size:
            # Axes in front broadcast by themselves.
            shaped = along(value, 0, len(shape) - axis)
            parameter = builder.constant(shaped, builder.step(parameter, "spread"))
        if as_float:
            parameter = builder.add_step(name, ops.Cast("float32"), parameter)
        if value.size > 1 and op.block_size:
            blocks = f"blocks/{shape[axis]}/{op.block_size}"
            if blocks not in builder.constants:
                builder.constant(np.arange(shape[axis], dtype=np.int32) // op.block_size, blocks)
            parameter = builder.add_step(name, ops.Gather(axis), parameter, blocks)
        return parameter

    dtype = builder.descriptors[codes].dtype
    if "int" in dtype.name and dtype != np.int32:
        # OpenVINO would keep a direct cast for its compressed-weight kernels, which get some of these layers wrong.
        codes = builder.add_step(name, ops.Cast("int32"), codes)
    steps = builder.add_step(name, ops.Cast("float32"), codes)
    if builder.constants[zero_point].astype(np.float32).any():
        steps = builder.add_step(name, ops.Sub(), steps, spread(zero_point, as_float=True))
    return builder.append(Node(name, ops.Mul(), (steps, spread(scale, as_float=False)), (output,)))
