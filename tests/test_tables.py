from dataclasses import dataclass

import numpy as np
import pytest

import jgraph as jg
from jgraph.tables import Bytes, Decibels, Percent, Table, Tabular


@dataclass(repr=False)
class Shown(Tabular):
    rows: list

    def tables(self):
        return [Table("Main", ("name", "value"), self.rows), Table("Other", ("count",), [(1,)])]


def test_text_lines_up_and_formats_each_kind_of_number():
    values = [Percent(0.5), Decibels(31.26), Bytes(3_456_789), np.float32(1 / 3), 12345, None]
    assert Table("Main", ("name", "value"), [("层", value) for value in values]).to_text().splitlines() == [
        "Main",
        "  name    value",
        "  ----  -------",
        "  层     50.00%",
        "  层    31.3 dB",
        "  层    3.46 MB",
        "  层     0.3333",
        "  层     12,345",
        "  层",
    ]


def test_names_cannot_drive_the_terminal():
    assert r"[bold]\x1b[2J\n\u202e" in repr(Shown([("[bold]\x1b[2J\n\u202e", 1)]))


def test_long_tables_are_cut_in_a_repr_but_whole_in_pandas():
    shown = Shown([(f"layer{index}", Percent(index / 100)) for index in range(100)])
    assert "70 more rows" in repr(shown)
    assert "layer99" in shown.to_text()
    assert shown.to_pandas()["value"].to_numpy().sum() == pytest.approx(49.5)
    assert shown.to_pandas("Other").to_dict("list") == {"count": [1]}
    with pytest.raises(jg.Error, match="'Other'"):
        shown.to_pandas("other")
