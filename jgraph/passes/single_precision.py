"""Makes a half- or double-precision graph compute in float32, keeping the dtypes of its inputs and outputs."""

from dataclasses import replace

import numpy as np

from jgraph import ops
from jgraph.ir import Graph, GraphBuilder
from jgraph.numerics.arrays import is_float


def to_single_precision(graph: Graph) -> Graph:
    """The graph itself if it has no other float type."""
    other = {name for name, found in graph.descriptors.items() if is_float(found.dtype) and found.dtype != np.float32}
    if not other:
        return graph
    builder = GraphBuilder(graph.name, graph.metadata)
    builder.reserve([*graph.descriptors, *(node.name for node in graph.nodes)])
    ends = other & {*graph.inputs, *graph.outputs}
    single = {name: builder.fresh(f"{name}/float32") for name in graph.descriptors if name in ends}

    def cast(tensor: str, dtype: np.dtype | str, output: str | None = None) -> str:
        return builder.add(ops.Cast(np.dtype(dtype).name), tensor, name=builder.fresh(f"{tensor}/cast"), output=output)

    for name in graph.inputs:
        builder.input(name, graph.descriptors[name])
        if name in other:
            cast(name, "float32", single[name])
    for name, value in graph.constants.items():
        builder.constant(value, single.get(name, name), np.float32 if name in other else None)
    for node in graph.nodes:
        inputs = [single.get(name, name) for name in node.inputs]
        if node.op.subgraphs:
            # A subgraph keeps the dtypes that it declares.
            inputs = [cast(new, graph.descriptors[old].dtype) if old in other else new
                      for old, new in zip(node.inputs, inputs)]  # fmt: skip
        op = ops.Cast("float32") if isinstance(node.op, ops.Cast) and node.output in other else node.op
        outputs = [single.get(name, name) for name in node.outputs]
        # An op with no float input, or with a subgraph, may make its own float type.
        follows_inputs = not op.subgraphs and (op is not node.op or not other.isdisjoint(node.inputs))
        made = [new if follows_inputs or old not in other else builder.fresh(f"{old}/declared")
                for old, new in zip(node.outputs, outputs)]  # fmt: skip
        builder.append(replace(node, op=op, inputs=tuple(inputs), outputs=tuple(made)))
        for name, output in zip(made, outputs):
            if name != output:
                cast(name, "float32", output)
    for name in dict.fromkeys(graph.outputs):
        if name in other and name not in graph.inputs:
            cast(single[name], graph.descriptors[name].dtype, name)
    return builder.build(graph.outputs)
