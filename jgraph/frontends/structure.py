"""The nesting of a traced model's outputs, which a graph keeps only in its metadata."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jgraph.ir import Graph

STRUCTURE_KEY = "jgraph.outputs"


def structure_metadata(outputs: Any, names: Sequence[str]) -> dict[str, str]:
    """A record of outputs in plain tuples, lists and dicts. A single array needs none, and other classes get none."""
    try:
        encoded = _encode(jax.tree.unflatten(jax.tree.structure(outputs), names))
    except TypeError:
        return {}
    return {} if isinstance(encoded, str) else {STRUCTURE_KEY: json.dumps(encoded)}


def output_structure(graph: Graph) -> Any:
    """The names of a graph's outputs, nested as its model returned them: else one name, or a dict by name."""
    nested = _decode(json.loads(graph.metadata.get(STRUCTURE_KEY, "null")))
    if set(jax.tree.leaves(nested)) == set(graph.outputs):
        return nested
    return graph.outputs[0] if len(graph.outputs) == 1 else {name: name for name in graph.outputs}


def _encode(tree: Any) -> Any:
    if tree is None or isinstance(tree, str):
        return tree
    if type(tree) in (tuple, list):
        return [type(tree).__name__, *map(_encode, tree)]
    if isinstance(tree, Mapping) and all(isinstance(key, str) for key in tree):
        return {key: _encode(value) for key, value in tree.items()}
    raise TypeError(type(tree).__name__)


def _decode(tree: Any) -> Any:
    if isinstance(tree, list):
        return (tuple if tree[0] == "tuple" else list)(map(_decode, tree[1:]))
    return {key: _decode(value) for key, value in tree.items()} if isinstance(tree, dict) else tree
