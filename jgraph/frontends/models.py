"""Any kind of model as a pure function of its weights, with its modules' paths on the primitives that it traces."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import jax
from flax import linen

from jgraph.errors import GraphError
from jgraph.frontends.advice import INFERENCE_ADVICE
from jgraph.frontends.closures import enclosed_modules, enclosed_weights, identity, with_modules
from jgraph.frontends.jaxpr.translator import module_scope
from jgraph.frontends.keras_access import call_keras, is_keras
from jgraph.frontends.nnx_access import is_nnx, nnx
from jgraph.frontends.weights import named_weights, with_leaves

_module_paths: ContextVar[Mapping[int, tuple[Any, ...]]] = ContextVar("module_paths")


class SourceModel:
    """`function(weights, *args)`, or `function(*args)` if its weights are only those that it closes over.

    Attributes:
        weights: The arrays that `call` takes, by name.
        signature: The callable whose parameters name the inputs, and how many of them come before those.
    """

    def __init__(self, model: Any, params: Any = None) -> None:
        owner = getattr(model, "__self__", model)
        named = owner.func if isinstance(owner, functools.partial) else owner
        self.name = getattr(named, "__name__", type(named).__name__).strip("<>")
        self.signature: tuple[Any, int] = model, 0 if params is None else 1
        self._enclosed: dict[Any, tuple[str, Any]] = {}
        if isinstance(owner, linen.Module) and owner.scope is None:
            if params is None:
                raise GraphError("a Linen module needs its variables: jg.trace(model, x, params=variables).")
            params = params if "params" in params or "batch_stats" in params else {"params": params}
            method = "__call__" if model is owner or model.__name__ == "apply" else model.__name__
            model = owner.apply if method == "__call__" else functools.partial(owner.apply, method=method)
            self.signature = getattr(owner, method), 0
        elif is_nnx(owner, "Module") or is_keras(model):
            if params is not None:
                raise GraphError(f"{self.name} holds its own weights, so it takes no params=.")
            params = owner
            model = functools.partial(_call_method, "__call__" if model is owner else model.__name__)
        elif isinstance(model, type) or not callable(model):
            raise GraphError(f"trace takes a function, or an instance of a model's class, not {model!r}.")
        else:
            self._enclose(enclosed_weights(model))
            if params is None and (modules := enclosed_modules(model)):
                # They are traced as copies, since Flax lets no call change a module from outside the trace.
                params = next(iter(modules.values())) if len(modules) == 1 else nnx().Dict(modules)
                model = functools.partial(_call_with_modules, model, list(modules))
        self._function = model
        self._params = params
        self.weights = named_weights(params)

    def call(self, weights: Mapping[str, Any], args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """The model's outputs with these weights, and those of them that the call changes."""
        with linen.intercept_methods(self._intercept):
            if self._params is None:
                return self._function(*args, **kwargs), {}
            if is_keras(self._params):
                outputs, after = call_keras(self._params, weights, args, kwargs)
            elif is_nnx(self._params, "Module"):
                module = with_leaves(self._params, weights)
                with _naming_scopes(module):
                    outputs = self._function(module, *args, **kwargs)
                after = named_weights(module)
            else:
                return self._function(with_leaves(self._params, weights), *args, **kwargs), {}
        return outputs, {name: value for name, value in after.items() if value is not weights.get(name, value)}

    def is_cache(self, name: str) -> bool:
        """Whether a weight is state that an NNX module changes in inference too."""
        return is_nnx(self._params, "Module") and name in named_weights(nnx().state(self._params, nnx().Cache))

    def enclosed(self, constant: Any) -> tuple[str, Any] | None:
        """The name and the array of a jaxpr's constant, if it is a weight that the function closes over."""
        return self._enclosed.get(identity(constant))

    def _enclose(self, weights: Mapping[str, Any]) -> None:
        self._enclosed |= {identity(array): (name, array) for name, array in reversed(list(weights.items()))}

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if module.scope is None:
            return method(*args, **kwargs)
        if isinstance(module, linen.BatchNorm) and context.method_name == "__call__":
            frozen = module.use_running_average or kwargs.get("use_running_average") or any(args[1:2])
            if not frozen:
                raise GraphError(f"batch norm {'/'.join(module.path)!r} is in training mode. {INFERENCE_ADVICE}")
        if not module.path and self._params is None:
            found = named_weights(module.variables).items()
            self._enclose({name: x for name, x in found if not isinstance(x, jax.core.Tracer) and not self.enclosed(x)})
        with module_scope(module.path):
            return method(*args, **kwargs)


def _call_method(method: str, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, method)(*args, **kwargs)


def _call_with_modules(function: Any, names: list[str], copies: Any, /, *args: Any, **kwargs: Any) -> Any:
    return with_modules(function, {name: copies[name] if len(names) > 1 else copies for name in names})(*args, **kwargs)


@functools.cache
def _scoped(cls: Any) -> type:
    """A subclass of an NNX module whose calls run in the scope of the module's path."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        path = _module_paths.get({}).get(id(self))
        with module_scope(path) if path else contextlib.nullcontext():
            return cls.__call__(self, *args, **kwargs)

    members = {"__call__": functools.wraps(cls.__call__)(call), "__slots__": (), "__module__": cls.__module__}
    return type(cls)(cls.__name__, (cls,), members)


@contextlib.contextmanager
def _naming_scopes(root: Any) -> Iterator[None]:
    """NNX keeps no record of which module is running, so the modules of `root`, which is a copy, are made to."""
    paths = {}
    for path, module in nnx().iter_modules(root):
        if path and callable(module):
            paths[id(module)] = path
            object.__setattr__(module, "__class__", _scoped(module.__class__))
    token = _module_paths.set(paths)
    try:
        yield
    finally:
        _module_paths.reset(token)
