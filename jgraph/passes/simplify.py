"""The float graph that quantizers and runtimes would rather have."""

from jgraph.ir import Graph
from jgraph.passes.fold_affine import fold_affine
from jgraph.passes.fold_constants import fold_constants
from jgraph.passes.recover import recover_layers
from jgraph.passes.single_precision import to_single_precision


def simplify(graph: Graph) -> Graph:
    """The same function in float32, with constants folded, layers recovered, and batch norms folded into weights."""
    return fold_affine(fold_constants(recover_layers(fold_constants(to_single_precision(graph)))))
