"""The two transposes of a convolution with channels last, written as plain convolutions.

JAX's own reorder the axes, and inside a loop XLA runs such a convolution up to 50 times slower. With a stride, they
also put zeros between the values and convolve those too.
"""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jgraph import ops
from jgraph.backends.xla.slices import padded, shifted_slices, weighted_sum
from jgraph.numerics.arrays import Array
from jgraph.ops.windows import Window


def spread_back(
    y: Array, weight: Array, window: Window, shape: tuple[int, ...], kernel: type[ops.Conv] = ops.Conv
) -> Array:
    """Spreads each value of `y` over its window in an array of this shape. It takes strides or dilations, not both.

    Each phase of the stride is a small convolution by `kernel`, and their results are interleaved.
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
    reach = (np.array(taps) - 1) * window.dilations
    # Strides that lie wholly in the padding are not computed.
    before = np.array(window.padding)[:, 0]
    skipped = np.clip(before // strides, 0, reach)
    after = np.clip(-(-(before + shape[1:-1]) // strides) - y.shape[1:-1], 0, reach)
    plain = kernel(
        layout="channels_last", dilations=window.dilations, pads=(*(reach - skipped).tolist(), *after.tolist())
    )
    full = plain.window(y.shape, taps)
    if weight.shape[-2] == shape[-1]:
        matrices = weight.transpose(*tap_axes, -1, *phase_axes, -2).reshape(*taps, y.shape[-1], -1)
        if np.greater(full.output, y.shape[1:-1]).any():
            # XLA's fast convolution takes no output that is larger than its input, so the padding comes first.
            y, plain = padded(y, full), replace(plain, pads=())
        phases = plain(y, matrices).reshape(len(y), *full.output, *strides, shape[-1])
        x = phases.transpose(0, *_interleaved(range(1, rank + 1), range(rank + 1, 2 * rank + 1)), -1)
    else:
        spread = (len(y), *_interleaved(full.output, strides), shape[-1])
        axes = (0, *(axis + 1 for axis in tap_axes), 2 * rank + 1)
        parts = [jax.lax.broadcast_in_dim(part, spread, axes) for part in shifted_slices(y, full)]
        rows = weight.transpose(*tap_axes, *phase_axes, -2, -1).reshape(math.prod(taps), *strides, shape[-1])
        x = weighted_sum(parts, rows, (*(axis + 1 for axis in phase_axes), 2 * rank + 1))
    sizes = [count * stride for count, stride in zip(full.output, strides)]
    x = (jax.lax.optimization_barrier(x) if max(strides) > 1 else x).reshape(len(y), *sizes, shape[-1])
    extra = (before - skipped * strides).tolist()
    margins = [(-first, wanted + first - size, 0) for first, wanted, size in zip(extra, shape[1:], sizes)]
    return jax.lax.pad(x, x.dtype.type(0), [(0, 0, 0), *margins, (0, 0, 0)])


def weight_gradient(y: Array, x: Array, window: Window) -> Array:
    """The sums of `y` times the inputs under each tap, as [..., channels of `x`, channels of `y`].

    That is a convolution in which samples and channels change places.
    """
    # The padding ends with the last window, or else there would be more results than taps.
    before = np.array(window.padding)[:, 0]
    ends = (np.array(window.output) - 1) * window.strides + (np.array(window.kernel) - 1) * window.dilations + 1
    after = ends - before - x.shape[1:-1]
    swapped = jax.lax.conv_general_dilated(
        jnp.swapaxes(x, 0, -1),
        jnp.moveaxis(y, 0, -2),
        window.dilations,
        list(zip(before.tolist(), after.tolist())),
        rhs_dilation=window.strides,
        dimension_numbers=_channels_last(x.ndim),
    )
    return jnp.moveaxis(swapped, 0, -2)


def _channels_last(ndim: int) -> jax.lax.ConvDimensionNumbers:
    data = (0, ndim - 1, *range(1, ndim - 1))
    return jax.lax.ConvDimensionNumbers(data, (ndim - 1, ndim - 2, *range(ndim - 2)), data)


def _interleaved(first: Array, second: Array) -> list[int]:
    return [value for pair in zip(first, second) for value in pair]
