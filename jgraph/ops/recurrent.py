"""Recurrent layers. Inputs are [time, batch, features]; weights and states have a leading axis of directions."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp

from jgraph.ir import Op
from jgraph.ir.range_rules import Measured
from jgraph.numerics.arrays import Array
from jgraph.ops import activations
from jgraph.ops.base import check_float

Function = Callable[[Array], Array]
State = tuple[Array, ...]

_ACTIVATIONS: dict[str, type[Op]] = {
    name.lower(): getattr(activations, name)
    for name in ("Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Elu", "Softsign", "Softplus")
}


@dataclass(frozen=True)
class Cell:
    """What one direction's step needs, besides its input."""

    weight: Array
    bias: Array
    peepholes: Array
    functions: Sequence[Function]


@dataclass(frozen=True)
class Recurrent(Op):
    """Gives the hidden state of every step, [time, directions, batch, hidden], and then each last state."""

    hidden_size: int
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    activations: tuple[str, ...] = ()
    activation_alpha: tuple[float, ...] = ()
    activation_beta: tuple[float, ...] = ()
    clip: float | None = None
    gates: ClassVar[int]
    default_activations: ClassVar[tuple[str, ...]]
    ranges = Measured(-1, 1)
    index_input = 4

    @abstractmethod
    def step(self, cell: Cell, projected: Array, state: State) -> State:
        """The next state, hidden state first, from the input times its weights plus their bias."""

    def run(self, x: Array, w: Array, r: Array, b: Array, lengths: Array, start: State, p: Array = None) -> State:
        check_float(x, w, r, b, *start)
        directions = 2 if self.direction == "bidirectional" else 1
        width = self.gates * self.hidden_size
        if x.ndim != 3 or w.shape != (directions, width, x.shape[2]) or r.shape != (*w.shape[:2], self.hidden_size):
            raise ValueError(f"it needs [time, batch, features], and weights [{directions}, {width}, features]")
        zeros = jnp.zeros((directions, x.shape[1], self.hidden_size), x.dtype)
        if any(value is not None and value.shape != zeros.shape for value in start):
            raise ValueError(f"its initial states must have shape {list(zeros.shape)}")
        b = jnp.zeros((directions, 2 * width), x.dtype) if b is None else b
        active = None if lengths is None else (jnp.arange(len(x))[:, None] < lengths)[..., None]
        functions = self.activation_ops(directions)
        count = len(self.default_activations)
        results = []
        for index in range(directions):
            cell = Cell(r[index].T, b[index, width:], p if p is None else p[index], functions[index * count :][:count])
            last, steps = jax.lax.scan(
                functools.partial(self._advance, cell),
                tuple((zeros if value is None else value)[index] for value in start),
                (x @ w[index].T + b[index, :width], active),
                reverse=index == 1 or self.direction == "reverse",
            )
            if lengths is not None:
                # As in ONNX Runtime, an empty sequence ends in zeros and not in its initial state.
                last = tuple(jnp.where(lengths[:, None] > 0, state, 0) for state in last)
            results.append((steps, *last))
        sequences, *states = zip(*results)
        return (jnp.stack(sequences, 1), *map(jnp.stack, states))

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return axis == {0: 1, 4: 0, 5: 1, 6: 1}.get(index)

    def index_bounds(self, inputs: Sequence[Array]) -> tuple[int, int]:
        return 0, inputs[0].shape[0]

    def weight_axis(self, index: int, ndim: int) -> int | None:
        return 1 if index in (1, 2) else None

    def clipped(self, x: Array) -> Array:
        return x if self.clip is None else jnp.clip(x, -self.clip, self.clip)

    def _advance(self, cell: Cell, state: State, inputs: tuple[Array, Array]) -> tuple[State, Array]:
        projected, active = inputs
        new = self.step(cell, projected, state)
        if active is None:
            return new, new[0]
        return tuple(jnp.where(active, *pair) for pair in zip(new, state)), jnp.where(active, new[0], 0)

    def activation_ops(self, directions: int) -> list[Op]:
        """The activations of each direction in turn. Each takes the next alpha and beta, if it has such a parameter."""
        given = {"alpha": list(self.activation_alpha), "beta": list(self.activation_beta)}
        functions: list[Op] = []
        for name in self.activations or self.default_activations * directions:
            if name.lower() not in _ACTIVATIONS:
                raise ValueError(f"its activation {name!r} is none of {', '.join(_ACTIVATIONS)}")
            kind = _ACTIVATIONS[name.lower()]
            functions.append(kind(**{f.name: given[f.name].pop(0) for f in fields(kind) if given[f.name]}))
        return functions


class RNN(Recurrent):
    """A plain recurrent layer: `h = f(x @ w.T + h @ r.T + b)` at each step, where `f` is tanh by default."""

    gates = 1
    default_activations = ("Tanh",)

    def __call__(self, x: Array, w: Array, r: Array, b: Array = None, lengths: Array = None, h: Array = None) -> State:
        return self.run(x, w, r, b, lengths, (h,))

    def step(self, cell: Cell, projected: Array, state: State) -> State:
        return (cell.functions[0](self.clipped(projected + state[0] @ cell.weight + cell.bias)),)


@dataclass(frozen=True)
class GRU(Recurrent):
    """A gated recurrent unit. Its weights stack the gates in the order update, reset, hidden."""

    linear_before_reset: bool = False
    gates = 3
    default_activations = ("Sigmoid", "Tanh")

    def __call__(self, x: Array, w: Array, r: Array, b: Array = None, lengths: Array = None, h: Array = None) -> State:
        return self.run(x, w, r, b, lengths, (h,))

    def step(self, cell: Cell, projected: Array, state: State) -> State:
        (h,) = state
        gate, squash = cell.functions
        cut = 2 * self.hidden_size
        gates = gate(self.clipped(projected[:, :cut] + h @ cell.weight[:, :cut] + cell.bias[:cut]))
        update, reset = jnp.split(gates, 2, -1)
        if self.linear_before_reset:
            recurrent = reset * (h @ cell.weight[:, cut:] + cell.bias[cut:])
        else:
            recurrent = (reset * h) @ cell.weight[:, cut:] + cell.bias[cut:]
        return ((1 - update) * squash(self.clipped(projected[:, cut:] + recurrent)) + update * h,)


@dataclass(frozen=True)
class LSTM(Recurrent):
    """A long short-term memory layer. Its weights stack the gates in the order input, output, forget, cell."""

    input_forget: bool = False
    gates = 4
    default_activations = ("Sigmoid", "Tanh", "Tanh")

    def __call__(
        self,
        x: Array,
        w: Array,
        r: Array,
        b: Array = None,
        lengths: Array = None,
        h: Array = None,
        c: Array = None,
        peepholes: Array = None,
    ) -> State:
        return self.run(x, w, r, b, lengths, (h, c), peepholes)

    def step(self, cell: Cell, projected: Array, state: State) -> State:
        h, c = state
        gate, squash, squash_cell = cell.functions
        i, o, f, candidate = jnp.split(projected + h @ cell.weight + cell.bias, 4, -1)

        def opened(x: Array, index: int, c: Array) -> Array:
            return gate(self.clipped(x if cell.peepholes is None else x + cell.peepholes.reshape(3, -1)[index] * c))

        i = opened(i, 0, c)
        c = (1 - i if self.input_forget else opened(f, 2, c)) * c + i * squash(self.clipped(candidate))
        return opened(o, 1, c) * squash_cell(c), c
