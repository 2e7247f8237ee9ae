"""The weights and the NNX modules that a function closes over."""

import functools
import inspect
import types
from collections import Counter
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jgraph.frontends.nnx_access import is_nnx
from jgraph.frontends.weights import named_weights
from jgraph.numerics.arrays import is_float


def identity(array: Any) -> Any:
    """What an array has in common with itself as a jaxpr's constant, where NumPy's are new views of their memory."""
    return (array.ctypes.data, array.shape, array.strides, array.dtype) if isinstance(array, np.ndarray) else id(array)


def enclosed_weights(function: Any) -> dict[str, Any]:
    """The float arrays that a function can reach, by their paths within the variables that hold them."""
    found = [
        (variable, name if value is not array else variable, array)
        for variable, value in _variables(function, depth=3).items()
        for name, array in _arrays(value).items()
        if is_float(array.dtype) and array.ndim and not isinstance(array, jax.core.Tracer)
    ]
    found = list({identity(array): (variable, name, array) for variable, name, array in reversed(found)}.values())
    counts = Counter(name for _, name, _ in found)
    return {name if counts[name] == 1 else f"{variable}/{name}": array for variable, name, array in reversed(found)}


def _arrays(value: Any) -> dict[str, Any]:
    try:
        return named_weights(value)
    except (TypeError, ValueError):  # Not everything within reach is a pytree: a dict's keys may not sort.
        return {}


def _variables(function: Any, depth: int) -> dict[str, Any]:
    """What a callable holds or refers to, and likewise the functions among that."""
    if isinstance(function, functools.partial):
        given = {f"argument{index}": value for index, value in enumerate(function.args)}
        return given | function.keywords | _variables(function.func, depth)
    function = inspect.unwrap(function)
    if not inspect.isfunction(function):
        return {"self": getattr(function, "__self__", function)}
    scope = inspect.getclosurevars(function)
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    own = {**scope.nonlocals, **scope.globals, **defaults}
    inner = [
        value
        for value in own.values()
        if depth and inspect.isfunction(value) and value.__module__ == function.__module__
    ]
    return own | {
        name: value for each in inner for name, value in _variables(each, depth - 1).items() if name not in own
    }


def enclosed_modules(function: Any) -> dict[str, Any]:
    """The NNX modules that a function or a `partial` refers to directly, by variable."""
    if isinstance(function, functools.partial):
        variables = {f"argument{index}": value for index, value in enumerate((function.func, *function.args))}
    else:
        variables = (
            _variables(function, depth=0)
            if inspect.isfunction(function) and not hasattr(function, "__wrapped__")
            else {}
        )
    return {name: value for name, value in variables.items() if is_nnx(value, "Module")}


def with_modules(function: Any, modules: Mapping[str, Any]) -> Any:
    """A copy of the function that refers to these modules in place of its `enclosed_modules`."""
    originals = {id(module): modules[name] for name, module in enclosed_modules(function).items()}

    def swapped(value: Any) -> Any:
        return originals.get(id(value), value)

    if isinstance(function, functools.partial):
        return functools.partial(swapped(function.func), *map(swapped, function.args), **function.keywords)
    cells = tuple(types.CellType(swapped(cell.cell_contents)) for cell in function.__closure__ or ())
    scope = {name: swapped(value) for name, value in function.__globals__.items()}
    defaults = tuple(map(swapped, function.__defaults__ or ()))
    copy = types.FunctionType(function.__code__, scope, function.__name__, defaults, cells)
    copy.__kwdefaults__ = {name: swapped(value) for name, value in (function.__kwdefaults__ or {}).items()}
    return copy
