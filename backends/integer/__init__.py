"""What every exact simulation of a runtime shares: following codes through a graph, integer products, and tables."""

from jgraph.backends.integer.lowering import Lowering
from jgraph.ir import Graph
from jgraph.targets import Target, target_of

__all__ = ["Lowering", "has_integer_kernels"]


def has_integer_kernels(graph: Graph, target: Target | str | None = None) -> bool:
    """Whether integer mode differs from fake-quant, because it follows a target's integer kernels for this graph."""
    chosen = target_of(graph, target)
    return chosen.arithmetic is not None and chosen.arithmetic.applies(graph, chosen)
