"""A traced model's weights, by their paths."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import linen

from jgraph.errors import GraphError, ShapeError, suggest
from jgraph.frontends.naming import path_name
from jgraph.frontends.nnx_access import is_nnx, nnx
from jgraph.ir import Graph

# The weights that a traced model has but its outputs do not need, such as those of an auxiliary head.
UNUSED_KEY = "jgraph.unused_weights"
# Linen's collections are left out of names, so that `variables` and `variables["params"]` give the same ones.
COLLECTIONS = ("params", "batch_stats")


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def leaf_names(tree: Any) -> list[str | None]:
    """The name of each leaf that is a weight, in the order of `jax.tree.leaves`, and None for the others."""
    paths: list[Any] = []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_box):
        for inner, leaf in jax.tree.leaves_with_path(node):
            wanted = is_array(leaf) and not is_nnx(node, "RngState")
            paths.append((*path, *inner[1:]) if wanted else None)
    short = [
        path and [key for key in path[:-1] if path_name((key,)) not in COLLECTIONS] + [*path[-1:]] for path in paths
    ]
    names = [None if path is None else path_name(tuple(path)) or "params" for path in short]
    distinct = len(set(filter(None, names))) == sum(name is not None for name in names)
    return names if distinct else [path and path_name(path) for path in paths]


def named_weights(tree: Any) -> dict[str, Any]:
    tree = nnx().state(tree) if is_nnx(tree, "Module") else tree
    return {name: leaf for name, leaf in zip(leaf_names(tree), jax.tree.leaves(tree), strict=True) if name}


def unused_metadata(names: Iterable[str]) -> dict[str, str]:
    return {UNUSED_KEY: json.dumps(names)} if (names := sorted(names)) else {}


def with_weights(graph: Graph, weights: Any) -> Graph:
    """A float graph with new values for some or all of its weights. Nothing is traced again.

    Args:
        graph: A graph from `trace`, a Stream or a file.
        weights: The NNX module or its state, Linen's variables, or any pytree whose paths are names of constants.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"with_weights takes a Graph and then the weights, not a {type(graph).__name__}.")
    if graph.report is not None:
        raise GraphError(
            "the graph is quantized for the weights that it had. Give the float graph the new ones, and quantize that."
        )
    given, unused = named_weights(weights), set(json.loads(graph.metadata.get(UNUSED_KEY, "[]")))
    if not given:
        raise GraphError(f"the {type(weights).__name__} holds no arrays to take as weights.")
    constants = dict(graph.constants)
    for name in (name for name in given if name not in unused):
        if name not in constants:
            raise GraphError(f"the graph has no weight {name!r}. {suggest(name, constants)}")
        old, new = constants[name], np.asarray(given[name])
        if new.shape != old.shape or (old.dtype.kind in "biu" and new.dtype.kind not in "biu"):
            raise ShapeError(f"weight {name!r} is {graph.descriptors[name]}, not {new.dtype.name}{list(new.shape)}.")
        constants[name] = np.array(new, old.dtype)
        constants[name].flags.writeable = False
    return replace(graph, constants=constants)


def _is_box(node: Any) -> bool:
    """Whether a node wraps an array under an attribute that does not belong in its name."""
    return is_nnx(node, "Variable") or isinstance(node, linen.meta.AxisMetadata)
