"""Fixes a graph's dynamic sizes, which compilers for NPUs need."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jgraph.errors import ShapeError
from jgraph.formats import limits
from jgraph.formats.examples import checked_shapes, with_shapes
from jgraph.ir import Graph, GraphBuilder
from jgraph.ir.descriptor import UNNAMED
from jgraph.passes.fold_constants import fold_node


def with_fixed_shapes(graph: Graph, shapes: Mapping[str, Sequence[int]]) -> Graph:
    """The graph for inputs of just these shapes, with the arithmetic on shapes replaced by its results.

    Args:
        graph: A float or quantized graph.
        shapes: Shapes by input name. A size that has a name is fixed in every input that has that name.

    Returns:
        A graph whose inputs have no dynamic sizes.

    Raises:
        ShapeError: A dynamic size is left open, or the graph does not work at these shapes.

    Example:
        >>> import jgraph as jg
        >>> graph = (jg.Stream((None, 4)) << jg.layers.Relu()).build()
        >>> print(with_fixed_shapes(graph, {"x": (8, 4)}).descriptor(graph.outputs[0]))
        float32[8,4]
    """
    declared = {name: graph.descriptors[name] for name in graph.inputs}
    given = checked_shapes(shapes, declared)
    named = {dim for name in given for dim in declared[name].dynamic} - {UNNAMED}
    builder = GraphBuilder.succeeding(graph)
    for name, descriptor in with_shapes(declared, given).items():
        if name not in given and not named.issuperset(filter(None, descriptor.dynamic)):
            raise ShapeError(
                f"shapes= leaves a size of input {name!r} open, which is {descriptor}. Give its shape too."
            )
        limits.check_tensor(name, descriptor)
        builder.input(name, replace(descriptor, dynamic=()))
    for name, value in graph.constants.items():
        builder.constant(value, name)
    # Only what follows from shapes is folded. Other nodes on constants, such as a weight's Transpose, save space.
    from_shapes: set[str] = set()
    for node in graph.nodes:
        is_shape_arithmetic = not node.op.reads_values or not from_shapes.isdisjoint(node.inputs)
        if is_shape_arithmetic and fold_node(builder, node):
            from_shapes.update(node.outputs)
        else:
            builder.append(node)
    return builder.build(graph.outputs)
