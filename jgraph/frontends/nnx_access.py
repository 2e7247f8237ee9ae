"""Flax's NNX, which jgraph imports only when it is used, because some releases of JAX break that import."""

import sys
from typing import Any

from jgraph.errors import UnsupportedError
from jgraph.ir import Graph


def to_nnx(graph: Graph, *, integer: bool = False) -> Any:
    """A float or quantized graph as an NNX module for a larger Flax program. `integer` is as for `compile`."""
    try:
        from jgraph.frontends.nnx_module import GraphModule
    except ImportError as error:
        raise UnsupportedError(f"flax.nnx does not import with this version of JAX: {error}") from error
    return GraphModule(graph, integer)


def is_nnx(value: Any, *classes: str) -> bool:
    """Whether a value is an instance of one of NNX's classes. Nothing can be before NNX is imported."""
    return nnx() is not None and isinstance(value, tuple(getattr(nnx(), name) for name in classes))


def nnx() -> Any:
    return sys.modules.get("flax.nnx")
