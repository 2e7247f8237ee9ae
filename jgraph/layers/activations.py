"""Activations and other functions of one tensor."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jgraph import ops
from jgraph.frontends.layer import Layer, LayerContext
from jgraph.frontends.stream_weights import filled
from jgraph.ir import Op


class Function(Layer):
    """A layer that is one op on the stream's last tensor."""

    op: ClassVar[Any]

    def add(self, site: LayerContext) -> tuple[str, ...]:
        return site.finish(self.op, site.x)


class Identity(Function):
    """Passes its input on unchanged."""

    op = ops.Identity()


class Relu(Function):
    """`max(x, 0)`."""

    op = ops.Relu()


class Relu6(Function):
    """`min(max(x, 0), 6)`."""

    op = ops.Clip(0.0, 6.0)


class Sigmoid(Function):
    """`1 / (1 + exp(-x))`."""

    op = ops.Sigmoid()


class HardSigmoid(Function):
    """`relu6(x + 3) / 6`."""

    op = ops.HardSigmoid(1 / 6, 0.5)


class Tanh(Function):
    """The hyperbolic tangent."""

    op = ops.Tanh()


class Silu(Function):
    """`x * sigmoid(x)`, also known as swish."""

    op = ops.Silu()


class HardSwish(Function):
    """`x * relu6(x + 3) / 6`."""

    op = ops.HardSwish()


class Softplus(Function):
    """`log(1 + exp(x))`."""

    op = ops.Softplus()


class Abs(Function):
    """The absolute value."""

    op = ops.Abs()


class Exp(Function):
    """The exponential function."""

    op = ops.Exp()


class Log(Function):
    """The natural logarithm."""

    op = ops.Log()


class Sqrt(Function):
    """The square root."""

    op = ops.Sqrt()


class Square(Layer):
    """`x * x`."""

    def add(self, site: LayerContext) -> tuple[str, ...]:
        return site.finish(ops.Mul(), site.x, site.x)


@dataclass(eq=False)
class Clip(Function):
    """Cuts values to the range from `min` to `max`. None is no bound."""

    min: float | None = None
    max: float | None = None

    @property
    def op(self) -> Op:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("its minimum must not exceed its maximum")
        return ops.Clip(*(None if bound is None else float(bound) for bound in (self.min, self.max)))


@dataclass(eq=False)
class LeakyRelu(Function):
    """`x` where it is positive, and `alpha * x` elsewhere."""

    alpha: float = 0.01

    @property
    def op(self) -> Op:
        return ops.LeakyRelu(float(self.alpha))


@dataclass(eq=False)
class Elu(Function):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    alpha: float = 1.0

    @property
    def op(self) -> Op:
        return ops.Elu(float(self.alpha))


@dataclass(eq=False)
class Gelu(Function):
    """`x` times the normal distribution function of `x`, or with `approximate` the tanh form of that."""

    approximate: bool = False

    @property
    def op(self) -> Op:
        return ops.Gelu("tanh" if self.approximate not in (False, "none") else "none")


@dataclass(eq=False)
class Cast(Function):
    """Converts to `dtype`, such as "float32". Floats become integers by dropping their fractions."""

    dtype: DTypeLike

    @property
    def op(self) -> Op:
        return ops.Cast(np.dtype(self.dtype).name)


@dataclass(eq=False)
class LogSoftmax(Function):
    """`x - log(sum(exp(x)))` along an axis."""

    axis: int = -1

    @property
    def op(self) -> Op:
        return ops.LogSoftmax(self.axis)


@dataclass(eq=False)
class Softmax(Layer):
    """The softmax of `beta * x`."""

    axis: int = -1
    beta: float = 1.0

    def add(self, site: LayerContext) -> tuple[str, ...]:
        x = site.x if self.beta == 1 else site.step(ops.Mul(), site.x, site.operand(self.beta))
        return site.finish(ops.Softmax(self.axis), x)


@dataclass(eq=False)
class PRelu(Layer):
    """A leaky ReLU with a learned `slope` for each channel."""

    slope: ArrayLike | None = None

    def add(self, site: LayerContext) -> tuple[str, ...]:
        slope = site.weight("slope", (site.channels,), filled(0.25), self.slope)
        return site.finish(ops.PRelu(), site.x, site.along_channels(slope))
