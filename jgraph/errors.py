"""The errors that a user's input can cause."""

import importlib
from collections.abc import Iterable
from difflib import get_close_matches
from types import ModuleType


class Error(Exception):
    """The base of everything that a user can get wrong. Its message names the cause, and what to do.

    Example:
        >>> import jgraph as jg
        >>> try:
        ...     jg.load("missing.onnx")
        ... except jg.Error as error:
        ...     print(type(error).__name__)
        FileError
    """


class GraphError(Error):
    """A graph is malformed, or a name is not in it."""


class ShapeError(GraphError):
    """A node cannot take the count, shapes or dtypes of its inputs."""


class UnsupportedError(Error):
    """The request is valid, but jgraph or the target cannot serve it."""


class MissingPackageError(UnsupportedError):
    """An optional dependency is not installed."""


class FileError(Error):
    """A file cannot be read or written."""


class DataError(Error):
    """Samples or labels do not fit the model."""


class RecipeError(Error):
    """A recipe, format or range is invalid."""


class AccuracyWarning(UserWarning):
    """Quantization left an output of no use.

    Example:
        >>> import warnings, numpy as np, jgraph as jg
        >>> graph = (jg.Stream((None, 8)) << jg.layers.Dense(4)).build()
        >>> data = np.random.default_rng(0).normal(1000, 0.01, (64, 8))
        >>> with warnings.catch_warnings(record=True, action="always", category=jg.AccuracyWarning) as caught:
        ...     quantized = jg.quantize(graph, data, "w8a8-fast")
        >>> str(caught[0].message)[:28]
        'Quantizing ruined the model.'
    """


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to a mistyped one."""
    nearest = get_close_matches(str(name), list(known), n=3, cutoff=0)
    return f"The nearest names are {', '.join(map(repr, nearest))}." if nearest else "There are none."


def require(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Imports an optional dependency, or says what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise MissingPackageError(f"{purpose} needs {package}: pip install {package}") from error
