"""Arrays as the bytes that both file formats store: little-endian, with codes below 8 bits packed low bits first."""

import math

import numpy as np

from jgraph.ir.graph import stored_bits


def pack(value: np.ndarray) -> np.ndarray:
    """An array's bytes, as a vector of uint8."""
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    bits = stored_bits(value.dtype)
    if bits >= 8:
        return data
    codes = np.pad(data & (2**bits - 1), (0, -data.size % (8 // bits))).reshape(-1, 8 // bits)
    return sum(codes[:, index] << (index * bits) for index in range(8 // bits))  # type: ignore[return-value]


def unpack(data: np.ndarray, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """The read-only array that `pack` made these bytes from."""
    size = math.prod(shape)
    bits = stored_bits(dtype)
    if data.size != -(-size * bits // 8):
        raise ValueError(f"{data.size} bytes cannot hold {dtype.name}{list(shape)}")
    if bits < 8:
        data = np.stack([(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).reshape(-1)[:size]
    value = data.view(dtype).reshape(shape)
    value.flags.writeable = False
    return value
