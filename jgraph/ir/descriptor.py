"""What is known of a tensor before it has values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from jgraph.numerics import Quantization

UNNAMED = "?"


@dataclass(frozen=True, init=False)
class Descriptor:
    """A tensor's shape, dtype and quantization.

    Attributes:
        shape: A concrete example shape.
        dtype: The type of its values.
        dynamic: For each axis, None if its size is fixed, otherwise the size's name or "?".
        quantization: What the codes stand for, if the tensor holds codes.

    Example:
        >>> import jgraph as jg
        >>> print(jg.Descriptor((1, 3, 224, 224), "float32", ("batch", None, None, None)))
        float32[batch,3,224,224]
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    dynamic: tuple[str | None, ...] = ()
    quantization: Quantization | None = None

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike,
        dynamic: Sequence[str | None] = (),
        quantization: Quantization | None = None,
    ) -> None:
        object.__setattr__(self, "shape", tuple(shape))
        object.__setattr__(self, "dtype", np.dtype(dtype))
        object.__setattr__(self, "dynamic", tuple(dynamic) or (None,) * len(shape))
        object.__setattr__(self, "quantization", quantization)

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
