"""Activations and other functions of one tensor."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from jgraph import ops
from jgraph.frontends.layer import Layer, Site
from jgraph.frontends.stream_weights import filled
from jgraph.ir import Op


class Function(Layer):
    """A layer that is one op on the stream's last tensor."""

    op: ClassVar[Any]

    def add(self, site: Site) -> tuple[str, ...]:
        return site.finish(self.op, site.x)


class Identity(Function):
    op = ops.Identity()


class Relu(Function):
    op = ops.Relu()


class Relu6(Function):
    op = ops.Clip(0.0, 6.0)


class Sigmoid(Function):
    op = ops.Sigmoid()


class HardSigmoid(Function):
    """`relu6(x + 3) / 6`."""

    op = ops.HardSigmoid(1 / 6, 0.5)


class Tanh(Function):
    op = ops.Tanh()


class Silu(Function):
    op = ops.Silu()


class HardSwish(Function):
    op = ops.HardSwish()


class Softplus(Function):
    op = ops.Softplus()


class Abs(Function):
    op = ops.Abs()


class Exp(Function):
    op = ops.Exp()


class Log(Function):
    op = ops.Log()


class Sqrt(Function):
    op = ops.Sqrt()


class Square(Layer):
    def add(self, site: Site) -> tuple[str, ...]:
        return site.finish(ops.Mul(), site.x, site.x)


@dataclass(eq=False)
class Clip(Function):
    """A bounded ReLU. None is no bound."""

    min: float | None = None
    max: float | None = None

    @property
    def op(self) -> Op:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("its minimum must not exceed its maximum")
        return ops.Clip(*(None if bound is None else float(bound) for bound in (self.min, self.max)))


@dataclass(eq=False)
class LeakyRelu(Function):
    alpha: float = 0.01

    @property
    def op(self) -> Op:
        return ops.LeakyRelu(float(self.alpha))


@dataclass(eq=False)
class Elu(Function):
    alpha: float = 1.0

    @property
    def op(self) -> Op:
        return ops.Elu(float(self.alpha))


@dataclass(eq=False)
class Gelu(Function):
    """The exact form, or with `approximate` the tanh form."""

    approximate: bool = False

    @property
    def op(self) -> Op:
        return ops.Gelu("tanh" if self.approximate not in (False, "none") else "none")


@dataclass(eq=False)
class Cast(Function):
    dtype: Any

    @property
    def op(self) -> Op:
        return ops.Cast(np.dtype(self.dtype).name)


@dataclass(eq=False)
class LogSoftmax(Function):
    axis: int = -1

    @property
    def op(self) -> Op:
        return ops.LogSoftmax(self.axis)


@dataclass(eq=False)
class Softmax(Layer):
    """The softmax of `beta * x`."""

    axis: int = -1
    beta: float = 1.0

    def add(self, site: Site) -> tuple[str, ...]:
        x = site.x if self.beta == 1 else site.step(ops.Mul(), site.x, site.operand(self.beta))
        return site.finish(ops.Softmax(self.axis), x)


@dataclass(eq=False)
class PRelu(Layer):
    """A leaky ReLU with a learned `slope` for each channel."""

    slope: Any = None

    def add(self, site: Site) -> tuple[str, ...]:
        slope = site.weight("slope", (site.channels,), filled(0.25), self.slope)
        return site.finish(ops.PRelu(), site.x, site.along_channels(slope))
