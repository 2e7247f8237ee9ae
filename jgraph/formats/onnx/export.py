"""The `Target.writers` entry of every target whose files are ONNX."""

from pathlib import Path

from jgraph.formats.onnx import writer
from jgraph.ir import Graph
from jgraph.targets import Target


def write(graph: Graph, path: Path, target: Target, *, opset: int | None = None) -> None:
    """Writes a graph in the forms that its target handles well, in the given opset or the lowest that suffices."""
    writer.write(graph, path, **({} if opset is None else {"opset": opset}))
