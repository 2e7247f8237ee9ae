"""The transpose of a convolution with channels last, one phase of the stride at a time.

XLA would put zeros between the values and convolve those too, in a slow loop. Here each of the stride's phases is a
small plain convolution, and their results are interleaved.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jgraph import ops
from jgraph.backends.xla.slices import shifted_slices, weighted_sum
from jgraph.numerics.arrays import Array
from jgraph.ops.windows import Window


def spread_back(y: Array, weight: Array, window: Window, shape: tuple[int, ...]) -> Array:
    """Spreads each value of `y` over its window in an array of this shape.

    `weight` is [..., channels of the result, channels of `y`], or [..., 1, channels] for a depthwise convolution.
    """
    rank = len(window.kernel)
    strides = window.strides
    # Each kernel axis is filled up to whole strides, and split into (tap, phase).
    taps = tuple(math.ceil(size / stride) for size, stride in zip(window.kernel, strides))
    filled = [(0, count * stride - size) for count, stride, size in zip(taps, strides, window.kernel)]
    weight = jnp.pad(weight, [*filled, (0, 0), (0, 0)]).reshape(*_interleaved(taps, strides), *weight.shape[-2:])
    tap_axes, phase_axes = tuple(range(0, 2 * rank, 2)), tuple(range(1, 2 * rank, 2))
    weight = jnp.flip(weight, tap_axes)
    plain = ops.Conv(layout="channels_last", pads=tuple(count - 1 for count in taps) * 2)
    full = plain.window(y.shape, taps)
    if weight.shape[-2] == shape[-1]:
        matrices = weight.transpose(*tap_axes, -1, *phase_axes, -2).reshape(*taps, y.shape[-1], -1)
        # XLA's fast convolution takes no output that is larger than its input, so the padding comes first.
        padded = jax.lax.optimization_barrier(jnp.pad(y, [(0, 0), *full.padding, (0, 0)]))
        phases = (
            ops.Conv(layout="channels_last")
            .convolve(padded, matrices)
            .reshape(len(y), *full.output, *strides, shape[-1])
        )
        x = phases.transpose(0, *_interleaved(range(1, rank + 1), range(rank + 1, 2 * rank + 1)), -1)
    else:
        spread = (len(y), *_interleaved(full.output, strides), shape[-1])
        axes = (0, *(axis + 1 for axis in tap_axes), 2 * rank + 1)
        parts = [jax.lax.broadcast_in_dim(part, spread, axes) for part in shifted_slices(y, full)]
        rows = weight.transpose(*tap_axes, *phase_axes, -2, -1).reshape(math.prod(taps), *strides, shape[-1])
        x = weighted_sum(parts, rows, (*(axis + 1 for axis in phase_axes), 2 * rank + 1))
    sizes = [count * stride for count, stride in zip(full.output, strides)]
    x = (jax.lax.optimization_barrier(x) if max(strides) > 1 else x).reshape(len(y), *sizes, shape[-1])
    margins = [
        (-before, wanted + before - size, 0) for (before, _), wanted, size in zip(window.padding, shape[1:], sizes)
    ]
    return jax.lax.pad(x, x.dtype.type(0), [(0, 0, 0), *margins, (0, 0, 0)])


@dataclass(frozen=True, kw_only=True)
class PhasedConvTranspose(ops.ConvTranspose):
    """A transposed convolution with one group and no dilation."""

    def __call__(self, x: Array, weight: Array, bias: Array = None) -> Array:
        window = self.window(x.shape, weight.shape[:-2])
        return self.add_bias(spread_back(x, weight, window, (len(x), *window.output, weight.shape[-2])), bias)


def _interleaved(first: Array, second: Array) -> list[int]:
    return [value for pair in zip(first, second) for value in pair]
