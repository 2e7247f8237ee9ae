"""Ops that run subgraphs.

A subgraph uses nothing from outside but its inputs. What it captures comes last among them and among the node's, in
the same order. Its weights are captured too (see `jgraph.ir.subgraphs`), so they are quantized like any other.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jgraph.errors import ShapeError, UnsupportedError
from jgraph.ir import Graph, Op, evaluate
from jgraph.ir.range_rules import Measured
from jgraph.numerics.arrays import Array, is_float, namespace, to_jax

MOST_UNROLLED_STEPS = 2048

Values = tuple[Array, ...]


@dataclass(frozen=True)
class If(Op):
    """Runs one of two graphs on the inputs after the condition.

    A condition that follows from shapes is decided while tracing, so only the branch taken has to fit the shapes.
    If the condition is in the data and just one branch fits, choosing the other gives NaN.
    """

    then_branch: Graph
    else_branch: Graph
    ranges = Measured()

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return self.then_branch, self.else_branch

    def __call__(self, condition: Array, *captured: Array) -> Values:
        if not isinstance(condition, jax.core.Tracer):
            return _run(self.then_branch if condition.item() else self.else_branch, captured)
        # Each branch is traced once. Tracing it again for `cond` would double the time with every level of nesting.
        traced, errors = {}, []
        for side, body in ((True, self.then_branch), (False, self.else_branch)):
            try:
                traced[side] = jax.make_jaxpr(functools.partial(_run_in_jax, body, captured))()
            except ShapeError as error:
                errors.append(error)
        types = {side: [(aval.shape, aval.dtype) for aval in jaxpr.out_avals] for side, jaxpr in traced.items()}
        condition = condition.reshape(())
        if not errors:
            if types[True] != types[False]:
                raise ValueError("its branches give different shapes, and the data decides between them")
            return tuple(jax.lax.cond(condition, jaxpr_as_fun(traced[True]), jaxpr_as_fun(traced[False])))
        if not traced:
            raise errors[0]
        (side,) = traced
        if not all(is_float(dtype) for _, dtype in types[side]):
            raise errors[0]
        return tuple(jnp.where(condition == side, value, np.nan) for value in jaxpr_as_fun(traced[side])())

    def weight_axis(self, index: int, ndim: int) -> int | None:
        return _weight_axis(self.subgraphs, index - 1, ndim) if index else None


@dataclass(frozen=True)
class Scan(Op):
    """Runs `body` on each slice of its scanned inputs.

    The node's and the body's inputs are the states, the scanned tensors and the captured ones. Their outputs are the
    states, then what is stacked. A direction of 1 is backwards.
    """

    body: Graph
    num_scan_inputs: int
    num_captured: int = 0
    scan_input_axes: tuple[int, ...] = ()
    scan_input_directions: tuple[int, ...] = ()
    scan_output_axes: tuple[int, ...] = ()
    scan_output_directions: tuple[int, ...] = ()
    ranges = Measured()

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    @property
    def num_states(self) -> int:
        return len(self.body.inputs) - self.num_scan_inputs - self.num_captured

    def __call__(self, *inputs: Array) -> Values:
        count = self.num_states
        end = count + self.num_scan_inputs

        def step(states: Values, slices: Values) -> tuple[Values, Values]:
            results = _run_in_jax(self.body, (*states, *slices, *inputs[end:]))
            return results[:count], results[count:]

        scanned = tuple(
            _in_direction(jnp.moveaxis(value, _at(self.scan_input_axes, i), 0), _at(self.scan_input_directions, i))
            for i, value in enumerate(_as_jax(inputs[count:end]))
        )
        states, stacks = jax.lax.scan(step, _as_jax(inputs[:count]), scanned)
        return states + tuple(
            jnp.moveaxis(_in_direction(value, _at(self.scan_output_directions, i)), 0, _at(self.scan_output_axes, i))
            for i, value in enumerate(stacks)
        )

    def weight_axis(self, index: int, ndim: int) -> int | None:
        if index < self.num_states:
            return None
        if index >= self.num_states + self.num_scan_inputs:
            return _weight_axis(self.subgraphs, index, ndim)
        # A stack of weights, one for each step.
        axis = _weight_axis(self.subgraphs, index, ndim - 1)
        scanned_axis = _at(self.scan_input_axes, index - self.num_states) % ndim
        return axis if axis is None or axis < scanned_axis else axis + 1


@dataclass(frozen=True)
class Loop(Op):
    """Repeats `body` at most `limit` times, while its condition holds.

    The body takes the step's number, the condition, the states and what it captures. It gives the condition, the
    states, and what is stacked. The loop is unrolled if its length follows from shapes. Otherwise it can stack nothing.
    """

    body: Graph
    num_captured: int = 0
    ranges = Measured()

    @property
    def subgraphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    @property
    def num_states(self) -> int:
        return len(self.body.inputs) - 2 - self.num_captured

    def __call__(self, limit: Array = None, condition: Array = None, *inputs: Array) -> Values:
        count = self.num_states
        states, captured = inputs[:count], inputs[count:]

        def step(number: Array, going: Array, states: Values) -> tuple[Array, Values, Values]:
            going, *results = _run(self.body, (number, going, *states, *captured))
            return np.array(True) if condition is None else going, tuple(results[:count]), tuple(results[count:])

        def continues(number: Array, going: Array) -> Array:
            return going.reshape(()) if limit is None else going.reshape(()) & (number < limit.reshape(()))

        going = np.array(True) if condition is None else condition
        rows: list[Values] = []
        while not isinstance(decision := continues(np.array(len(rows)), going), jax.core.Tracer):
            if not decision:
                stacked = rows or [step(np.array(0), going, states)[2]]
                return (*states, *(namespace(*column).stack(column)[: len(rows)] for column in zip(*stacked)))
            if len(rows) == MOST_UNROLLED_STEPS:
                break
            going, states, row = step(np.array(len(rows)), going, states)
            rows.append(row)
        traced = any(isinstance(value, jax.core.Tracer) for value in (limit, going, *states, *captured))
        if len(self.body.outputs) > 1 + count or not traced:
            raise UnsupportedError(
                "a Loop that stacks its outputs, or reads only constants, must end within "
                f"{MOST_UNROLLED_STEPS:,} steps, whatever the data."
            )

        def advance(carry: Values) -> Values:
            going, states, _ = step(carry[0], carry[1], carry[2:])
            return _as_jax((carry[0] + 1, going.reshape(()), *states))

        start = _as_jax((np.array(len(rows)), going.reshape(()), *states))
        limit = None if limit is None else _as_jax([limit])[0]
        return jax.lax.while_loop(lambda carry: continues(*carry[:2]), advance, start)[2:]

    def weight_axis(self, index: int, ndim: int) -> int | None:
        return _weight_axis(self.subgraphs, index, ndim) if index >= 2 + self.num_states else None


def _run(body: Graph, inputs: Sequence[Array]) -> Values:
    results = evaluate(body, dict(zip(body.inputs, inputs, strict=True)))
    return tuple(results[name] for name in body.outputs)


def _run_in_jax(body: Graph, inputs: Sequence[Array]) -> Values:
    return _as_jax(_run(body, inputs))


def _as_jax(values: Sequence[Array]) -> Values:
    return tuple(map(to_jax, values))


def _in_direction(steps: Array, direction: int) -> Array:
    return steps[::-1] if direction == 1 else steps


def _at(values: tuple[int, ...], index: int) -> int:
    return values[index] if values else 0


def _weight_axis(bodies: Sequence[Graph], index: int, ndim: int) -> int | None:
    """The channel axis of the bodies' input, if all that read it take it as a weight."""
    axes = [
        node.op.weight_axis(position, ndim)
        for body in bodies
        if index < len(body.inputs)
        for node in body.consumers(body.inputs[index])
        for position, name in enumerate(node.inputs)
        if name == body.inputs[index]
    ]
    return axes[0] if axes and None not in axes else None
