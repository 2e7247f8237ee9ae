"""Ranges by tensor name."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jgraph.errors import FileError, RecipeError, suggest
from jgraph.formats.files import PathLike, user_path, write_file
from jgraph.tables import Table, Tabular

Range = tuple[float, float]

FORMAT_VERSION = 1


class Ranges(Tabular, Mapping[str, Range]):
    """Each tensor's (minimum, maximum). Assign to a name to override its range.

    A tensor that only holds values of others has their range, and follows when that is overridden.

    Args:
        ranges: Pairs of numbers by tensor name.
        sources: Where each of them comes from: "static", "given" (the default) or an observer's name.
        forwarded: For every other tensor, the tensors whose union it takes.
        weights: The names of weights. They have no range until one is assigned.

    Raises:
        RecipeError: If a range is not two finite numbers with the minimum first.

    Example:
        >>> ranges = Ranges({"conv": (-1, 3)}, forwarded={"pool": ["conv"]})
        >>> ranges["conv"] = (0, 6)
        >>> ranges["pool"]
        (0.0, 6.0)
    """

    def __init__(
        self,
        ranges: Mapping[str, Any],
        sources: Mapping[str, str] | None = None,
        forwarded: Mapping[str, Iterable[str]] | None = None,
        weights: Iterable[str] = (),
    ) -> None:
        self._own = {name: checked_range(name, bounds) for name, bounds in ranges.items()}
        self.sources = {name: (sources or {}).get(name, "given") for name in self._own}
        self.forwarded = {name: tuple(names) for name, names in (forwarded or {}).items() if name not in self._own}
        self.weights = frozenset(weights)
        self._resolve()

    def __getitem__(self, name: str) -> Range:
        if name not in self._all:
            raise UnknownTensor(f"there is no range for {name!r}. {suggest(name, self._all)}")
        return self._all[name]

    def __contains__(self, name: object) -> bool:
        return name in self._all

    def __setitem__(self, name: str, bounds: Any) -> None:
        if name not in self.weights:
            self[name]  # A mistyped name would otherwise override nothing.
        self._own[name], self.sources[name] = checked_range(name, bounds), "given"
        self.forwarded.pop(name, None)
        self._resolve()

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)

    def _ipython_key_completions_(self) -> list[str]:
        return [*self, *sorted(self.weights - set(self))]

    @property
    def is_static(self) -> bool:
        """Whether no data went into these ranges."""
        return "static" in self.sources.values() and set(self.sources.values()) <= {"static", "given", "constant"}

    def own(self) -> dict[str, Range]:
        """The ranges that are not forwarded."""
        return dict(self._own)

    def override(self, ranges: Mapping[str, Any]) -> "Ranges":
        """A copy with these ranges in place of its own."""
        copy = Ranges(self._own, self.sources, self.forwarded, self.weights)
        for name, bounds in ranges.items():
            copy[name] = bounds
        return copy

    def widened(self, other: "Ranges") -> "Ranges":
        """These ranges refined with newly measured ones: overrides stay, guesses go, and measurements widen."""
        ranges, sources = other.own(), dict(other.sources)
        for name, bounds in self._own.items():
            if self.sources[name] == "given":
                ranges[name], sources[name] = bounds, "given"
            elif self.sources[name] != "static" and name in ranges:
                ranges[name] = union([bounds, ranges[name]])
        return Ranges(ranges, sources, other.forwarded, other.weights)

    def save(self, path: PathLike) -> None:
        """Writes the ranges as JSON."""
        stored = {"version": FORMAT_VERSION, "ranges": self._own, "sources": self.sources, "forwarded": self.forwarded}
        write_file(path, json.dumps(stored, indent=1))

    @classmethod
    def load(cls, path: PathLike) -> "Ranges":
        """Reads what `save` wrote, or raises a `FileError`."""
        try:
            stored = json.loads(user_path(path).read_bytes())
            if stored["version"] > FORMAT_VERSION:
                raise FileError(f"{path} has format version {stored['version']}, which needs a newer jgraph.")
            return cls(stored["ranges"], stored["sources"], stored["forwarded"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise FileError(f"cannot read ranges from {path}: {error!r}") from error

    def tables(self) -> list[Table]:
        sources = self.sources | {name: f"from {', '.join(names)}" for name, names in self.forwarded.items()}
        rows = [(name, low, high, sources[name]) for name, (low, high) in self._all.items()]
        return [Table("Ranges", ("tensor", "min", "max", "source"), rows)]

    def _resolve(self) -> None:
        self._all = dict(self._own)
        for name, names in self.forwarded.items():
            if all(source in self._all for source in names):
                self._all[name] = union(self._all[source] for source in names)


class UnknownTensor(RecipeError, KeyError):
    """A name that has no range."""

    __str__ = Exception.__str__


def union(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges)
    return min(lows), max(highs)


def checked_range(name: str, bounds: Any) -> Range:
    """A user's range as two floats."""
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError) as error:
        raise RecipeError(f"the range of {name!r} must be two numbers, not {bounds!r}.") from error
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise RecipeError(f"the range of {name!r} must be finite, with its minimum first, not {(low, high)}.")
    return low, high
