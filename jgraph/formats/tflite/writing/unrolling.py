"""Unrolls recurrent layers and loops, and inlines branches, so that a file is one straight line of operators.

LiteRT's fused LSTM keeps its state from one call to the next, and neither XNNPACK nor an NPU takes its control flow.
Unrolled steps share their weights, so a file grows only by the list of its operators.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jgraph import ops
from jgraph.errors import ShapeError
from jgraph.formats.tflite.writing.expansion import Expansion, Operand, Rule
from jgraph.ir import Graph, Node, Op
from jgraph.ir.inference import infer
from jgraph.ir.range_rules import SameAsInput
from jgraph.numerics.arrays import is_float
from jgraph.ops.control import MOST_UNROLLED_STEPS
from jgraph.ops.recurrent import Recurrent

Add, Sub, Mul = ops.Add(), ops.Sub(), ops.Mul()


class _Direction:
    """One direction of a recurrent layer."""

    def __init__(self, e: Expansion, op: Recurrent, index: int) -> None:
        self.e = e
        self.op = op
        self.index = index
        count = len(op.default_activations)
        self.functions = op.activation_ops(_direction_count(op))[index * count : (index + 1) * count]
        self._recurrent_weights: dict[tuple[int, int], str] = {}

    def run(self) -> tuple[list[str], list[str]]:
        """The hidden state of every step, and the last states."""
        e, op = self.e, self.op
        x, lengths, size = e.node.inputs[0], e.node.input(4), op.hidden_size
        steps, _, features = e.shape(x)
        bias = self._input_bias() if e.node.input(3) else None
        projected = e(ops.Gemm(transB=True), e.reshape(x, (-1, features)), self._rows(1, 0, op.gates), bias)
        projected = e.reshape(projected, (steps, -1, op.gates * size))
        names = (e.node.input(5), e.node.input(6))[: 2 if isinstance(op, ops.LSTM) else 1]
        state = [self._initial_state(name) for name in names]
        backwards = self.index == 1 or op.direction == "reverse"
        outputs = {}
        for step in range(steps)[:: -1 if backwards else 1]:
            new = self._step(e.reshape(e.slice(projected, 0, step, step + 1), (-1, op.gates * size)), *state)
            outputs[step] = new[0]
            if lengths:
                active = e(ops.Unsqueeze((1,)), e(ops.Greater(), lengths, step))
                outputs[step] = e(ops.Where(), active, new[0], 0)
                new = [e(ops.Where(), active, *pair) for pair in zip(new, state)]
            state = new
        return [outputs[step] for step in sorted(outputs)], state

    def _initial_state(self, name: str) -> str:
        """This direction's first state. One that repeats a number is a single row, which serves any batch."""
        e, source = self.e, name
        while (producer := e.builder.producer(source)) and isinstance(producer.op.ranges, SameAsInput):
            source = producer.inputs[0]
        value = e.value(source) if name else np.zeros(1, np.float32)
        if value is None or value.min() != value.max():
            return e(ops.Gather(), name, np.array(self.index))
        return e(ops.Identity(), np.full((1, self.op.hidden_size), value.min()))

    def _step(self, projected: str, h: str, c: str = "") -> list[str]:
        e, op = self.e, self.op
        if isinstance(op, ops.LSTM):
            return self._lstm_step(op, e(Add, projected, self._recur(h, 0, 4)), c)
        if not isinstance(op, ops.GRU):
            return [self._apply(0, e(Add, projected, self._recur(h, 0, 1)))]
        gates = self._apply(0, e(Add, self._gates(projected, 0, 2), self._recur(h, 0, 2)))
        update, reset = self._gates(gates, 0, 1), self._gates(gates, 1, 2)
        if op.linear_before_reset:
            bias = self._gates(self._bias(), 5, 6) if e.node.input(3) else None
            recurrent = e(Mul, reset, self._recur(h, 2, 3, bias))
        else:
            recurrent = self._recur(e(Mul, reset, h), 2, 3)
        candidate = self._apply(1, e(Add, self._gates(projected, 2, 3), recurrent))
        return [e(Add, candidate, e(Mul, update, e(Sub, h, candidate)))]

    def _lstm_step(self, op: ops.LSTM, gates: str, c: str) -> list[str]:
        e = self.e

        def opened(gate: int, c: str) -> str:
            x = self._gates(gates, gate, gate + 1)
            if peepholes := e.node.input(7):
                x = e(Add, x, e(Mul, c, self._gates(e(ops.Gather(), peepholes, np.array(self.index)), gate, gate + 1)))
            return self._apply(0, x)

        admit = opened(0, c)
        keep = e(Sub, 1, admit) if op.input_forget else opened(2, c)
        c = e(Add, e(Mul, keep, c), e(Mul, admit, self._apply(1, self._gates(gates, 3, 4))))
        return [e(Mul, opened(1, c), e(self.functions[2], c)), c]

    def _apply(self, function: int, x: str) -> str:
        if self.op.clip is not None:
            x = self.e(ops.Clip(-self.op.clip, self.op.clip), x)
        return self.e(self.functions[function], x)

    def _gates(self, x: str, first: int, end: int) -> str:
        return self.e.slice(x, -1, first * self.op.hidden_size, end * self.op.hidden_size)

    def _recur(self, h: str, first: int, end: int, bias: str | None = None) -> str:
        """The hidden state times the recurrent weights of some gates."""
        if (first, end) not in self._recurrent_weights:
            self._recurrent_weights[first, end] = self._rows(2, first, end)
        return self.e(ops.Gemm(transB=True), h, self._recurrent_weights[first, end], bias)

    def _bias(self) -> str:
        return self.e(ops.Gather(), self.e.node.inputs[3], np.array(self.index))

    def _input_bias(self) -> str:
        """Both biases at once, but for the part that a GRU's reset gate multiplies."""
        e, op = self.e, self.op
        recurrent = self._gates(self._bias(), op.gates, 2 * op.gates)
        if isinstance(op, ops.GRU) and op.linear_before_reset:
            recurrent = e(Mul, recurrent, np.repeat(np.array([1, 1, 0], np.float32), op.hidden_size))
        return e(Add, self._gates(self._bias(), 0, op.gates), recurrent)

    def _rows(self, index: int, first: int, end: int) -> str:
        """This direction's weights for some gates. Quantized ones stay codes."""
        e, size = self.e, self.op.hidden_size

        def cut(x: str) -> str:
            return e.slice(e(ops.Gather(), x, np.array(self.index)), 0, first * size, end * size)

        source = e.builder.producer(e.node.inputs[index])
        if not source or not isinstance(source.op, ops.Dequantize) or source.op.axis % 3 == 0:
            return cut(e.node.inputs[index])
        codes, *parameters = source.inputs
        if source.op.block_size:
            parameters = [cut(name) for name in parameters]
        elif source.op.axis % 3 == 1 and e.descriptor(parameters[0]).size > 1:
            parameters = [e.slice(name, 0, first * size, end * size) for name in parameters]
        return e(replace(source.op, axis=source.op.axis % 3 - 1), cut(codes), *parameters)


