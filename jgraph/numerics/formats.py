"""The number formats that a tensor can be quantized to."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from jgraph.errors import RecipeError

INTEGER_TYPES = ("uint2", "int2", "uint4", "int4", "uint8", "int8", "uint16", "int16", "int32")
FLOAT_TYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn")


@dataclass(frozen=True)
class Format:
    """A storage type, and how a range of real values maps onto it.

    Attributes:
        dtype: The storage type's name, such as "uint8", "int4" or "float8_e4m3fn".
        symmetric: Whether zero sits in the middle of the codes. Float types are always symmetric.
        bits: How many of an integer type's bits are used; all by default.
    """

    dtype: str = "uint8"
    symmetric: bool = False
    bits: int = 0

    def __post_init__(self) -> None:
        if self.dtype not in INTEGER_TYPES + FLOAT_TYPES:
            raise RecipeError(
                f"{self.dtype!r} is not a quantized type. Choose from {', '.join(INTEGER_TYPES + FLOAT_TYPES)}."
            )
        object.__setattr__(self, "symmetric", self.symmetric or self.is_float)
        object.__setattr__(self, "bits", self.bits or self.storage_bits)
        if self.bits not in range(self.storage_bits if self.is_float else 2, self.storage_bits + 1):
            raise RecipeError(f"{self.dtype} cannot hold {self.bits!r}-bit codes.")

    @classmethod
    def of(cls, value: Any) -> "Format":
        """The format itself, or the full format of a dtype or its name."""
        if isinstance(value, Format):
            return value
        return cls(value if isinstance(value, str) else np.dtype(value).name)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_TYPES

    @property
    def storage(self) -> np.dtype:
        return np.dtype(self.dtype)

    @property
    def storage_bits(self) -> int:
        return (ml_dtypes.finfo if self.is_float else ml_dtypes.iinfo)(self.storage).bits

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and greatest code."""
        if self.is_float:
            largest = float(ml_dtypes.finfo(self.storage).max)
            return -largest, largest
        low = 0 if self.dtype.startswith("u") else -(2 ** (self.bits - 1))
        return low, low + 2**self.bits - 1

    def __str__(self) -> str:
        return self.dtype if self.bits == self.storage_bits else f"{self.dtype} ({self.bits} bits)"
