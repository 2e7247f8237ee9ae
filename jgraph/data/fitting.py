"""Checks arrays against a model's inputs, and says what to change where they do not fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jgraph.errors import DataError, suggest
from jgraph.ir import Descriptor, Graph
from jgraph.numerics.arrays import is_float
from jgraph.passes.masks import masked_tensors

LABEL_KEYS = ("labels", "label", "y")


class Inputs(dict[str, Descriptor]):
    """A model's inputs by name, and which of them may be attention masks."""

    def __init__(self, graph: Graph) -> None:
        super().__init__({name: graph.descriptors[name] for name in graph.inputs})
        self.masks = masked_tensors(graph).intersection(graph.inputs)


def to_numpy(value: Any) -> np.ndarray:
    """A NumPy, JAX or torch array, or nested lists, as a NumPy array."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise DataError(f"a {type(value).__name__} in the data is not an array: {error}") from error


def by_name(inputs: Inputs, item: Any) -> tuple[dict[str, Any], Any]:
    """An array for each input, and the labels if there are any, from an array, a dict or a tuple such as (x, y)."""
    if isinstance(item, Mapping):
        for name in inputs:
            if name not in item:
                others = [str(key) for key in item if key not in inputs]
                hint = f" {suggest(name, others)} Rename the right one to {name!r}." if others else ""
                raise DataError(f"the data has no array for the input {name!r}.{hint}")
        labels = next((item[key] for key in LABEL_KEYS if key in item and key not in inputs), None)
        return {name: item[name] for name in inputs}, labels
    is_group = isinstance(item, tuple | list) and item and (isinstance(item[0], Mapping) or hasattr(item[0], "shape"))
    parts = list(item) if is_group else [item]
    if len(parts) <= 2 and isinstance(parts[0], Mapping):
        arrays, labels = by_name(inputs, parts[0])
        return arrays, parts[1] if len(parts) == 2 else labels
    if len(parts) - len(inputs) not in (0, 1):
        raise DataError(
            f"the model takes {', '.join(map(repr, inputs))}, and the data has {len(parts)} unnamed "
            f"array{'s' * (len(parts) > 1)}. Pass a dict with an array under each input's name."
        )
    return dict(zip(inputs, parts)), parts[-1] if len(parts) > len(inputs) else None


def fits(descriptor: Descriptor, shape: tuple[int, ...], start: int = 0) -> bool:
    """Whether a shape has the input's rank and, from axis `start` on, its fixed sizes."""
    pairs = list(zip(descriptor.dims, shape))[start:]
    return len(shape) == descriptor.ndim and all(isinstance(dim, str) or dim == size for dim, size in pairs)


def check_shape(name: str, descriptor: Descriptor, shape: tuple[int, ...], start: int = 0) -> None:
    """Refuses a shape that does not fit, with the change that would make it."""
    if fits(descriptor, shape, start):
        return
    hint = ""
    last, ndim = len(shape) - 1, len(shape)
    if fits(descriptor, (1, *shape), 1):
        hint = " The batch axis is missing: add it with x[None], or stack the samples with np.stack."
    elif ndim > 2 and fits(descriptor, (shape[0], shape[-1], *shape[1:-1]), 1):
        order = (0, last, *range(1, last))
        hint = f" The data has channels last (NHWC) and the model wants them first (NCHW): use x.transpose{order}."
    elif ndim > 2 and fits(descriptor, (shape[0], *shape[2:], shape[1]), 1):
        order = (0, *range(2, ndim), 1)
        hint = f" The data has channels first (NCHW) and the model wants them last (NHWC): use x.transpose{order}."
    elif ndim and fits(descriptor, (shape[0], 1, *shape[1:]), 1):
        hint = " The channel axis is missing: add it with x[:, None]."
    elif fits(descriptor, (*shape, 1), 1):
        hint = " The channel axis is missing: add it with x[..., None]."
    raise DataError(f"the input {name!r} takes {descriptor}, and the data has shape {list(shape)}.{hint}")


def convert(name: str, inputs: Inputs, array: np.ndarray, start: int, size: int) -> np.ndarray:
    """The array in the input's dtype. It holds `size` samples from number `start` on, which errors name."""
    descriptor, dtype = inputs[name], inputs[name].dtype
    if array.dtype.kind not in "biuf" and not is_float(array.dtype) and array.dtype != dtype:
        raise DataError(f"the input {name!r} takes {descriptor}, and the data holds {array.dtype}, not real numbers.")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
    valid = np.isfinite(converted) if is_float(dtype) else converted == array
    if name in inputs.masks:
        valid |= converted == -np.inf
    if valid.all():
        return converted
    index = np.unravel_index(np.argmin(valid), valid.shape)
    sample = start + (int(index[0]) if array.shape[:1] == (size,) else 0)
    value = array[index]
    found = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value}, which {dtype} cannot hold,"
    raise DataError(f"the input {name!r} has {found} in sample {sample} (counting from 0). Fix or drop that sample.")