def _direction_count(op: Recurrent) -> int:
    return 2 if op.direction == "bidirectional" else 1


def _stack(e: Expansion, tensors: Sequence[str], axis: int) -> str:
    wide = [e(ops.Unsqueeze((axis,)), tensor) for tensor in tensors]
    return wide[0] if len(wide) == 1 else e(ops.Concat(axis), *wide)


def _recurrent(e: Expansion, op: Recurrent, x: str, *others: str) -> bool | None:
    if not 0 < e.shape(x)[0] <= MOST_UNROLLED_STEPS or e.descriptor(x).dynamic[0]:
        return None
    directions = [_Direction(e, op, index).run() for index in range(_direction_count(op))]
    sequences = _stack(e, [_stack(e, steps, 0) for steps, _ in directions], 1)
    states = [_stack(e, each, 0) for each in zip(*(last for _, last in directions))]
    return e.finish_with([sequences, *states])


def _inline(e: Expansion, body: Graph, inputs: Sequence[str]) -> list[str]:
    """Adds a subgraph's nodes on these inputs, and returns its outputs."""
    names = {"": ""}
    for own, given in zip(body.inputs, inputs, strict=True):
        source = e.builder.producer(given)
        # A Dequantize outside must not join an op inside to form an integer operator that nobody planned.
        holds_codes = source and isinstance(source.op, ops.Dequantize) and e.value(source.inputs[0]) is None
        names[own] = e(ops.Identity(), given) if holds_codes else given
    for own, value in body.constants.items():
        names[own] = e.builder.constant(value, e.fresh(own))
    for node in body.nodes:
        names |= {own: e.fresh(own) for own in node.outputs}
        inputs, outputs = (tuple(names[name] for name in each) for each in (node.inputs, node.outputs))
        e.add(Node(e.fresh(node.name), node.op, inputs, outputs))
    return [names[own] for own in body.outputs]


