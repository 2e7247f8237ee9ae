"""Keras 3 on its JAX backend. jgraph never imports Keras: a Keras model can only exist once the user has."""

import sys
from collections.abc import Mapping
from typing import Any

from jgraph.errors import GraphError
from jgraph.ir.names import Names


def is_keras(value: Any) -> bool:
    """Whether a value is a Keras layer or model."""
    return "keras" in sys.modules and isinstance(value, sys.modules["keras"].Layer)


def keras_variables(model: Any) -> dict[str, Any]:
    """A model's variables by their paths below it, such as "dense/kernel"."""
    if (backend := sys.modules["keras"].backend.backend()) != "jax":
        raise GraphError(f"Keras runs on {backend}. Set KERAS_BACKEND=jax before you import it.")
    if not model.built:
        raise GraphError(f"the Keras model {model.name!r} has no weights yet. Call it once, or build it.")
    names = Names()  # Keras does not keep paths distinct.
    return {names.fresh(variable.path.removeprefix(f"{model.name}/")): variable for variable in model.weights}


def call_keras(model: Any, weights: Mapping[str, Any], args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """The model's outputs with these weights, and the weights as the call leaves them. The model stays as it is."""
    variables = keras_variables(model)
    with sys.modules["keras"].StatelessScope([(variables[name], value) for name, value in weights.items()]) as scope:
        outputs = model(*args, **kwargs)
    return outputs, {name: scope.get_current_value(variable) for name, variable in variables.items()}
