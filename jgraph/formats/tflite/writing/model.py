"""A .tflite model in memory: a flat list of LiteRT's operators, on tensors of fixed shapes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from jgraph.errors import UnsupportedError
from jgraph.numerics import Quantization

# Below this many values, the DEQUANTIZE that widens a float16 weight takes more bytes than it saves.
SMALLEST_HALVED_WEIGHT = 256


@dataclass(eq=False)
class FlatTensor:
    """A tensor as the file stores it.

    Attributes:
        quantization: What its codes stand for, if it holds codes.
        data: Its values, if it is a constant.
        free_axes: The axes whose size follows the batch.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    quantization: Quantization | None = None
    data: np.ndarray | None = None
    free_axes: tuple[int, ...] = ()

    @classmethod
    def constant(cls, data: np.ndarray, name: str = "", quantization: Quantization | None = None) -> "FlatTensor":
        return cls(name, data.shape, data.dtype, quantization, data)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def like(self, shape: tuple[int, ...] | list[int]) -> "FlatTensor":
        """A new tensor with the same name, type and quantization."""
        return FlatTensor(self.name, tuple(shape), self.dtype, self.quantization)


@dataclass(eq=False)
class FlatOperator:
    """One of LiteRT's operators.

    Attributes:
        code: The schema's name for a builtin operator, such as "CONV_2D", or a custom operator's own name.
        inputs: None stands for an optional input that is left out.
        options: The fields of its options table, with enums by name.
        custom_options: What a custom operator has in their place.
    """

    code: str
    inputs: list[FlatTensor | None]
    outputs: list[FlatTensor]
    options: Mapping[str, object] = field(default_factory=dict)
    custom_options: bytes | None = None


@dataclass(eq=False)
class FlatModel:
    """Operators in the order in which they run, and the inputs and outputs by the model's names.

    Attributes:
        channels_last: The names of the inputs and outputs that are channels last here, and not in the graph.
    """

    name: str
    inputs: dict[str, FlatTensor]
    outputs: dict[str, FlatTensor]
    operators: list[FlatOperator]
    channels_last: list[str]

    def tensors(self) -> list[FlatTensor]:
        """Every tensor once: the inputs, the outputs, and then the rest in the order of their first use."""
        used = [tensor for operator in self.operators for tensor in (*operator.inputs, *operator.outputs) if tensor]
        return list(dict.fromkeys([*self.inputs.values(), *self.outputs.values(), *used]))

    def narrow_integers(self) -> None:
        """Makes 64-bit indices and counts 32 bits wide, which is all that tflite-micro's kernels take."""
        for tensor in self.tensors():
            if tensor.dtype == np.int64 and not tensor.quantization:
                tensor.dtype = np.dtype(np.int32)
                if tensor.data is not None:
                    if not np.array_equal(tensor.data, tensor.data.astype(np.int32)):
                        raise UnsupportedError(f"{tensor.name!r} needs 64 bits, and tflite-micro computes in 32.")
                    tensor.data = tensor.data.astype(np.int32)
        for operator in self.operators:
            if "outputType" in operator.options:
                operator.options = {"outputType": "INT32"}

    def store_halves(self) -> None:
        """Stores as float16 the weights that lose nothing by it, such as those of a half-precision model."""
        widenings = []
        for tensor in self.tensors():
            if tensor.data is None or tensor.dtype != np.float32 or tensor.size < SMALLEST_HALVED_WEIGHT:
                continue
            # Nearly every other weight shows in its first values that it needs 32 bits.
            if _fits_float16(tensor.data.flat[:16]) and _fits_float16(tensor.data):
                halves = FlatTensor.constant(tensor.data.astype(np.float16), tensor.name)
                widenings.append(FlatOperator("DEQUANTIZE", [halves], [tensor]))
                tensor.data = None
        self.operators[:0] = widenings


def _fits_float16(values: np.ndarray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values, values.astype(np.float16))


def integers(values: object) -> FlatTensor:
    """An int32 constant, as operators take their shapes, axes and paddings."""
    return FlatTensor.constant(np.array(values, np.int32))