def _branch(e: Expansion, op: ops.If, condition: str, *captured: str) -> bool | None:
    if (decided := e.value(condition)) is not None:
        return e.finish_with(_inline(e, op.then_branch if decided.item() else op.else_branch, captured))
    # The data decides, so both branches run and the result is picked. One that does not fit these shapes gives NaN.
    results: list[list[str] | None] = []
    for body in op.subgraphs:
        try:
            infer(body, {own: e.builder.examples[given] for own, given in zip(body.inputs, captured)})
        except ShapeError:
            results.append(None)
        else:
            results.append(_inline(e, body, captured))
    fitting = results[0] or results[1]
    if not fitting or (None in results and not all(is_float(e.descriptor(name).dtype) for name in fitting)):
        return None
    missing: list[Operand] = [np.nan] * len(fitting)
    choices = zip(*(result or missing for result in results))
    return e.finish_with([e(ops.Where(), e.reshape(condition, ()), *choice) for choice in choices])


def _scan(e: Expansion, op: ops.Scan, *inputs: str) -> bool | None:
    count, end = op.num_states, op.num_states + op.num_scan_inputs
    states, scanned, captured = list(inputs[:count]), inputs[count:end], inputs[end:]
    axes = op.scan_input_axes or (0,) * len(scanned)
    backwards = op.scan_input_directions or (0,) * len(scanned)
    length = e.shape(scanned[0])[axes[0]]
    if not 0 < length <= MOST_UNROLLED_STEPS or e.descriptor(scanned[0]).dynamic[axes[0]]:
        return None
    rows = []
    for step in range(length):
        places = [np.array(length - 1 - step if reverse else step) for reverse in backwards]
        slices = [e(ops.Gather(axis), x, place) for x, axis, place in zip(scanned, axes, places)]
        results = _inline(e, op.body, [*states, *slices, *captured])
        states = results[:count]
        rows.append(results[count:])
    columns = list(zip(*rows))
    output_axes = op.scan_output_axes or (0,) * len(columns)
    reversals = op.scan_output_directions or (0,) * len(columns)
    stacks = [_stack(e, c[::-1] if reverse else c, axis) for c, axis, reverse in zip(columns, output_axes, reversals)]
    return e.finish_with([*states, *stacks])


def _loop(e: Expansion, op: ops.Loop, limit: str = "", condition: str = "", *inputs: str) -> bool | None:
    """Unrolls a loop whose length does not depend on the data."""
    states, captured = list(inputs[: op.num_states]), inputs[op.num_states :]
    most = e.value(limit) if limit else np.array(MOST_UNROLLED_STEPS + 1)
    going = condition or e(ops.Identity(), np.array(True))
    rows: list[list[str]] = []
    while most is not None and (decided := e.value(going)) is not None and len(rows) <= MOST_UNROLLED_STEPS:
        if len(rows) >= most.item() or not decided.item():
            stacks = [_stack(e, column, 0) for column in zip(*rows)]
            return e.finish_with([*states, *stacks]) if len(states) + len(stacks) >= len(e.node.outputs) else None
        number = e(ops.Identity(), np.array(len(rows), np.int64))
        next_going, *results = _inline(e, op.body, [number, going, *states, *captured])
        going = next_going if condition else going
        states = results[: op.num_states]
        rows.append(results[op.num_states :])
    return None


RULES: dict[type[Op], Rule] = {
    **dict.fromkeys((ops.RNN, ops.GRU, ops.LSTM), _recurrent),
    ops.Scan: _scan,
    ops.Loop: _loop,
    ops.If: _branch,
}
