"""A graph as a Graphviz diagram."""

import html
import math
import os
from collections.abc import Sequence

from jgraph.display.folding import Repeat, find_repeats, fold_small_ops
from jgraph.display.outline import INPUT, Box, outline
from jgraph.errors import FileError, require
from jgraph.formats.files import user_path, write_file
from jgraph.ir import Graph
from jgraph.tables import shorten

# Opaque boxes and mid-grey lines read on a light page and on a dark one.
FILLS = {"quantized": "#bfe3d0", "quantized weights": "#d3e2f7", "float": "#f1f1ee", "input or output": "#fbe7b5"}
LINE = "#8a8f98"
# Lines that start at the left stay aligned where the browser's font is not the one that Graphviz measured.
BREAK = '<br align="left"/>'
# A diagram with more boxes than this is broken into columns, so that it has the proportions of a screen.
ONE_COLUMN = 14
# Each column holds about this many boxes for each column that there is.
ROWS_PER_COLUMN_COUNT = 2.5
NAME_LENGTH = 36


def to_dot(graph: Graph, *, fold: bool = True, limit: int | None = None) -> str:
    """The diagram in Graphviz's DOT language: a box for each layer, with its types, coloured where it is quantized.

    Args:
        graph: A float or quantized graph.
        fold: Whether to make it compact. Attention and other runs of small ops become one box, a run of equal blocks is
            drawn once with its count, and a long graph continues in further columns.
        limit: The most boxes to draw.

    Returns:
        The text of a .dot file.

    Example:
        >>> import jgraph as jg
        >>> jg.display.to_dot((jg.Stream((1, 4)) << jg.layers.Relu()).build()).splitlines()[0]
        'digraph jgraph {'
    """
    boxes = fold_small_ops(outline(graph)) if fold else outline(graph)
    repeats = find_repeats(boxes) if fold else []
    stand_in = list(range(len(boxes)))
    for repeat in repeats:
        stand_in[repeat.start : repeat.stop] = stand_in[repeat.start : repeat.start + repeat.length] * repeat.count
    places = sorted(set(stand_in))
    drawn = places[:limit]
    sources = {place: list(dict.fromkeys(stand_in[source] for source in boxes[place].sources)) for place in drawn}
    column = _columns(sources, repeats) if fold else dict.fromkeys(drawn, 0)
    lines = [
        f'graph [bgcolor=transparent ranksep=0.22 nodesep=0.25 fontname=Helvetica fontsize=10 fontcolor="{LINE}"]',
        f'node [shape=box style="rounded,filled" height=0.3 margin="0.14,0.05" color="{LINE}"'
        ' fontname=Helvetica fontsize=10 fontcolor="#1c1e21"]',
        f'edge [color="{LINE}" arrowsize=0.6]',
    ]
    note = f'style="rounded,dashed" fontcolor="{LINE}"'
    for place in drawn:
        box = boxes[place]
        lines.append(f'n{place} [label=<{_label(box)}> fillcolor="{FILLS[_kind(box)]}"]')
        for source in sources[place]:
            if column[source] == column[place]:
                lines.append(f"n{source} -> n{place}")
                continue
            # An edge between columns is drawn as its two ends.
            arrival = f"from{source}_{column[place]}"
            lines.append(f'to{source} [label="continues on the right" {note}]')
            lines.append(f"n{source} -> to{source} [style=dashed]")
            lines.append(f"{arrival} [label=<from {_text(boxes[source].name)}> {note}]")
            lines.append(f"{arrival} -> n{place} [style=dashed]")
        for index, (name, type_) in enumerate(box.outputs):
            label = _label(Box(name, "Output", (type_,)))
            lines.append(f'out{place}_{index} [label=<{label}> fillcolor="{FILLS["input or output"]}"]')
            lines.append(f"n{place} -> out{place}_{index}")
    lines += [_cluster(repeat, boxes, drawn[-1]) for repeat in repeats if repeat.start <= drawn[-1]]
    if len(drawn) < len(places):
        lines.append(f'more [label="and {len(places) - len(drawn):,} more" {note}]')
        lines.append(f"n{drawn[-1]} -> more [style=dashed]")
    return "digraph jgraph {\n" + "".join(f"  {line}\n" for line in dict.fromkeys(lines)) + "}\n"


def to_svg(graph: Graph, *, fold: bool = True, limit: int | None = None) -> str:
    """The diagram of `to_dot`, laid out as SVG. It needs pygraphviz.

    Args:
        graph: A float or quantized graph.
        fold: Whether to make it compact, as for `to_dot`.
        limit: The most boxes to draw.

    Returns:
        The text of an .svg file.

    Raises:
        UnsupportedError: pygraphviz is not installed.

    Example:
        >>> import jgraph as jg
        >>> "Relu" in jg.display.to_svg((jg.Stream((1, 4)) << jg.layers.Relu()).build())
        True
    """
    diagram = require("pygraphviz", "Drawing a graph").AGraph(string=to_dot(graph, fold=fold, limit=limit))
    return diagram.draw(format="svg", prog="dot").decode()


def save_diagram(path: str | os.PathLike[str], graph: Graph) -> None:
    """Writes a graph's diagram.

    Args:
        path: An .svg or .dot file.
        graph: A float or quantized graph.

    Raises:
        FileError: The path has another suffix, or cannot be written.

    Example:
        >>> import jgraph as jg
        >>> jg.display.save_diagram("graph.svg", (jg.Stream((1, 4)) << jg.layers.Relu()).build())
    """
    draw = {".svg": to_svg, ".dot": to_dot}.get(user_path(path).suffix.lower())
    if draw is None:
        raise FileError(f"a diagram's file name ends in .svg or .dot, and {str(path)!r} does not.")
    write_file(path, draw(graph))


def _columns(sources: dict[int, list[int]], repeats: Sequence[Repeat]) -> dict[int, int]:
    """Each box's column. A column ends where few edges cross, and never inside a repeated block."""
    places = list(sources)
    count = 1 if len(places) <= ONE_COLUMN else round(math.sqrt(len(places) / ROWS_PER_COLUMN_COUNT))
    height = len(places) / count
    last_use = {source: place for place in places for source in sources[place]}
    inside = {place for repeat in repeats for place in range(repeat.start + 1, repeat.start + repeat.length)}
    starts = set()
    for number in range(1, count):
        costs = {}
        for index in range(round((number - 0.5) * height), round((number + 0.5) * height)):
            if places[index] not in inside:
                crossing = sum(source < places[index] <= last for source, last in last_use.items())
                costs[places[index]] = crossing + 3 * abs(index / height - number)
        if costs:
            starts.add(min(costs, key=costs.__getitem__))
    return {place: sum(start <= place for start in starts) for place in places}


def _kind(box: Box) -> str:
    if box.op == INPUT:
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
    return html.escape(shorten(text, NAME_LENGTH)).replace("\\", "\\\\")
