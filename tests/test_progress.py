import sys
from types import SimpleNamespace

import pytest

from jgraph import progress


def test_nothing_shows_where_nobody_watches(capsys):
    assert list(progress.track(iter("abc"), "Reading")) == ["a", "b", "c"]
    assert capsys.readouterr() == ("", "")


def test_a_terminal_gets_nested_bars_that_an_error_clears(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    progress._terminal_bars.cache_clear()
    with pytest.raises(ZeroDivisionError):
        for _ in progress.track([1], "[red]outer"):
            for number in progress.track([1, 0], "inner\x1b[2J"):
                1 / number
    shown = capsys.readouterr()
    assert not progress._terminal_bars().live.is_started
    progress._terminal_bars.cache_clear()
    assert "[red]outer" in shown.err
    assert r"inner\x1b[2J" in shown.err
    assert shown.out == ""


def test_a_notebook_gets_a_bar_that_goes_when_done(monkeypatch):
    shown = []

    def display(bundle, **options):
        shown.append(bundle["text/html"])
        return SimpleNamespace(update=display)

    ipython = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=1), display=SimpleNamespace(display=display))
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    monkeypatch.setattr(progress, "NOTEBOOK_INTERVAL", -1)
    assert list(progress.track("a", "<b>")) == ["a"]
    assert shown == [*(f'<progress value="{done}" max="1"></progress> &lt;b&gt;' for done in (0, 1)), ""]
    with progress.stages(2) as start:
        start("Reading")
        start("Writing")
    assert shown[-2] == "<progress></progress> Step 2 of 2: Writing"
