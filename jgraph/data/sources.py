"""Tells apart the forms in which users give their data."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

from jgraph.data.batching import Batches, ReadyBatches, SlicedBatches, chunks
from jgraph.data.files import StoredArray, open_arrays
from jgraph.data.fitting import Inputs, by_name, fits, to_numpy
from jgraph.data.folders import ImageFolder, ImageRows
from jgraph.errors import DataError
from jgraph.ir import Graph


def batches(graph: Graph, data: Any, *, labels: Any = None, batch_size: int | None = None) -> Batches:
    """The data as checked batches for this graph, in memory that does not grow with it.

    Args:
        data: An array or a dict of arrays with samples along axis 0; an iterable of ready batches, each an array, a
            dict or an (x, y) pair; the path of a .npy or .npz file; or an `ImageFolder`.
        labels: One label per sample, or the path of a .npy file of them; for images, also that of a CSV file.
            They replace any that the data brings.
        batch_size: Samples per batch where jgraph cuts them: 16 by default, and fewer for large samples.
    """
    if batch_size is not None and not (isinstance(batch_size, Integral) and batch_size > 0):
        raise DataError(f"the batch size must be a whole number above 0, not {batch_size!r}.")
    inputs = Inputs(graph)
    if not inputs:
        raise DataError("the model has no inputs, so it takes no data.")
    if isinstance(data, Batches) and labels is None and _signature(data.inputs) == _signature(inputs):
        return data.resized(batch_size) if batch_size else data
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        data = ImageFolder(path) if path.is_dir() else open_arrays(path)
    if isinstance(data, ImageFolder):
        if isinstance(labels, str | os.PathLike) and Path(labels).suffix.lower() != ".npy":
            data, labels = replace(data, labels=labels), None
        rows = ImageRows(data if labels is None else replace(data, labels=False), graph)
        data = (rows, rows.labels)
    labels = _open_labels(labels)
    if _is_whole(inputs, data):
        named, own_labels = by_name(inputs, data)
        arrays = {name: _as_rows(value) for name, value in named.items()}
        return _from_arrays(inputs, arrays, _open_labels(own_labels) if labels is None else labels, batch_size)
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise DataError(
            f"the data is {'None' if data is None else f'a {type(data).__name__}'}. Pass an array, a dict of arrays, "
            "an iterable of batches, the path of a .npy or .npz file, or an ImageFolder."
        )
    return ReadyBatches(inputs, data, labels)


def _signature(inputs: Inputs) -> dict[str, Any]:
    return {
        name: (descriptor.dtype, [None if isinstance(dim, str) else dim for dim in descriptor.dims])
        for name, descriptor in inputs.items()
    }


def _is_whole(inputs: Inputs, data: Any) -> bool:
    """Whether this is all the samples at once, not a series of batches. A tuple could be either."""
    if not isinstance(data, tuple):
        return isinstance(data, Mapping) or hasattr(data, "shape")
    if not data or isinstance(data[0], StoredArray | ImageRows):
        return bool(data)
    if isinstance(data[0], Mapping):
        return len(data) == 2 and not isinstance(data[1], Mapping)
    if not hasattr(data[0], "shape"):
        return False
    only, *others = inputs.values()
    return bool(others) or (len(data) == 2 and not fits(only, tuple(_as_rows(data[1]).shape), start=1))


def _as_rows(value: Any) -> Any:
    """Something with a shape, whose rows can be read without reading all of it."""
    if isinstance(value, StoredArray) and value.dtype.hasobject:
        raise DataError("the file holds pickled Python objects, which are never loaded. Save plain arrays.")
    return value if hasattr(value, "shape") else to_numpy(value)


def _open_labels(labels: Any) -> Any:
    if isinstance(labels, str | os.PathLike):
        if Path(labels).suffix.lower() != ".npy":
            raise DataError(f"labels for arrays go in a .npy file, which {str(labels)!r} is not.")
        labels = open_arrays(Path(labels).expanduser())
    return None if labels is None else _as_rows(labels)


def _from_arrays(inputs: Inputs, arrays: dict[str, Any], labels: Any, batch_size: int | None) -> Batches:
    leading = {descriptor.dims[:1] for descriptor in inputs.values()}
    rigid = any(not dims or isinstance(dims[0], int) for dims in leading)
    stacked = all(array.shape and fits(inputs[name], tuple(array.shape[1:])) for name, array in arrays.items())
    if rigid and stacked and len({array.shape[0] for array in arrays.values()}) == 1:
        return ReadyBatches(inputs, _unstacked(arrays), labels)
    # Scalar and state inputs have no axis of samples, so arrays that fit them as they are make one batch.
    has_state = rigid and len({tuple(array.shape[:1]) for array in arrays.values()}) > 1
    if () in leading or (has_state and all(fits(inputs[name], tuple(array.shape)) for name, array in arrays.items())):
        return ReadyBatches(inputs, [arrays], labels)
    return SlicedBatches(inputs, arrays, labels, batch_size)


def _unstacked(arrays: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for rows in zip(*(chunks(array, 1) for array in arrays.values())):
        yield {name: row[0] for name, row in zip(arrays, rows)}
