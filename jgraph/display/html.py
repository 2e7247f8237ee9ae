"""Tables, diagrams and plots as HTML that needs no script and no other file."""

import base64
import io
import math
import os
from functools import cache
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from jgraph.display.diagram import FILLS, to_svg
from jgraph.errors import FileError, UnsupportedError
from jgraph.formats.files import check_writable, user_path, write_file
from jgraph.ir import Graph
from jgraph.tables import Table, Tabular, show

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A notebook stores every output, so it gets less than a saved page does.
NOTEBOOK_ROWS = 200
# Graphviz's time grows faster than the graph.
DIAGRAM_BOXES = 900


def fragment(value: Tabular) -> str:
    """A value as a notebook shows it."""
    return _templates().get_template("fragment.html").render(sections=[_section(value, NOTEBOOK_ROWS)])


def save_html(path: str | os.PathLike[str], *values: "Tabular | Figure", title: str = "jgraph report") -> None:
    """Writes reports, graphs and plots as one page, which needs no script and no other file.

    Args:
        path: An .html file.
        *values: What to show, in order: graphs, results such as an evaluation, and matplotlib figures.
        title: The page's heading.

    Raises:
        FileError: The path has another suffix, or cannot be written.

    Example:
        >>> import jgraph as jg
        >>> jg.display.save_html("page.html", jg.Recipe("w4"), title="My recipe")
    """
    check_page_path(user_path(path))
    sections = [_section(value, None) for value in values]
    page = _templates().get_template("page.html").render(title=title, sections=sections)
    write_file(path, page)


def check_page_path(path: Path) -> None:
    """Refuses a path that cannot be written, or whose suffix says that it is meant for something else."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise FileError(f"cannot write a report to '{path}': its name must end in .html.")
    check_writable(path)


def _section(value: Any, limit: int | None) -> dict[str, Any]:
    if hasattr(value, "savefig"):
        picture = io.BytesIO()
        value.savefig(picture, format="png")
        return {"plot": _data_url("image/png", picture.getvalue())}
    if not isinstance(value, Tabular):
        raise UnsupportedError(f"a page holds reports, graphs and plots, not a {type(value).__name__}.")
    tables = [table for table in value.tables() if table.rows]
    section: dict[str, Any] = {"notes": list(value.notes()), "tables": [_table(table, limit) for table in tables]}
    if isinstance(value, Graph):
        try:
            section["diagram"] = _data_url("image/svg+xml", to_svg(value, limit=DIAGRAM_BOXES).encode())
        except UnsupportedError as missing:
            section["notes"].append(str(missing))
    return section


def _table(table: Table, limit: int | None) -> dict[str, Any]:
    column = table.columns.index(table.bars) if table.bars else None
    rows = table.rows[:limit]
    lengths = [0.0 if column is None else _length(row[column]) for row in rows]
    longest = max(lengths, default=0) or 1
    return {
        "title": table.title,
        "columns": table.columns,
        "numeric": table.numeric,
        "bar_column": column,
        "rows": [(row, round(100 * length / longest)) for row, length in zip(rows, lengths)],
        "left_out": len(table.rows) - len(rows),
    }


def _length(value: Any) -> float:
    return max(float(value), 0) if isinstance(value, Real) and math.isfinite(value) else 0


def _data_url(kind: str, content: bytes) -> str:
    # As an image, a diagram survives the sanitizers that strip inline SVG from stored notebooks.
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


@cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("jgraph.display")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["show"] = show
    environment.globals["fills"] = FILLS
    return environment
