"""A jgraph graph that is called inside a model, so that `jg.trace` takes over its nodes as they are."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim

from jgraph.frontends.jaxpr.emitter import Emitter, NoOpError, Value
from jgraph.frontends.jaxpr.sizes import concrete
from jgraph.ir import Graph
from jgraph.numerics.arrays import Array
from jgraph.numerics.markers import marked

Arrays = dict[str, Array]

_keys = itertools.count()
_embedded: "weakref.WeakValueDictionary[int, Embedded]" = weakref.WeakValueDictionary()
_example_sizes: ContextVar[Mapping[str, int]] = ContextVar("example_sizes")


@contextlib.contextmanager
def example_sizes(sizes: Mapping[str, int]) -> Iterator[None]:
    """While `trace` runs a model, the example's value of each dynamic size."""
    token = _example_sizes.set(sizes)
    try:
        yield
    finally:
        _example_sizes.reset(token)


class Embedded:
    """A function of parameters and inputs that stands for a graph.

    Args:
        apply: Gives the outputs by name, from the parameters and the inputs by name.
        to_graph: Gives the graph that `apply` computes with these parameters.
    """

    def __init__(self, apply: Callable[[Any, Arrays], Arrays], to_graph: Callable[[Any], Graph]) -> None:
        self._apply = apply
        self.to_graph = to_graph
        self._key = next(_keys)
        self._signature: Any = None
        _embedded[self._key] = self

    def __deepcopy__(self, memo: Any) -> "Embedded":
        return self

    def __call__(self, params: Any, inputs: Arrays) -> Arrays:
        sizes = _example_sizes.get(None)
        if sizes is None:
            return self._apply(params, inputs)
        self._signature = jax.tree.structure((params, inputs))
        is_dynamic = any(is_symbolic_dim(size) for x in inputs.values() for size in x.shape)
        function = self._placeholders if is_dynamic else self._apply
        return marked(function, graph=self._key)(params, inputs)

    def _placeholders(self, params: Any, inputs: Arrays) -> Arrays:
        """Arrays of the outputs' shapes. A graph runs only on known sizes, so the shapes are found by trying two."""
        examples = _example_sizes.get()
        trials = examples, {symbol: 2 * size for symbol, size in examples.items()}

        def outputs(sizes: Mapping[str, int]) -> Any:
            shapes = {name: [concrete(size, sizes) for size in x.shape] for name, x in inputs.items()}
            specs = {name: jax.ShapeDtypeStruct(shapes[name], x.dtype) for name, x in inputs.items()}
            return jax.eval_shape(self._apply, params, specs)

        def symbolic(found: tuple[int, int]) -> Any:
            if found[0] == found[1]:
                return found[0]
            matches = {
                size
                for x in inputs.values()
                for size in x.shape
                if found == tuple(concrete(size, sizes) for sizes in trials)
            }
            if len(matches) != 1:
                raise jax.errors.InconclusiveDimensionOperation("a graph's output has a size that no input has.")
            return matches.pop()

        return jax.tree.map(
            lambda first, second: jnp.zeros(tuple(map(symbolic, zip(first.shape, second.shape))), first.dtype),
            *map(outputs, trials),
        )


def inline(e: Emitter, key: int, operands: Sequence[Value], results: Sequence[Any]) -> list[Value]:
    """Adds the nodes of the graph behind a labelled call. `results` are the shapes and dtypes that JAX expects."""
    embedded = _embedded.get(key)
    if embedded is None or len(operands) < embedded._signature.num_leaves:
        raise NoOpError
    # What the function closes over comes first among the operands.
    params, inputs = jax.tree.unflatten(embedded._signature, operands[len(operands) - embedded._signature.num_leaves :])
    if not all(e.is_constant(value) for value in jax.tree.leaves(params)):
        raise NoOpError
    graph = embedded.to_graph(jax.tree.map(lambda value: np.asarray(e.bake(e.full(value))), params))
    if any(inputs[name].ndim != graph.descriptors[name].ndim for name in graph.inputs):
        raise NoOpError  # It is called under vmap.
    names = {name: e.full(e.cast(inputs[name], graph.descriptors[name].dtype)) for name in graph.inputs}
    prefix = f"{e.scope}/" if e.scope else ""
    for name, value in graph.constants.items():
        names[name] = e.builder.constant(value, e.builder.fresh(prefix + name))
    for node in graph.nodes:
        added = e.builder.add_node(node.op, *(names.get(name) for name in node.inputs))
        names.update(zip(node.outputs, added.outputs))
        e.given_names[added.name] = prefix + node.name
    e.inlined.append(graph)
    outputs = zip(sorted(graph.outputs), results, strict=True)
    return [e.cast(Value.of(names[name], result.shape), result.dtype) for name, result in outputs]
