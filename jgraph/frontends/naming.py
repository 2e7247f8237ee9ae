"""Names: those of a pytree's leaves, and new ones for a graph's nodes and tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax

from jgraph.ir import Graph, Node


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
