"""A graph as an NNX module. Only `to_nnx` imports this file, so that the rest of jgraph works without NNX."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jgraph import backends
from jgraph.errors import DataError, GraphError
from jgraph.frontends.embedding import Arrays, Embedded
from jgraph.frontends.structure import output_structure
from jgraph.ir import Graph
from jgraph.training.model import trainable


class GraphWeight(nnx.Variable):
    """A weight or a quantization parameter. It is no `nnx.Param`, so optimizers leave it alone."""


class GraphModule(nnx.Module):
    """A graph whose arrays are a module's state. Gradients flow through it to its inputs."""

    def __init__(self, graph: Graph, function: Embedded, weights: Any) -> None:
        self.weights = nnx.data(weights)
        self.function = nnx.static(function)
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
        results = self.function(self._arrays(), named | dict(zip(unnamed, given)))
        names, structure = self.outputs
        return jax.tree.unflatten(structure, [results[name] for name in names])

    def to_graph(self) -> Graph:
        """The graph that the module computes now."""
        return self.function.to_graph(self._arrays())

    def _arrays(self) -> Any:
        return jax.tree.map(lambda box: box.get_value(), self.weights, is_leaf=lambda x: isinstance(x, nnx.Variable))


def trainable_module(graph: Graph) -> GraphModule:
    model = trainable(graph)
    return GraphModule(graph, model.function.call, jax.tree.map(nnx.Param, model.params))


def frozen_module(graph: Graph, integer: bool) -> GraphModule:
    executable = backends.compile(graph, integer=integer)

    def apply(params: Arrays, inputs: Arrays) -> Arrays:
        results = executable.apply(params, inputs)
        return results if isinstance(results, dict) else {graph.outputs[0]: results}

    def to_graph(params: Arrays) -> Graph:
        for name, value in executable.params.items():
            if not np.array_equal(params[name], value):
                raise GraphError(
                    f"the module's {name!r} has changed, so it no longer computes its graph. To train a quantized "
                    "graph and export it, use jg.to_nnx(graph, trainable=True)."
                )
        return graph

    return GraphModule(graph, Embedded(apply, to_graph), jax.tree.map(GraphWeight, executable.params))
