"""What is known of a tensor before it has values."""

import math
from dataclasses import dataclass

import numpy as np

from jgraph.numerics import Quantization

UNNAMED = "?"


@dataclass(frozen=True)
class Descriptor:
    """A tensor's shape, dtype and quantization.

    Attributes:
        shape: A concrete example shape.
        dtype: The declared dtype. JAX may compute in a narrower one.
        dynamic: For each axis, None if its size is fixed, otherwise the size's name or "?".
        quantization: What the codes stand for, if the tensor holds codes.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    dynamic: tuple[str | None, ...] = ()
    quantization: Quantization | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))
        object.__setattr__(self, "dynamic", self.dynamic or (None,) * len(self.shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dims(self) -> tuple[int | str, ...]:
        """The shape, with a name in place of each size that may vary."""
        return tuple(name or size for size, name in zip(self.shape, self.dynamic))

    def __str__(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.dims))}]"
