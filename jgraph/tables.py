"""Plain tables: what every report is made of, whatever medium shows it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Table:
    """Rows of plain values under column names."""

    title: str
    columns: tuple[str, ...]
    rows: Sequence[tuple[Any, ...]]


class Tabular(ABC):
    """A value that shows as tables. Dataclasses that derive from it pass `repr=False`."""

    @abstractmethod
    def tables(self) -> list[Table]:
        """The tables to show, the main one first."""

    def notes(self) -> list[str]:
        """Sentences to show above the tables."""
        return []
