"""Batches, cut from whole arrays or taken as the user made them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np

from jgraph.data.files import StoredArray
from jgraph.data.fitting import Inputs, by_name, check_shape, convert, to_numpy
from jgraph.data.folders import ImageRows
from jgraph.data.spool import Spool
from jgraph.errors import DataError
from jgraph.progress import track

DEFAULT_BATCH_SIZE = 16
# Sixteen photos of 256 × 256. Larger samples go in smaller batches, since activations grow with them.
BATCH_VALUES = 16 * 3 * 256 * 256

EMPTY = "the data has no samples."


@dataclass(frozen=True, eq=False)
class Batch:
    """Checked inputs in their declared dtypes, for the samples numbered `start` to `start + size`.

    For a model with a fixed batch, a short batch is filled up by repeating its samples. `size` leaves those out.
    """

    inputs: dict[str, np.ndarray]
    labels: np.ndarray | None
    start: int
    size: int

    def filled(self, rows: int) -> "Batch":
        """With its samples repeated until there are so many rows."""
        if rows == self.size:
            return self
        return replace(self, inputs={name: x[np.arange(rows) % self.size] for name, x in self.inputs.items()})

    def trim(self, values: np.ndarray) -> np.ndarray:
        """An input or a result without the rows that only filled the batch."""
        return values[: self.size] if values.shape[:1] == (_count(self.inputs),) else values


class Batches(ABC):
    """Data that can be gone through any number of times, always with the same batches.

    Attributes:
        inputs: The descriptors that every batch fits.
        classes: The class names that the labels number, where they were given by name.
    """

    inputs: Inputs
    classes: tuple[str, ...] | None = None

    @abstractmethod
    def __iter__(self) -> Iterator[Batch]: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def samples(self) -> int:
        """How many samples there are."""

    @abstractmethod
    def resized(self, batch_size: int) -> "Batches":
        """The same data in batches of this size. Ready batches, and a model's fixed batch, stay as they are."""

    @abstractmethod
    def once(self, description: str) -> Iterator[Batch]:
        """A last pass, with a progress bar, that keeps nothing for another."""


