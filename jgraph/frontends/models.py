"""Any kind of model as a pure function of its weights, with its modules' paths on the primitives that it traces."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from flax import linen, nnx

from jgraph.errors import GraphError
from jgraph.frontends.jaxpr.translator import module_scope
from jgraph.frontends.weights import leaf_names, named_weights
from jgraph.numerics.arrays import is_float

INFERENCE_ADVICE = "Call model.eval() on an NNX module, or pass its train=False or deterministic=True."

_module_paths: ContextVar[Mapping[int, tuple[Any, ...]]] = ContextVar("module_paths")


class Model:
    """`function(weights, *args)`, or `function(*args)` if its weights are only those that it closes over.

    Attributes:
        weights: The arrays that `call` takes, by name.
        signature: The callable whose parameters name the inputs, and how many of them come before those.
    """

    def __init__(self, model: Any, params: Any = None) -> None:
        owner = getattr(model, "__self__", model)
        self.name = getattr(owner, "__name__", type(owner).__name__).strip("<>")
        self.signature: tuple[Any, int] = model, params is not None
        self._enclosed: dict[Any, tuple[str, Any]] = {}
        if isinstance(owner, linen.Module) and owner.scope is None:
            if params is None:
                raise GraphError("a Linen module needs its variables: jg.trace(model, x, params=variables).")
            params = params if "params" in params or "batch_stats" in params else {"params": params}
            method = "__call__" if model is owner or model.__name__ == "apply" else model.__name__
            model = owner.apply if method == "__call__" else functools.partial(owner.apply, method=method)
            self.signature = getattr(owner, method), 0
        elif isinstance(owner, nnx.Module):
            if params is not None:
                raise GraphError("an NNX module holds its own weights, so it takes no params=.")
            method, params = "__call__" if model is owner else model.__name__, owner
            model = lambda module, *args, **kwargs: getattr(module, method)(*args, **kwargs)  # noqa: E731
        elif isinstance(model, type) or not callable(model):
            raise GraphError(f"trace takes a function, or an instance of a Flax module, not {model!r}.")
        else:
            self._enclose(_enclosed_weights(model))
        self._function, self._takes_params = model, params is not None
        self._graphdef: Any
        self._graphdef, tree = nnx.split(params) if isinstance(params, nnx.Module) else (None, params)
        self._names = leaf_names(tree)
        self._leaves, self._treedef = jax.tree.flatten(tree)
        self.weights = {name: leaf for name, leaf in zip(self._names, self._leaves) if name}

    def call(self, weights: Mapping[str, Any], args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """The model's outputs, and the weights as the call leaves them."""
        params = jax.tree.unflatten(
            self._treedef, [weights[name] if name else leaf for name, leaf in zip(self._names, self._leaves)]
        )
        paths = {}
        if self._graphdef is not None:
            params = nnx.merge(self._graphdef, params)
            # NNX keeps no record of which module is running, so the modules of this copy are made to.
            for path, module in nnx.iter_modules(params):
                if path and callable(module):
                    paths[id(module)] = path
                    object.__setattr__(module, "__class__", _scoped(type(module)))
        with _setting(paths), linen.intercept_methods(self._intercept):
            outputs = self._function(*[params] * self._takes_params, *args, **kwargs)
        after = named_weights(params) if self._graphdef is not None else {}
        return outputs, {name: value for name, value in after.items() if value is not weights.get(name, value)}

    def enclosed(self, constant: Any) -> tuple[str, Any] | None:
        """The name and the array of a jaxpr's constant, if it is a weight that the function closes over."""
        return self._enclosed.get(_identity(constant))

    def _enclose(self, weights: Mapping[str, Any]) -> None:
        self._enclosed |= {_identity(array): (name, array) for name, array in reversed(list(weights.items()))}

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None:
            return method(*args, **kwargs)
        if isinstance(module, linen.BatchNorm) and context.method_name == "__call__":
            frozen = module.use_running_average or kwargs.get("use_running_average") or any(args[1:2])
            if not frozen:
                raise GraphError(f"batch norm {'/'.join(module.path)!r} is in training mode. {INFERENCE_ADVICE}")
        if not module.path and not self._takes_params:
            found = named_weights(module.variables).items()
            self._enclose({name: x for name, x in found if not isinstance(x, jax.core.Tracer) and not self.enclosed(x)})
        with module_scope(module.path):
            return method(*args, **kwargs)


@functools.cache
def _scoped(cls: Any) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        path = _module_paths.get({}).get(id(self))
        with module_scope(path) if path else contextlib.nullcontext():
            return cls.__call__(self, *args, **kwargs)

    members = {"__call__": functools.wraps(cls.__call__)(call), "__slots__": (), "__module__": cls.__module__}
    return type(cls)(cls.__name__, (cls,), members)


@contextlib.contextmanager
def _setting(paths: Mapping[int, tuple[Any, ...]]) -> Iterator[None]:
    token = _module_paths.set(paths)
    try:
        yield
    finally:
        _module_paths.reset(token)


def _identity(array: Any) -> Any:
    # JAX wraps a NumPy array in a new view of the same memory.
    return (array.ctypes.data, array.shape, array.strides, array.dtype) if isinstance(array, np.ndarray) else id(array)


def _enclosed_weights(function: Any) -> dict[str, Any]:
    """The float arrays that a function can reach, by their paths within the variables that hold them."""
    found = [
        (variable, name if value is not array else variable, array)
        for variable, value in _variables(function, depth=3).items()
        for name, array in _arrays(value).items()
        if is_float(array.dtype) and array.ndim and not isinstance(array, jax.core.Tracer)
    ]
    found = list({_identity(array): (variable, name, array) for variable, name, array in reversed(found)}.values())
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
