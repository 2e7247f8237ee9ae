"""Conditions and loops."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.export import is_symbolic_dim
from jax.extend.core import DropVar

from jgraph import ops
from jgraph.frontends.jaxpr import cells
from jgraph.frontends.jaxpr.elementwise import select
from jgraph.frontends.jaxpr.emitter import Emitter, NoOpError, Value
from jgraph.frontends.jaxpr.movement import stack
from jgraph.frontends.jaxpr.sizes import Shape
from jgraph.ir import Graph
from jgraph.ir.pruning import leading_to
from jgraph.passes.recover.matcher import Origin

# A scan is unrolled, so that its activations can be quantized, if that takes no more nodes than this.
MOST_UNROLLED_NODES = 2000

# Translates a jaxpr on operands. A value is None if it is random.
Run = Callable[[Any, Sequence[Any]], list[Any]]


def cond(e: Emitter, run: Run, operands: list[Any], equation: Any) -> list[Any]:
    """Every branch is computed and one is chosen, as under `vmap`."""
    (which, *rest), branches = operands, equation.params["branches"]
    if which is None:
        raise NoOpError
    if (number := e.number(which)) is not None:
        return run(branches[int(number)], rest)
    results = zip(*(run(branch, rest) for branch in branches))
    return [None if None in cases else select(e, which, *cases) for cases in results]


def scan(e: Emitter, run: Run, operands: list[Any], equation: Any) -> list[Any]:
    params = equation.params
    # JAX 0.10 counts the parts of the operands, and later versions describe them.
    fixed, count = (
        (params["num_consts"], params["num_carry"]) if "num_carry" in params else map(len, params["ft_in"].unpack()[:2])
    )
    constants, states, sequences = operands[:fixed], operands[fixed : fixed + count], operands[fixed + count :]
    length, backwards = params["length"], params["reverse"]

    def step(states: list[Any], slices: list[Any]) -> list[Any]:
        return run(params["jaxpr"], [*constants, *states, *slices])

    if length == 0:
        raise NoOpError
    # A stack of layers is always unrolled, so that each has its own weights and ranges.
    if not is_symbolic_dim(length) and any(x and e.matcher.origin(x.name) == Origin.WEIGHT for x in sequences):
        return _unroll(e, step, states, sequences, length, backwards)
    start = len(e.builder.nodes)
    befores = [x and _placeholder(e, x.shape, x) for x in states]
    slices = [x and _placeholder(e, x.shape[1:], x) for x in sequences]
    results = step(befores, slices)
    size = len(e.builder.nodes) - start
    wanted = [None if isinstance(var, DropVar) else result for var, result in zip(equation.outvars, results)]
    if layer := cells.recognise(
        e, cells.Step(befores, slices, results[:count], wanted[count:]), states, sequences, backwards
    ):
        return layer
    if not is_symbolic_dim(length) and length * size <= MOST_UNROLLED_NODES:
        return _unroll(e, step, states, sequences, length, backwards)
    if not any(sequences) or any(before and not after for before, after in zip(befores, results)):
        raise NoOpError
    outputs = [before and after for before, after in zip(befores, results)] + wanted[count:]
    body, captured = _cut(e, start, befores + slices, outputs)
    scanned, stacked = (sum(x is not None for x in part) for part in (sequences, outputs[count:]))
    directions = {
        "scan_input_directions": (int(backwards),) * scanned,
        "scan_output_directions": (int(backwards),) * stacked,
    }
    op = ops.Scan(body, scanned, len(captured), **directions)
    names = iter(e.emit_all(op, *(e.full(x) for x in states + sequences if x), *captured))
    return [output and Value.of(next(names), var.aval.shape) for output, var in zip(outputs, equation.outvars)]


def while_loop(e: Emitter, run: Run, operands: list[Any], equation: Any) -> list[Any]:
    params = equation.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    states = operands[second:]

    def continues(states: list[Any]) -> Any:
        return run(params["cond_jaxpr"], operands[:first] + states)[0]

    going = continues(states)
    if None in operands or going is None or going.shape:
        raise NoOpError
    start = len(e.builder.nodes)
    counters = [_placeholder(e, (), e.constant(0, dtype)) for dtype in (np.int64, bool)]
    befores = [_placeholder(e, x.shape, x) for x in states]
    afters = run(params["body_jaxpr"], operands[first:second] + befores)
    if None in afters:
        return [None] * len(states)
    body, captured = _cut(e, start, counters + befores, [continues(afters), *afters])
    names = e.emit_all(ops.Loop(body, len(captured)), None, going.name, *map(e.full, states), *captured)
    return [Value.of(name, x.shape) for name, x in zip(names, states)]


def _unroll(e: Emitter, step: Any, states: list[Any], sequences: list[Any], length: int, backwards: bool) -> list[Any]:
    rows: list[Any] = [None] * length
    for index in reversed(range(length)) if backwards else range(length):
        at = np.array(index, np.int64)
        results = step(states, [x and Value.of(e.emit(ops.Gather(), e.full(x), at), x.shape[1:]) for x in sequences])
        states, rows[index] = results[: len(states)], results[len(states) :]
    return states + [None if None in column else stack(e, *column, axis=0) for column in zip(*rows)]


def _placeholder(e: Emitter, shape: Shape, like: Value) -> Value:
    """An input of a loop's body, whose nodes go into the outer builder until they are cut out of it."""
    name = e.builder.input(e.builder.fresh("step"), e.descriptor(shape, e.dtype(like)))
    e.builder.inputs.remove(name)
    return Value.of(name, shape)


def _cut(e: Emitter, start: int, inputs: list[Any], outputs: list[Any]) -> tuple[Graph, list[str]]:
    """The graph of the nodes from `start` on that depend on the inputs, and the tensors that it captures."""
    builder = e.builder
    ends = [builder.add(ops.Identity(), e.full(x)) for x in outputs if x]
    own = [x.name for x in inputs if x]
    inside = {*own, *ends}
    for node in builder.nodes[start:]:
        if not inside.isdisjoint(node.inputs):
            inside.update(node.outputs)
    nodes = leading_to([node for node in builder.nodes[start:] if node.output in inside], ends)
    needed = {name for node in nodes for name in (*node.inputs, *node.outputs)}
    outside = sorted(needed - inside - {""})
    constants = {
        name: builder.constants[name] for name in outside if name in builder.constants and name not in e.weights
    }
    captured = [name for name in outside if name not in constants]
    descriptors = {name: builder.descriptors[name] for name in (*own, *sorted(needed - {""}))}
    return Graph("body", (*own, *captured), tuple(ends), tuple(nodes), constants, descriptors), captured


PRIMITIVES = {"cond": cond, "scan": scan, "while": while_loop}
