"""Progress bars for long calls: in a terminal and in Jupyter, and nowhere else."""

import html
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

from jgraph.tables import printable

Item = TypeVar("Item")
Update = Callable[[int], None]

NOTEBOOK_INTERVAL = 0.25  # Seconds. Every update is a message to the browser.


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yields the items, showing a bar where someone is watching."""
    with bar(description, len(items) if total is None and isinstance(items, Sized) else total) as update:
        for done, item in enumerate(items, 1):
            yield item
            update(done)


def bar(description: str, total: int | None = None) -> AbstractContextManager[Update]:
    """A bar that lasts for a `with` block, and a function to say how much is done. With no total, it only pulses."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _notebook_bar(printable(description), total)
    if sys.stderr and sys.stderr.isatty():
        return _terminal_bar(printable(description), total)
    return nullcontext(lambda done: None)


@contextmanager
def _notebook_bar(description: str, total: int | None) -> Iterator[Update]:
    display = sys.modules["IPython"].display.display

    def bundle(done: int) -> dict[str, str]:
        position = f' value="{done}" max="{total}"' if total else ""
        return {"text/html": f"<progress{position}></progress> {html.escape(description)}"}

    handle, shown = display(bundle(0), raw=True, display_id=True), time.monotonic()

    def update(done: int) -> None:
        nonlocal shown
        if time.monotonic() - shown > NOTEBOOK_INTERVAL:
            handle.update(bundle(done), raw=True)
            shown = time.monotonic()

    try:
        yield update
    finally:
        handle.update({"text/html": ""}, raw=True)


@contextmanager
def _terminal_bar(description: str, total: int | None) -> Iterator[Update]:
    bars = _terminal_bars()
    task = bars.add_task(description, total=total)
    bars.start()
    try:
        yield lambda done: bars.update(task, completed=done)
    finally:
        bars.remove_task(task)
        if not bars.tasks:
            bars.stop()


@cache
def _terminal_bars() -> Any:
    """The one live area, which nested bars share."""
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
