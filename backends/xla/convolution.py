"""Convolutions with channels last, in the forms that XLA runs fastest on a CPU.

They take floats, or int8 inputs and weights, which they accumulate exactly in int32.
"""

import functools
import math
from abc import abstractmethod
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jgraph import ops
from jgraph.backends.xla.patches import patches
from jgraph.backends.xla.slices import shifted_slices, weighted_sum
from jgraph.backends.xla.transposed import spread_back, weight_gradient
from jgraph.numerics.arrays import Array, is_float

# Weights beyond this leave no room for inputs in a core's first cache. Blocks of channels keep theirs in registers.
MOST_CACHED_WEIGHTS = 10_000
CHANNEL_BLOCK = 32


def accumulator(dtype: np.dtype) -> np.dtype:
    """The dtype in which products of this one are summed."""
    return np.dtype(jnp.promote_types(dtype, np.float32) if is_float(dtype) else np.int32)


def product(x: Array, weight: Array) -> Array:
    """The last axis of `x` times a matrix."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return jax.lax.dot(rows, weight, preferred_element_type=accumulator(x.dtype)).reshape(
        *x.shape[:-1], weight.shape[1]
    )


def signed(codes: Array) -> Array:
    """int8 codes as they are, and uint8 codes less 128."""
    return codes if codes.dtype == np.int8 else (codes ^ np.uint8(128)).astype(np.int8)


@dataclass(frozen=True, kw_only=True)
class ConvKernel(ops.Conv):
    """A way to compute a convolution with channels last."""

    def __call__(self, x: Array, weight: Array, bias: Array = None) -> Array:
        y = _convolve(self, x, weight) if self._spreads_back(x, weight) else self.accumulate(x, weight)
        y = y if bias is None else y + jax.lax.broadcast(bias.astype(y.dtype), y.shape[:-1])
        return y.astype(x.dtype) if is_float(x.dtype) else y

    @abstractmethod
    def accumulate(self, x: Array, weight: Array, fill: Array = 0) -> Array:
        """The sums of products, with `fill` in the padding."""

    def _spreads_back(self, x: Array, weight: Array) -> bool:
        """Whether `spread_back` can give the input's gradient, and faster than differentiating the kernel would."""
        is_plain_product = {*weight.shape[:-2], *self.strides} == {1}
        has_one_kind_of_step = set(self.strides) <= {1} or set(self.dilations) <= {1}
        is_dense_or_depthwise = self.group == 1 or self.group == x.shape[-1] == weight.shape[-1]
        return is_float(x.dtype) and is_dense_or_depthwise and has_one_kind_of_step and not is_plain_product


