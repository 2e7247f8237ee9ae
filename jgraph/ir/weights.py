"""A graph's quantized weights, as its user sees them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jgraph.numerics import Format, Quantization, dequantize

if TYPE_CHECKING:
    from jgraph.ir.graph import Graph


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight's codes in the source's layout, and the parameters that `Quantization` describes.

    Attributes:
        real_format: The format, if the codes' dtype does not say it all. Read `format`.
        factors: What equalization multiplied the source's weight by, as an array that broadcasts against it; None if
            it was left alone.

    Example:
        >>> import numpy as np
        >>> weight = QuantizedWeight(np.int8([[2, -4]]), np.float32([0.5, 0.25]), np.int8([0, 0]), 1, 0)
        >>> weight.format.name, weight.dequantize().tolist()
        ('int8', [[1.0, -1.0]])
    """

    codes: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    axis: int
    block_size: int
    real_format: Format | None = None
    factors: np.ndarray | None = None

    @property
    def format(self) -> Format:
        return self.real_format or Format.of(self.codes.dtype)

    @property
    def nbytes(self) -> int:
        """The size of the codes, the scales and any zero points but 0, each at its real width."""
        codes = self.codes.size + (self.zero_point.size if self.zero_point.astype(np.float32).any() else 0)
        return -(-(codes * self.format.bits + self.scale.size * self.format.scale_bits) // 8)

    def dequantize(self, original_units: bool = False) -> np.ndarray:
        """The float32 values: those that the graph uses, or with `original_units`, with equalization undone."""
        values = dequantize(
            self.codes, self.scale, self.zero_point, self.real_format, axis=self.axis, block_size=self.block_size
        )
        return values / self.factors if original_units and self.factors is not None else values


def quantized_weights(graph: "Graph") -> Iterator[tuple[str, QuantizedWeight]]:
    """Each quantized weight under its layer's name. A layer's further weights are under "name:input index"."""
    named: set[str] = set()
    for node in graph.nodes:
        for index, _ in graph.weight_inputs(node):
            if found := _stored_weight(graph, node.inputs[index]):
                codes, parameters = found
                weight = QuantizedWeight(
                    codes,
                    parameters.scale,
                    parameters.zero_point,
                    parameters.axis,
                    parameters.block_size,
                    parameters.real_format,
                )
                yield f"{node.name}:{index}" if node.name in named else node.name, weight
                named.add(node.name)


def _stored_weight(graph: "Graph", tensor: str) -> tuple[np.ndarray, Quantization] | None:
    """The constant codes that a tensor is dequantized from, and their parameters."""
    source = graph.producer(tensor)
    if source is None or source.input(0) not in graph.constants:
        return None
    parameters = source.op.quantization([graph.constants.get(name) for name in source.inputs])
    return parameters and (graph.constants[source.inputs[0]], parameters)


def real_widths(graph: "Graph") -> dict[str, int]:
    """The bits of each value, for the constants whose format is narrower than the type that holds them."""
    widths = {}
    for node in graph.nodes:
        found = _stored_weight(graph, node.output)
        if found and (format := found[1].real_format):
            codes, scale, zero_point = node.inputs
            widths[codes] = format.bits
            widths[scale] = format.scale_bits
            widths[zero_point] = 0 if format.is_float else format.bits
    return widths
