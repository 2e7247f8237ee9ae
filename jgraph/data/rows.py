"""Samples along axis 0, read a few at a time from wherever they lie."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jgraph.data.fitting import to_numpy


class Rows(ABC):
    """An array that need not be in memory."""

    shape: tuple[int, ...]

    @abstractmethod
    def read(self, groups: Sequence[np.ndarray], keep: bool = False) -> Iterator[np.ndarray]:
        """An array for each group of row numbers. The numbers ascend, also from one group to the next.

        `keep` says that another pass may follow, so that what is slow to decode is worth keeping.
        """

    def whole(self) -> np.ndarray:
        """All of it in memory."""
        (rows,) = self.read([np.arange(self.shape[0])])
        return rows


class FileRows(Rows):
    """Rows that lie in files, so that several hosts can share the work of reading them."""

    dtype: np.dtype

    @abstractmethod
    def fingerprint(self) -> bytes:
        """Something quick to read that tells this data from other data of its shape."""


class ArrayRows(Rows):
    """A NumPy, JAX or torch array, or anything else with a shape that can be sliced, such as an HDF5 dataset."""

    def __init__(self, array: Any) -> None:
        self._array = array if hasattr(array, "shape") else to_numpy(array)
        self.shape = tuple(self._array.shape)

    def read(self, groups: Sequence[np.ndarray], keep: bool = False) -> Iterator[np.ndarray]:
        for numbers in groups:
            yield joined([to_numpy(self._array[run]) for run in runs(numbers)])

    def whole(self) -> np.ndarray:
        return to_numpy(self._array)


def runs(numbers: np.ndarray) -> list[slice]:
    """Ascending numbers as the fewest slices."""
    pieces = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    return [slice(int(piece[0]), int(piece[-1]) + 1) for piece in pieces]


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The parts as one array, with no copy if there is only one."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
