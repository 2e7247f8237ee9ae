"""The way back into Flax: a graph as an NNX module."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from jgraph import backends
from jgraph.errors import DataError
from jgraph.frontends.structure import output_structure
from jgraph.ir import Graph


class GraphWeight(nnx.Variable):
    """A weight or a quantization parameter. It is no `nnx.Param`, so optimizers leave it alone."""


class GraphModule(nnx.Module):
    """A compiled graph whose arrays are its state. Gradients flow through it to its inputs."""

    def __init__(self, graph: Graph, integer: bool) -> None:
        executable = backends.compile(graph, integer=integer)
        self.weights = nnx.data({name: GraphWeight(value) for name, value in executable.params.items()})
        self.launch = nnx.static(executable.launch)
        self.inputs = graph.inputs
        names, structure = jax.tree.flatten(output_structure(graph))
        self.outputs = nnx.static((tuple(names), structure))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the inputs in order, in pytrees as the traced model took them, or by name."""
        first = args[0] if len(args) == 1 else None
        if isinstance(first, Mapping) and set(first) <= set(self.inputs):
            args, kwargs = (), {**first, **kwargs}
        named = {name: value for name, value in kwargs.items() if name in self.inputs}
        unnamed = [name for name in self.inputs if name not in named]
        given = jax.tree.leaves([*args, *(value for name, value in kwargs.items() if name not in named)])
        if len(given) != len(unnamed):
            raise DataError(
                f"the module takes the arrays {', '.join(self.inputs)}, and got {len(given) + len(named)} values."
            )
        params = {name: weight.get_value() for name, weight in self.weights.items()}
        results = backends.Executable(params, self.launch)(named | dict(zip(unnamed, given)))
        names, structure = self.outputs
        return jax.tree.unflatten(
            structure, [results[name] if isinstance(results, dict) else results for name in names]
        )
