"""Graphs in and out of files: ONNX and safetensors."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from jgraph.errors import FileError
from jgraph.formats import onnx, safetensors
from jgraph.formats.files import check_writable, reading
from jgraph.ir import Graph

__all__ = ["check_destination", "load", "save"]

_WRITERS = {".onnx": onnx.write, ".safetensors": safetensors.write}


def load(
    path: str | PathLike[str],
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    outputs: Sequence[str] | None = None,
) -> Graph:
    """Reads an ONNX model, or a .safetensors file that `save` wrote. It runs no code from the file.

    Args:
        path: The file. External data must lie in its folder.
        shapes: An example shape by input name, where the default one does not suit. Dynamic sizes stay dynamic.
        outputs: The tensors to compute, in place of the model's outputs. What they do not need is left out.
    """
    if not isinstance(path, str | PathLike):
        raise FileError(
            f"load takes a path, not a {type(path).__name__}. For an ONNX model in memory use "
            "jgraph.formats.onnx.from_model, and for a Flax model jg.trace."
        )
    path = Path(path)
    read = safetensors.read if path.suffix.lower() == ".safetensors" else onnx.read
    with reading(path):
        return read(path, shapes=shapes, outputs=[outputs] if isinstance(outputs, str) else outputs)


def save(graph: Graph, path: str | PathLike[str]) -> None:
    """Writes a graph as .onnx or .safetensors, by the path's suffix. If it fails, an earlier file stays whole."""
    if not isinstance(graph, Graph):
        raise FileError(f"save takes a graph and then a path, but its first argument is a {type(graph).__name__}.")
    path = Path(path)
    check_destination(path)
    _WRITERS[path.suffix.lower()](graph, path)


def check_destination(path: str | PathLike[str], source: str | PathLike[str] | None = None) -> None:
    """Refuses, before long work starts, a path that `save` could not write or that is the file `source`."""
    path = Path(path)
    if path.suffix.lower() not in _WRITERS:
        raise FileError(f"cannot write '{path}': its name must end in {' or '.join(_WRITERS)}.")
    check_writable(path, None if source is None else Path(source))