class SlicedBatches(Batches):
    """Batches cut from arrays that hold samples along axis 0, in memory or not."""

    def __init__(self, inputs: Inputs, arrays: Mapping[str, Any], labels: Any, batch_size: int | None) -> None:
        self.inputs, self._arrays, self._labels = inputs, arrays, labels
        for name, array in arrays.items():
            if tuple(array.shape[:1]) == (0,):
                raise DataError(EMPTY)
            check_shape(name, inputs[name], tuple(array.shape), start=1)
            self.classes = array.classes if isinstance(array, ImageRows) and labels is array.labels else None
        if len({array.shape[0] for array in arrays.values()}) > 1:
            counts = ", ".join(f"{array.shape[0]} for {name!r}" for name, array in arrays.items())
            raise DataError(
                f"the inputs have unlike numbers of samples: {counts}. If axis 0 does not count samples, "
                "pass a list of ready batches."
            )
        _check_labels(labels, self.samples)
        values = sum(math.prod(array.shape[1:]) for array in arrays.values())
        default = min(DEFAULT_BATCH_SIZE, 2 ** max(0, (BATCH_VALUES // max(values, 1)).bit_length() - 1))
        self.batch_size = fixed_batch(inputs) or batch_size or default

    @property
    def samples(self) -> int:
        return next(iter(self._arrays.values())).shape[0]

    def __len__(self) -> int:
        return -(-self.samples // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return self._cut(keep=True)

    def once(self, description: str) -> Iterator[Batch]:
        return track(self._cut(keep=False), description, len(self))

    def resized(self, batch_size: int) -> Batches:
        return SlicedBatches(self.inputs, self._arrays, self._labels, batch_size)

    def _cut(self, keep: bool) -> Iterator[Batch]:
        rows = self.batch_size
        columns = [chunks(array, rows, keep) for array in self._arrays.values()]
        all_labels = repeat(None) if self._labels is None else chunks(self._labels, rows)
        for start, labels, *arrays in zip(range(0, self.samples, rows), all_labels, *columns):
            yield from _checked(self.inputs, dict(zip(self._arrays, arrays)), labels, start)


class ReadyBatches(Batches):
    """The user's own batches.

    Any source but a list is spooled before its first pass: a generator runs once, and a loader may shuffle.
    """

    def __init__(self, inputs: Inputs, items: Iterable[Any], labels: Any) -> None:
        self.inputs, self._items = inputs, items
        self._labels = None if labels is None else to_numpy(labels)
        self._spool = None if isinstance(items, list | tuple) else Spool()

    @property
    def samples(self) -> int:
        return self._index[-1].start + self._index[-1].size

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[Batch]:
        if self._spool is None:
            yield from self._read()
            return
        for entry in self._index:
            yield self._exchange(entry, self._spool.get)

    def once(self, description: str) -> Iterator[Batch]:
        known = self._spool is None or "_index" in vars(self)
        return track(self, description) if known else track(self._read(), description)

    def resized(self, batch_size: int) -> Batches:
        return self

    @cached_property
    def _index(self) -> list[Batch]:
        """The batches without their arrays, but with tickets for them if they are spooled."""
        put = self._spool.put if self._spool else lambda array: None
        return [self._exchange(batch, put) for batch in track(self._read(), "Reading the data")]

    @staticmethod
    def _exchange(batch: Batch, function: Any) -> Batch:
        plain = batch.labels is None or batch.labels.dtype.hasobject
        inputs = {name: function(value) for name, value in batch.inputs.items()}
        return replace(batch, inputs=inputs, labels=batch.labels if plain else function(batch.labels))

    def _read(self) -> Iterator[Batch]:
        start = 0
        for item in self._items:
            if isinstance(item, Batch):
                item = {name: item.trim(x) for name, x in item.inputs.items()}, item.labels
            named, labels = by_name(self.inputs, item)
            arrays = {name: to_numpy(value) for name, value in named.items()}
            size = _count(arrays)
            if self._labels is not None:
                _check_labels(self._labels, start + size, at_least=True)
                labels = self._labels[start : start + size]
            if size:
                yield from _checked(self.inputs, arrays, None if labels is None else to_numpy(labels), start)
            start += size
        if not start:
            raise DataError(EMPTY + " An iterator is empty once it has been used." * isinstance(self._items, Iterator))
        _check_labels(self._labels, start)


def fixed_batch(inputs: Inputs) -> int | None:
    """The size of axis 0, if the model fixes it and its inputs agree on it."""
    sizes = {descriptor.dims[0] for descriptor in inputs.values() if descriptor.ndim}
    fixed = [size for size in sizes if isinstance(size, int)]
    return fixed[0] if len(fixed) == 1 and (fixed == [1] or len(sizes) == 1) else None


def chunks(array: Any, rows: int, keep: bool = False) -> Iterator[np.ndarray]:
    """Any kind of array as NumPy arrays of so many rows. `keep` says that another pass may follow."""
    if isinstance(array, ImageRows):
        return array.chunks(rows, keep)
    if isinstance(array, StoredArray):
        return array.chunks(rows)
    return (to_numpy(array[start : start + rows]) for start in range(0, array.shape[0], rows))


def _count(arrays: Mapping[str, np.ndarray]) -> int:
    return next((len(array) for array in arrays.values() if array.ndim), 1)


def _check_labels(labels: Any, samples: int, at_least: bool = False) -> None:
    count = samples if labels is None else labels.shape[0] if labels.shape else 0
    if count < samples or (count > samples and not at_least):
        raise DataError(f"there are {count} labels for {'at least ' * at_least}{samples} samples.")


def _checked(inputs: Inputs, arrays: dict[str, np.ndarray], labels: np.ndarray | None, start: int) -> Iterator[Batch]:
    """One batch, or several where the model's fixed batch is smaller."""
    size, fixed = _count(arrays), fixed_batch(inputs)
    if fixed == size or any(array.shape[:1] != (size,) for array in arrays.values()):
        fixed = None
    for name, array in arrays.items():
        check_shape(name, inputs[name], array.shape, start=1 if fixed else 0)
    arrays = {name: convert(name, inputs, array, start, size) for name, array in arrays.items()}
    labels = None if labels is None else np.atleast_1d(labels)
    if not fixed:
        yield Batch(arrays, labels, start, size)
        return
    for offset in range(0, size, fixed):
        rows = slice(offset, min(offset + fixed, size))
        piece = {name: array[rows] for name, array in arrays.items()}
        yield Batch(piece, None if labels is None else labels[rows], start + offset, rows.stop - offset).filled(fixed)
