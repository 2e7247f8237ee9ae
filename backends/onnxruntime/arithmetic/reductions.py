"""The integer kernels of average pooling and softmax. Their float sums run in the runtime's order."""

import functools
import math
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from jgraph import ops
from jgraph.backends.integer.rounding import ExactDequantize, divide, sum_in_order, to_codes
from jgraph.backends.integer.tables import look_up
from jgraph.backends.xla.slices import shifted_slices
from jgraph.numerics.arrays import Array, divide_exactly


@dataclass(frozen=True, kw_only=True)
class CodeGlobalAveragePool(ops.GlobalAveragePool):
    """QLinearGlobalAveragePool."""

    def __call__(self, x: Array, x_scale: Array, x_zero_point: Array, scale: Array, zero_point: Array) -> Array:  # type: ignore[override]
        axes = self.spatial_axes(x.ndim)
        count = math.prod(x.shape[axis] for axis in axes)
        sums = jnp.sum(x, axes, np.int32, keepdims=True) - count * x_zero_point.astype(np.int32)
        return to_codes(sums.astype(np.float32) * divide(x_scale, scale * np.float32(count)), zero_point)


@dataclass(frozen=True)
class CodeAveragePool(ops.AveragePool):
    """QLinearAveragePool, with channels last."""

    def __call__(self, x: Array, x_scale: Array, x_zero_point: Array, scale: Array, zero_point: Array) -> Array:  # type: ignore[override]
        window = self.window(x.shape, self.kernel_shape)
        if window.kernel == x.shape[1:-1] and not any(map(any, window.padding)):
            return CodeGlobalAveragePool(layout=self.layout)(x, x_scale, x_zero_point, scale, zero_point)
        window = replace(window, padding=tuple(self.full_padding(x.shape, window)))
        total = functools.reduce(jnp.add, shifted_slices(ExactDequantize()(x, x_scale, x_zero_point), window))
        counts = np.float32(math.prod(window.kernel)) if self.count_include_pad else self.counts(x.shape)
        codes = divide(divide(total, counts), scale) + zero_point.astype(np.float32)
        return to_codes(codes, jnp.zeros_like(zero_point))


@dataclass(frozen=True)
class CodeSoftmax(ops.Softmax):
    """QLinearSoftmax. Its table depends on the axis's length, so the scales are attributes."""

    x_scale: float = 1.0
    scale: float = 1.0

    def __call__(self, x: Array, zero_point: Array) -> Array:  # type: ignore[override]
        # The exponentials are as large as they can be without their sum overflowing.
        share = np.finfo(np.float32).max / np.float32(x.shape[self.axis])
        headroom = (float(np.float32(math.log(share))) - 5) / self.x_scale
        table = np.exp((np.arange(-255, 1) + headroom) * self.x_scale).astype(np.float32)
        x = x.astype(np.int32)
        powers = look_up(table, x - x.max(self.axis, keepdims=True) + 255)
        total = sum_in_order(powers, self.axis)
        whole = jnp.asarray(np.floor(np.float32(1) / np.float32(self.scale)))
        with jax.enable_x64(True):
            powers, whole, total = (value.astype(np.float64) for value in (powers, whole, total))
            steps = jnp.rint(divide_exactly(powers * whole, total)).astype(np.float32)
        return to_codes(steps, zero_point)
