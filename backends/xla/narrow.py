"""Fake-quant layers whose inputs and weights have 8 bits or fewer, as exact products of their codes.

A fake-quant layer multiplies floats that are whole multiples of their scales. Dividing the scales out leaves 8-bit
codes, which a CPU with int8 or bfloat16 instructions multiplies several times as fast. The sums are scaled afterwards.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jgraph.backends.xla.convolution import ConvKernel, product
from jgraph.ir import Op
from jgraph.ir.range_rules import Measured
from jgraph.numerics.arrays import Array, along

# With fewer rows, rearranging the codes takes longer than multiplying floats.
LEAST_ROWS = 16


def pack(
    weight: np.ndarray, bias: np.ndarray | None, steps: np.ndarray | None, grid: list[np.ndarray], dtype: str
) -> dict[str, np.ndarray]:
    """The inputs of `NarrowProduct` after the weight, in order.

    Args:
        weight: Dequantized weights, with the output channels last.
        bias: The layer's bias, if it has one.
        steps: The weights' scales, if they are known.
        grid: The input's scale, and its least and greatest value in steps.
        dtype: What `fastest_code_type` gives.
    """
    scale, least, greatest = (value.reshape(()) for value in grid)
    zeros = np.zeros(weight.shape[-1], np.float32)
    codes = _codes(weight, steps) if greatest - least <= 255 else None
    # Subtracting this from the input's steps brings them into int8's range.
    centre = least + 128 if dtype == "int8" else 0
    packed = {"codes": np.zeros(weight.shape, dtype), "factor": zeros + 1, "offset": zeros.astype(np.int32)}
    if codes is not None:
        sums = codes.reshape(-1, len(zeros)).sum(0, np.int32)
        packed = {"codes": codes.astype(dtype), "factor": zeros + scale * steps, "offset": sums * int(centre)}
    mode = np.array([codes is not None, 1 / scale, centre], np.float32)
    return {**packed, "bias": zeros if bias is None else bias, "mode": mode}


def _codes(weight: np.ndarray, steps: np.ndarray | None) -> np.ndarray | None:
    """The int8 codes that give exactly these weights, if there are any."""
    # Beyond 2^15 terms an int32 sum could overflow.
    if steps is None or steps.size not in (1, weight.shape[-1]) or weight.size > 2**15 * weight.shape[-1]:
        return None
    with np.errstate(all="ignore"):
        codes = np.rint(weight / steps).astype(np.int8)
    return codes if np.array_equal(codes * steps, weight) else None


@dataclass(frozen=True)
class NarrowProduct(Op):
    """A convolution by `kernel`, or with none a dense layer.

    Whether the codes fit is a parameter, and the float product stands by, so that one program serves every bit width.
    """

    kernel: ConvKernel | None
    ranges = Measured()

    def __call__(
        self, x: Array, weight: Array, codes: Array, factor: Array, offset: Array, bias: Array, mode: Array
    ) -> Array:
        if x.size < LEAST_ROWS * x.shape[-1]:
            y = self._multiply(x, weight, 0)
            return y + along(bias, -1, y.ndim)
        fits = mode[0] > 0
        inverse_scale, centre = mode[1], mode[2]

        def narrow() -> Array:
            return self._multiply((jnp.rint(x * inverse_scale) - centre).astype(codes.dtype), codes, -centre)

        def wide() -> Array:
            # Both branches must give one dtype, so beside int32 sums the floats travel as their bits.
            y = self._multiply(x, weight, 0)
            return jax.lax.bitcast_convert_type(y, np.int32) if codes.dtype == np.int8 else y

        # Scaling comes after the branch, where XLA fuses it with the next op.
        sums = jax.lax.cond(fits, narrow, wide)
        if codes.dtype == np.int8:
            exact = (sums + along(offset, -1, sums.ndim)).astype(np.float32)
            sums = jnp.where(fits, exact, jax.lax.bitcast_convert_type(sums, np.float32))
        return sums * along(factor, -1, sums.ndim) + along(bias, -1, sums.ndim)

    def _multiply(self, x: Array, weight: Array, fill: Array) -> Array:
        return self.kernel.accumulate(x, weight, fill) if self.kernel else product(x, weight)
