"""Recognises the body of a scan as an LSTM, a GRU or a plain recurrent cell, however its gates are grouped."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jgraph import ops
from jgraph.frontends.jaxpr.emitter import Emitter, Value
from jgraph.passes.recover.matcher import DEPTH, Pattern

LSTM_CELL: Pattern = (ops.Add, (ops.Mul, (ops.Sigmoid, "f"), "c"), (ops.Mul, (ops.Sigmoid, "i"), (ops.Tanh, "g")))
LSTM_HIDDEN: Pattern = (ops.Mul, (ops.Sigmoid, "o"), (ops.Tanh, "new c"))
GRU_HIDDEN: Pattern = (
    ops.Add,
    (ops.Mul, (ops.Sub, 1, (ops.Sigmoid, "z")), (ops.Tanh, (ops.Add, "n", (ops.Mul, (ops.Sigmoid, "r"), "gated")))),
    (ops.Mul, (ops.Sigmoid, "z"), "h"),
)

# An affine function: the matrix that multiplies each of its arguments, and its bias under "".
Affine = dict[str, Value]


@dataclass(frozen=True)
class Step:
    """One translated step of a scan: its states before, its inputs, its states after, and what is stacked."""

    befores: list[Any]
    slices: list[Any]
    afters: list[Any]
    stacked: list[Any]


def recognise(e: Emitter, step: Step, states: list[Any], sequences: list[Any], backwards: bool) -> list[Any] | None:
    """The scan's results from one recurrent op, if its step is that op's."""
    inputs = [pair for pair in zip(step.slices, sequences) if pair[0]]
    carried = {before.name: index for index, before in enumerate(step.befores) if before}
    ends = [step.afters[index] for index in carried.values()] + [x for x in step.stacked if x]
    if len(inputs) != 1 or not all(x and x.ndim == 2 and x.stored == x.shape for x in (inputs[0][0], *ends)):
        return None
    x, sequence = inputs[0]
    afters = {name: step.afters[index].name for name, index in carried.items()}
    for kind, order, gates in _candidates(e, afters):
        h = step.befores[carried[order[0]]]
        weights = _weights(e, gates, x, h)
        if weights is None or any(y and y.name != afters[h.name] for y in step.stacked):
            continue
        starts = [e.full(e.reshape(states[carried[name]], (1, *h.shape))) for name in order]
        op = kind(h.shape[1], "reverse" if backwards else "forward")
        steps, *lasts = e.emit_all(op, e.full(sequence), *weights, None, *starts)
        finals = {carried[name]: e.reshape(Value.of(last, (1, *h.shape)), h.shape) for name, last in zip(order, lasts)}
        length = sequence.shape[0]
        every = e.reshape(Value.of(steps, (length, 1, *h.shape)), (length, *h.shape))
        return [finals.get(index) for index in range(len(states))] + [y and every for y in step.stacked]
    return None


def _candidates(e: Emitter, afters: dict[str, str]) -> Iterator[tuple[Any, list[str], list[tuple[str, str]]]]:
    """Each op that fits, its states in order, and for each gate the tensors that it sums (one may be "")."""
    m, names = e.matcher, list(afters)
    for h, c in (names, names[::-1]) if len(names) == 2 else ():
        for cell in m.matches(afters[c], LSTM_CELL, {"c": c}):
            for found in m.matches(afters[h], LSTM_HIDDEN, {**cell, "new c": afters[c]}):
                yield ops.LSTM, [h, c], [(found[gate], "") for gate in "iofg"]
    for h in names if len(names) == 1 else ():
        for found in m.matches(afters[h], GRU_HIDDEN, {"h": h}):
            gates = [(found["z"], ""), (found["r"], ""), (found["n"], found["gated"])]
            yield functools.partial(ops.GRU, linear_before_reset=True), [h], gates
        for found in m.matches(afters[h], (ops.Tanh, "sum"), {}):
            yield ops.RNN, [h], [(found["sum"], "")]


def _weights(e: Emitter, gates: list[tuple[str, str]], x: Value, h: Value) -> list[str] | None:
    """The op's input weights, recurrent weights and biases."""
    width, zero = h.shape[1], e.constant(0, e.dtype(h))
    rows = []
    for plain, gated in gates:
        first = _affine(e, plain, {x.name, h.name}, DEPTH)
        second = _affine(e, gated, {h.name}, DEPTH) if gated else {}
        if first is None or second is None or (gated and h.name in first):
            return None
        matrices = first.get(x.name), (second or first).get(h.name)
        if not all(matrix and matrix.shape[1] == width for matrix in matrices):
            return None
        rows.append((*matrices, *(replace(part.get("", zero), shape=(1, width)) for part in (first, second))))
    w, r, w_bias, r_bias = (e.concat(column, 1) for column in zip(*rows))
    w, r = (e.reshape(e.transpose(matrix, (1, 0)), (1, *matrix.shape[::-1])) for matrix in (w, r))
    return [e.full(w), e.full(r), e.full(e.concat([w_bias, r_bias], 1))]


def _affine(e: Emitter, tensor: str, arguments: set[str], depth: int) -> Affine | None:
    m = e.matcher
    node, shape = m.producer(tensor), m.shape(tensor)
    if m.is_constant(tensor):
        return {"": Value(tensor, (1, *shape[-1:]) if shape else (1, 1), shape)} if np.prod(shape[:-1]) == 1 else None
    if node is None or not depth:
        return None
    if isinstance(node.op, ops.MatMul) and m.is_constant(node.inputs[1]) and len(m.shape(node.inputs[1])) == 2:
        joined = m.producer(node.inputs[0], ops.Concat)
        names = joined.inputs if joined and joined.op.axis == 1 else node.inputs[:1]
        if not arguments.issuperset(names) or len(set(names)) < len(names):
            return None
        matrix, edges = (
            Value.of(node.inputs[1], m.shape(node.inputs[1])),
            np.cumsum([0, *(m.shape(n)[1] for n in names)]).tolist(),
        )
        return {name: e.slice(matrix, {0: (start, end, 1)}) for name, start, end in zip(names, edges, edges[1:])}
    if isinstance(node.op, ops.Add):
        a, b = (_affine(e, name, arguments, depth - 1) for name in node.inputs)
        if a is None or b is None:
            return None
        return a | b | {key: e.apply(ops.Add(), a[key], b[key]) for key in a.keys() & b.keys()}
    start = _first_column(e, node, tensor)
    whole = None if start is None else _affine(e, node.inputs[0], arguments, depth - 1)
    if start is None or whole is None:
        return None
    columns = {1: (start, start + shape[1], 1)}
    return {key: part if part.shape[1] == 1 else e.slice(part, columns) for key, part in whole.items()}


def _first_column(e: Emitter, node: Any, tensor: str) -> int | None:
    """Where a tensor begins in the node's input, if it is a run of that matrix's columns."""
    m = e.matcher
    if isinstance(node.op, ops.Split) and node.op.axis == 1:
        return sum(m.shape(name)[1] for name in node.outputs[: node.outputs.index(tensor)])
    if (
        isinstance(node.op, ops.Slice)
        and m.scalar(node.inputs[3]) == 1
        and (not node.input(4) or m.scalar(node.inputs[4]) == 1)
    ):
        start = m.scalar(node.inputs[1])
        return None if start is None else int(start)
    return None
