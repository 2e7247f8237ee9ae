"""Fourier transforms. The last axis holds a real signal's one part, or the real and imaginary parts."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jgraph.ir import Op
from jgraph.ir.range_rules import NotQuantized
from jgraph.numerics.arrays import Array
from jgraph.ops.base import AlongAxis, check_float, widen


@dataclass(frozen=True)
class DFT(AlongAxis):
    """The discrete Fourier transform along `axis`, which is an attribute here."""

    axis: int = -2
    inverse: bool = False
    onesided: bool = False
    ranges = NotQuantized()
    static_inputs = (1,)

    def __call__(self, x: Array, length: np.ndarray | None = None) -> Array:
        check_float(x)
        axis = normalize_axis_index(self.axis, x.ndim)
        count = None if length is None else length.item()
        wide = widen(x)
        signal = wide[..., 0] if x.shape[-1] == 1 else jax.lax.complex(*jnp.moveaxis(wide, -1, 0))
        if self.onesided:
            y = (jnp.fft.irfft if self.inverse else jnp.fft.rfft)(signal, count, axis)
        else:
            y = (jnp.fft.ifft if self.inverse else jnp.fft.fft)(signal, count, axis)
        return jnp.stack([y.real, y.imag] if jnp.iscomplexobj(y) else [y], -1).astype(x.dtype)

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return super().keeps_apart(index, axis, inputs) and axis < inputs[0].ndim - 1


@dataclass(frozen=True)
class STFT(Op):
    """The transform of each frame of signals shaped [batch, time, parts]."""

    onesided: bool = True
    ranges = NotQuantized()
    static_inputs = (1, 3)

    def __call__(self, x: Array, step: np.ndarray, window: Array = None, length: Array = None) -> Array:
        size = len(window) if length is None else length.item()
        if not 0 < size <= x.shape[1]:
            raise ValueError(f"its frames of {size} samples must fit the signal")
        frames = jnp.asarray(x[..., None] if x.ndim == 2 else x)
        frames = frames[:, jnp.arange(0, x.shape[1] - size + 1, step.item())[:, None] + jnp.arange(size)]
        return DFT(onesided=self.onesided)(frames if window is None else frames * window[:, None])

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return index == 0 and axis == 0
