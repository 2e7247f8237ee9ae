"""Activation functions."""

import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jgraph.ir.range_rules import Bounded, Clamped, Measured
from jgraph.numerics.arrays import Array, namespace
from jgraph.ops.base import AlongAxis, Elementwise, check_float, position_of, widen


class Relu(Elementwise):
    """`max(x, 0)`."""

    ranges = Clamped(low=0.0)

    def __call__(self, x: Array) -> Array:
        return jax.nn.relu(x)


@dataclass(frozen=True)
class Clip(Elementwise):
    """Cuts values to [min, max]; None is no bound."""

    min: float | None = None
    max: float | None = None

    @property
    def ranges(self) -> Clamped:
        return Clamped(-math.inf if self.min is None else self.min, math.inf if self.max is None else self.max)

    def __call__(self, x: Array) -> Array:
        xp = namespace(x)
        x = x if self.min is None else xp.maximum(x, _bound(self.min, x.dtype))
        return x if self.max is None else xp.minimum(x, _bound(self.max, x.dtype))


def _bound(value: float, dtype: np.dtype) -> float | np.ndarray:
    """A bound that fits the dtype. As a float, the greatest int64 is rounded up to a number that does not."""
    if not jnp.issubdtype(dtype, jnp.integer):
        return float(value)
    limits = jnp.iinfo(dtype)
    return np.array(int(min(max(value, limits.min), limits.max)), dtype)


@dataclass(frozen=True)
class LeakyRelu(Elementwise):
    """`x` where it is positive, and `alpha * x` elsewhere."""

    alpha: float = 0.01
    ranges = Measured(-5, 15)

    def __call__(self, x: Array) -> Array:
        check_float(x)
        return jnp.where(x < 0, x * self.alpha, x)


class PRelu(Elementwise):
    """`x` where it is positive, and `slope * x` elsewhere. The slope is an input that broadcasts to `x`."""

    ranges = Measured()

    def __call__(self, x: Array, slope: Array) -> Array:
        check_float(x, slope)
        return jnp.where(x < 0, x * slope, x)


@dataclass(frozen=True)
class Elu(Elementwise):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    alpha: float = 1.0
    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        check_float(x)
        return jax.nn.elu(x, self.alpha)


class Sigmoid(Elementwise):
    """`1 / (1 + exp(-x))`."""

    ranges = Bounded(0, 1)

    def __call__(self, x: Array) -> Array:
        check_float(x)
        return jax.nn.sigmoid(x)


@dataclass(frozen=True)
class HardSigmoid(Elementwise):
    """`clip(alpha * x + beta, 0, 1)`."""

    alpha: float = 0.2
    beta: float = 0.5
    ranges = Bounded(0, 1)

    def __call__(self, x: Array) -> Array:
        check_float(x)
        return jnp.clip(x * self.alpha + self.beta, 0, 1)


class Tanh(Elementwise):
    """The hyperbolic tangent."""

    ranges = Bounded(-1, 1)

    def __call__(self, x: Array) -> Array:
        check_float(x)
        return jnp.tanh(x)


class Softplus(Elementwise):
    """`log(1 + exp(x))`."""

    ranges = Measured(0, 15)

    def __call__(self, x: Array) -> Array:
        check_float(x)
        return jax.nn.softplus(x)


class Silu(Elementwise):
    """`x * sigmoid(x)`."""

    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        return x * Sigmoid()(x)


class HardSwish(Elementwise):
    """`x * clip(x / 6 + 1 / 2, 0, 1)`."""

    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        return x * HardSigmoid(1 / 6)(x)


@dataclass(frozen=True)
class Gelu(Elementwise):
    """`x` times the standard normal distribution function of `x`, exactly or with the tanh approximation."""

    approximate: Literal["none", "tanh"] = "none"
    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        check_float(x)
        if self.approximate == "tanh":
            return jax.nn.gelu(x, approximate=True)
        return x * 0.5 * (1 + jax.lax.erf(x * math.sqrt(0.5)))


@dataclass(frozen=True)
class Selu(Elementwise):
    """`gamma * elu(x, alpha)`."""

    alpha: float = 1.6732632423543772
    gamma: float = 1.0507009873554805
    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        return self.gamma * Elu(self.alpha)(x)


@dataclass(frozen=True)
class Celu(Elementwise):
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""

    alpha: float = 1.0
    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        check_float(x)
        return jax.nn.celu(x, self.alpha)


class Mish(Elementwise):
    """`x * tanh(softplus(x))`."""

    ranges = Measured()

    def __call__(self, x: Array) -> Array:
        return x * jnp.tanh(Softplus()(x))


class Softsign(Elementwise):
    """`x / (1 + abs(x))`."""

    ranges = Bounded(-1, 1)

    def __call__(self, x: Array) -> Array:
        check_float(x)
        return jax.nn.soft_sign(x)


class Softmax(AlongAxis):
    """`exp(x) / sum(exp(x))` along `axis`."""

    ranges = Bounded(0, 1)

    def __call__(self, x: Array) -> Array:
        check_float(x)
        return jax.nn.softmax(x, self.axis)


class LogSoftmax(AlongAxis):
    """`x - log(sum(exp(x)))` along `axis`."""

    ranges = Measured(-15, 0)

    def __call__(self, x: Array) -> Array:
        check_float(x)
        shifted = widen(x) - jax.lax.stop_gradient(jnp.max(widen(x), self.axis, keepdims=True))
        # The largest exponential is 1. Leaving it to log1p keeps the log of a probability near 1 from rounding to 0.
        top = shifted == 0
        rest = jnp.where(top, shifted, jnp.exp(shifted)).sum(self.axis, keepdims=True)
        return (shifted - jnp.log1p(rest + (top.sum(self.axis, rest.dtype, keepdims=True) - 1))).astype(x.dtype)


class Hardmax(AlongAxis):
    """One at the first maximum, and zero elsewhere."""

    ranges = Bounded(0, 1)

    def __call__(self, x: Array) -> Array:
        return jax.nn.one_hot(position_of("max", x, self.axis), x.shape[self.axis], dtype=x.dtype, axis=self.axis)
