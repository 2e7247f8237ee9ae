"""The way back into Flax."""

from typing import TYPE_CHECKING

from jgraph.errors import GraphError, UnsupportedError
from jgraph.ir import Graph

if TYPE_CHECKING:
    from jgraph.training.nnx_module import GraphModule


def to_nnx(graph: Graph, *, integer: bool = False, trainable: bool = False) -> "GraphModule":
    """A float or quantized graph as an NNX module, by itself or as a part of a larger one.

    Args:
        graph: The graph. `jg.trace` of a model that holds the module takes over its nodes, quantizers included.
        integer: Whether to use the target runtime's own arithmetic, as for `jg.compile`.
        trainable: Whether the module holds the parameters of `jg.trainable` as `nnx.Param`. Otherwise optimizers
            leave it alone.

    Returns:
        A module that takes and returns what the traced model did. Its `to_graph()` gives the graph as trained.

    Raises:
        jg.Error: `trainable` is set for a float graph, or together with `integer`.

    Example:
        >>> import jgraph as jg, numpy as np
        >>> graph = (jg.Stream((None, 8)) << jg.layers.Dense(2)).build()
        >>> jg.to_nnx(graph)(np.ones((5, 8), np.float32)).shape
        (5, 2)
    """
    if integer and trainable:
        raise GraphError("integer arithmetic has no gradient, so a module cannot be both integer and trainable.")
    try:
        from jgraph.training import nnx_module
    except ImportError as error:
        raise UnsupportedError(f"flax.nnx does not import with this version of JAX: {error}") from error
    return nnx_module.trainable_module(graph) if trainable else nnx_module.frozen_module(graph, integer)
