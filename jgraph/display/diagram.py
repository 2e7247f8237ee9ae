"""A graph as a Graphviz diagram."""

import html
import os

from jgraph.display.outline import Box, Repeat, find_repeats, outline
from jgraph.errors import FileError, require
from jgraph.formats.files import user_path, write_file
from jgraph.ir import Graph
from jgraph.tables import shorten

# Opaque boxes and mid-grey lines read on a light page and on a dark one.
FILLS = {"quantized": "#bfe3d0", "quantized weights": "#d3e2f7", "float": "#f1f1ee", "input or output": "#fbe7b5"}
LINE = "#8a8f98"
# Lines that start at the left stay aligned where the browser's font is not the one that Graphviz measured.
BREAK = '<br align="left"/>'


def to_dot(graph: Graph, *, fold: bool = True, limit: int | None = None) -> str:
    """The diagram in Graphviz's DOT language: a box for each layer, with its types, coloured where it is quantized.

    Args:
        fold: Whether to draw a run of equal blocks once, with its count.
        limit: The most boxes to draw.
    """
    boxes = outline(graph)
    repeats = find_repeats(boxes) if fold else []
    stand_in = list(range(len(boxes)))
    for repeat in repeats:
        stand_in[repeat.start : repeat.stop] = stand_in[repeat.start : repeat.start + repeat.length] * repeat.count
    places = sorted(set(stand_in))
    drawn = places[:limit]
    lines = [
        f'graph [bgcolor=transparent ranksep=0.22 nodesep=0.25 fontname=Helvetica fontsize=10 fontcolor="{LINE}"]',
        f'node [shape=box style="rounded,filled" height=0.3 margin="0.14,0.05" color="{LINE}"'
        ' fontname=Helvetica fontsize=10 fontcolor="#1c1e21"]',
        f'edge [color="{LINE}" arrowsize=0.6]',
    ]
    lines += [_cluster(repeat, boxes, drawn[-1]) for repeat in repeats if repeat.start <= drawn[-1]]
    for place in drawn:
        box = boxes[place]
        lines.append(f'n{place} [label=<{_label(box)}> fillcolor="{FILLS[_kind(box)]}"]')
        lines += [f"n{source} -> n{place}" for source in dict.fromkeys(stand_in[source] for source in box.sources)]
        for index, name in enumerate(box.outputs):
            label = _label(Box(name, "Output", (str(graph.descriptors[name]),)))
            lines.append(f'out{place}_{index} [label=<{label}> fillcolor="{FILLS["input or output"]}"]')
            lines.append(f"n{place} -> out{place}_{index}")
    if len(drawn) < len(places):
        lines.append(f'more [label="and {len(places) - len(drawn):,} more" style=dashed fontcolor="{LINE}"]')
        lines.append(f"n{drawn[-1]} -> more [style=dashed]")
    return "digraph jgraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def to_svg(graph: Graph, *, fold: bool = True, limit: int | None = None) -> str:
    """The diagram of `to_dot`, laid out as SVG."""
    diagram = require("pygraphviz", "Drawing a graph").AGraph(string=to_dot(graph, fold=fold, limit=limit))
    return diagram.draw(format="svg", prog="dot").decode()


def save_diagram(path: str | os.PathLike, graph: Graph) -> None:
    """Writes the diagram as .svg or .dot, by the path's suffix."""
    draw = {".svg": to_svg, ".dot": to_dot}.get(user_path(path).suffix.lower())
    if draw is None:
        raise FileError(f"a diagram's file name ends in .svg or .dot, and {str(path)!r} does not.")
    write_file(path, draw(graph))


def _kind(box: Box) -> str:
    if box.op == "Input":
        return "input or output"
    if box.reads_codes and (box.quantized_weights or not box.weights):
        return "quantized"
    return "quantized weights" if box.quantized_weights else "float"


def _label(box: Box) -> str:
    details = [*(f"weight {weight}" for weight in box.weights), *box.types]
    small = "".join(_text(line) + BREAK for line in details)
    return f'<b>{_text(box.op)}</b>{BREAK}{_text(box.name)}{BREAK}<font point-size="9" color="#4a4f57">{small}</font>'


def _cluster(repeat: Repeat, boxes: list[Box], last: int) -> str:
    members = " ".join(f"n{place}" for place in range(repeat.start, min(repeat.start + repeat.length, last + 1)))
    count = f'<font point-size="15"><b>× {repeat.count}</b></font>'
    label = f"{count}{BREAK}ends at {_text(boxes[repeat.stop - 1].name)}{BREAK}"
    style = f'labeljust=l style="rounded,dashed" color="{LINE}"'
    return f"subgraph cluster{repeat.start} {{ label=<{label}> {style} {members} }}"


def _text(text: str) -> str:
    """Text for an HTML-like label, where Graphviz would expand markup and escapes such as \\N."""
    return html.escape(shorten(text)).replace("\\", "\\\\")
