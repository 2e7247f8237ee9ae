"""The integer kernels of average pooling and softmax. Their float sums run in the runtime's order."""

import functools
import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jgraph import ops
from jgraph.backends.convolution import shifted_slices
from jgraph.backends.integer.rounding import ExactDequantize, divide, to_codes
from jgraph.backends.integer.tables import look_up
from jgraph.numerics.arrays import Array


@dataclass(frozen=True, kw_only=True)
class CodeGlobalAveragePool(ops.GlobalAveragePool):
    def __call__(self, x: Array, x_scale: Array, x_zero_point: Array, scale: Array, zero_point: Array) -> Array:  # type: ignore[override]
        axes = self.spatial_axes(x.ndim)
        count = math.prod(x.shape[axis] for axis in axes)
        sums = jnp.sum(x, axes, np.int32, keepdims=True) - count * x_zero_point.astype(np.int32)
        return to_codes(sums.astype(np.float32) * divide(x_scale, scale * np.float32(count)), zero_point)


@dataclass(frozen=True)
class CodeAveragePool(ops.AveragePool):
    """With channels last."""

    def __call__(self, x: Array, x_scale: Array, x_zero_point: Array, scale: Array, zero_point: Array) -> Array:  # type: ignore[override]
        window = self.window(x.shape, self.kernel_shape)
        if window.kernel == x.shape[1:-1] and not any(map(any, window.padding)):
            return CodeGlobalAveragePool(layout=self.layout)(x, x_scale, x_zero_point, scale, zero_point)
        window = replace(window, padding=tuple(self.full_padding(x.shape, window)))
        total = functools.reduce(jnp.add, shifted_slices(ExactDequantize()(x, x_scale, x_zero_point), window))
        codes = divide(divide(total, self.counts(x.shape)), scale) + zero_point.astype(np.float32)
        return to_codes(codes, jnp.zeros_like(zero_point))


@dataclass(frozen=True)
class CodeSoftmax(ops.Softmax):
    """Its table depends on the axis's length, so the scales are attributes."""

    x_scale: float = 1.0
    scale: float = 1.0

    def __call__(self, x: Array, zero_point: Array) -> Array:  # type: ignore[override]
        # The exponentials are as large as they can be without their sum overflowing.
        headroom = max(math.log(np.finfo(np.float32).max / np.float32(x.shape[self.axis])) - 5, 0) / self.x_scale
        table = np.exp((np.arange(-255, 1) + headroom) * self.x_scale).astype(np.float32)
        x = x.astype(np.int32)
        powers = look_up(table, x - x.max(self.axis, keepdims=True) + 255)
        terms = jnp.moveaxis(powers, self.axis, 0)
        total, _ = jax.lax.scan(lambda total, term: (total + term, None), terms[0], terms[1:])
        steps = np.floor(np.float32(1) / np.float32(self.scale))
        return to_codes(divide(powers * steps, jnp.expand_dims(total, self.axis)), zero_point)
