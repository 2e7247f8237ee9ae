"""What the op families share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from jgraph.ir import Op
from jgraph.numerics.arrays import Array, is_float

# "channels_first" is ONNX's NCHW with OIHW weights; "channels_last" is Flax's NHWC with HWIO weights. Any rank.
Layout = Literal["channels_first", "channels_last"]


@dataclass(frozen=True)
class Elementwise(Op):
    """An op that maps each position of its broadcast inputs to the same position of its output."""

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        return True


def check_same_dtype(*inputs: Array) -> None:
    """Refuses the implicit promotion that NumPy and JAX would do, and ONNX does not."""
    if len({value.dtype for value in inputs if value is not None}) > 1:
        raise TypeError("their dtypes must be equal")


def check_float(*inputs: Array) -> None:
    """Refuses codes and other integers where real values are meant."""
    check_same_dtype(*inputs)
    if not is_float(inputs[0].dtype):
        raise TypeError("it needs floats; cast or dequantize first")