@dataclass(frozen=True, kw_only=True)
class DepthwiseConv(ConvKernel):
    """One input channel per group: a weighted sum of shifted slices."""

    def accumulate(self, x: Array, weight: Array, fill: Array = 0) -> Array:
        window = self.window(x.shape, weight.shape[:-2])
        channels = weight.shape[-1]
        x = x if channels == self.group else jnp.repeat(x, channels // self.group, axis=-1)
        weight = weight.astype(accumulator(x.dtype))
        if weight.size <= MOST_CACHED_WEIGHTS or channels % CHANNEL_BLOCK:
            return weighted_sum(shifted_slices(x, window, fill), weight.reshape(-1, channels), (x.ndim - 1,))
        blocks = (channels // CHANNEL_BLOCK, CHANNEL_BLOCK)
        slices = shifted_slices(jnp.moveaxis(x.reshape(*x.shape[:-1], *blocks), -2, 1), window, fill, first_axis=2)
        y = jax.lax.optimization_barrier(weighted_sum(slices, weight.reshape(-1, *blocks), (1, x.ndim)))
        return jnp.moveaxis(y, 1, -2).reshape(len(x), *window.output, channels)


@dataclass(frozen=True, kw_only=True)
class ThinConv(ConvKernel):
    """So few input channels, as in an image, that scaling a row of weights by each value beats gathering patches."""

    def accumulate(self, x: Array, weight: Array, fill: Array = 0) -> Array:
        window = self.window(x.shape, weight.shape[:-2])
        dtype = accumulator(x.dtype)
        shape = (len(x), *window.output, weight.shape[-1])
        # Images mostly arrive with channels first, and then this undoes the layout pass's transpose.
        slices = shifted_slices(jnp.moveaxis(x, -1, 1).astype(dtype), window, fill, first_axis=2)
        planes = [plane for part in slices for plane in jnp.unstack(part, axis=1)]
        parts = [jax.lax.broadcast_in_dim(plane, shape, range(plane.ndim)) for plane in planes]
        return weighted_sum(parts, weight.astype(dtype).reshape(-1, shape[-1]), (x.ndim - 1,))


@dataclass(frozen=True, kw_only=True)
class PatchConv(ConvKernel):
    """A matrix product for each group, whose rows are the input's patches. A 1×1 kernel needs no copy."""

    def accumulate(self, x: Array, weight: Array, fill: Array = 0) -> Array:
        window = self.window(x.shape, weight.shape[:-2])
        if self.group == 1:
            return product(patches(x, window, fill), weight.reshape(-1, weight.shape[-1]))
        slices = shifted_slices(x, window, fill)
        positions = slices[0].shape[:-1]
        rows = jnp.concatenate([part.reshape(-1, self.group, weight.shape[-2]) for part in slices], -1)
        matrices = weight.reshape(rows.shape[-1], self.group, -1)
        y = jnp.einsum("pgi,igo->pgo", rows, matrices, preferred_element_type=accumulator(x.dtype))
        return y.reshape(*positions, weight.shape[-1])


@dataclass(frozen=True, kw_only=True)
class DenseConv(ConvKernel):
    """XLA's own convolution, without its slow gradients."""

    def accumulate(self, x: Array, weight: Array, fill: Array = 0) -> Array:
        return self.convolve(x, weight).astype(accumulator(x.dtype))


@dataclass(frozen=True, kw_only=True)
class PhasedConvTranspose(ops.ConvTranspose):
    """A transposed convolution with one group and no dilation."""

    def __call__(self, x: Array, weight: Array, bias: Array = None) -> Array:
        window = self.window(x.shape, weight.shape[:-2])
        shape = (len(x), *window.output, weight.shape[-2])
        return self.add_bias(spread_back(x, weight, window, shape, DenseConv), bias)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _convolve(kernel: ConvKernel, x: Array, weight: Array) -> Array:
    return kernel.accumulate(x, weight)


@functools.partial(_convolve.defjvp, symbolic_zeros=True)
def _convolve_jvp(kernel: ConvKernel, primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    x, weight = primals
    x_tangent, weight_tangent = tangents
    y = _convolve(kernel, x, weight)
    terms = []
    if not isinstance(x_tangent, SymbolicZero):
        terms.append(_input_tangent(kernel, x_tangent, weight).astype(y.dtype))
    if not isinstance(weight_tangent, SymbolicZero):
        terms.append(_weight_tangent(kernel, x, weight_tangent).astype(y.dtype))
    return y, functools.reduce(jax.lax.add, terms) if terms else jnp.zeros_like(y)


@functools.partial(jax.jit, static_argnums=0)
def _input_tangent(kernel: ConvKernel, tangent: Array, weight: Array) -> Array:
    """The convolution of a tangent, written as the transpose of `spread_back`.

    A backward pass transposes this once more, and so runs `spread_back` in place of XLA's slow gradient.
    """
    window = kernel.window(tangent.shape, weight.shape[:-2])
    output = jax.ShapeDtypeStruct((len(tangent), *window.output, weight.shape[-1]), tangent.dtype)
    backward = functools.partial(spread_back, weight=weight, window=window, shape=tangent.shape)
    return jax.linear_transpose(backward, output)(tangent)[0]


@functools.partial(jax.jit, static_argnums=0)
def _weight_tangent(kernel: ConvKernel, x: Array, tangent: Array) -> Array:
    """The convolution by a tangent of the weights, in a form whose transpose is fast."""
    if not isinstance(kernel, DenseConv) or kernel.group > 1:
        return (PatchConv(**vars(kernel)) if isinstance(kernel, ThinConv) else kernel).accumulate(x, tangent)
    window = kernel.window(x.shape, tangent.shape[:-2])
    output = jax.ShapeDtypeStruct((len(x), *window.output, tangent.shape[-1]), x.dtype)
    return jax.linear_transpose(functools.partial(weight_gradient, x=x, window=window), output)(tangent)[0]
