"""Names: those of a pytree's leaves, and new ones for a graph's nodes and tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
from flax import linen

from jgraph.frontends.nnx_access import is_nnx
from jgraph.ir import Graph, Node


def leaves_with_path(tree: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """JAX's function of this name, without the attribute under which one of Flax's boxes holds its array."""

    def is_box(node: Any) -> bool:
        return is_nnx(node, "Variable") or isinstance(node, linen.meta.AxisMetadata)

    return [
        ((*path, *inner[1:]), leaf)
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_box)
        for inner, leaf in jax.tree.leaves_with_path(node)
    ]


def path_name(path: tuple[Any, ...]) -> str:
    """A pytree path as "block/0/kernel"."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def rename(graph: Graph, tensors: Mapping[str, str], nodes: Mapping[str, str] | None = None) -> Graph:
    """The same graph under other names, which the caller keeps distinct."""

    def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(tensors.get(name, name) for name in names)

    return replace(
        graph,
        inputs=renamed(graph.inputs),
        outputs=renamed(graph.outputs),
        nodes=tuple(
            Node((nodes or {}).get(node.name, node.name), node.op, renamed(node.inputs), renamed(node.outputs))
            for node in graph.nodes
        ),
        constants={tensors.get(name, name): value for name, value in graph.constants.items()},
        descriptors={tensors.get(name, name): value for name, value in graph.descriptors.items()},
    )
