"""What the quantizer did to a graph, in plain values that are saved with it."""

from dataclasses import asdict, astuple, dataclass
from typing import Any

import numpy as np

from jgraph.tables import Table, Tabular

FACTOR_STEP = 2 ** (-1 / 4)


@dataclass(frozen=True)
class LayerRecord:
    """One layer's formats, and the reason if any part of it stays in float."""

    name: str
    op: str
    weights: str
    activations: str
    reason: str = ""


@dataclass(frozen=True)
class TensorRecord:
    """One quantized activation, and where its range came from."""

    name: str
    format: str
    low: float
    high: float
    scale: float
    zero_point: float
    source: str


@dataclass(frozen=True)
class Rescaling:
    """How equalization changed a tensor: `origin` is `tensor` times a factor for each channel along `axis`.

    Factors are whole powers of `FACTOR_STEP`, so that they are saved exactly and in little space.
    """

    tensor: str
    origin: str
    axis: int
    powers: tuple[int, ...]

    @property
    def factors(self) -> np.ndarray:
        return (FACTOR_STEP ** np.array(self.powers)).astype(np.float32)


@dataclass(frozen=True, repr=False)
class Report(Tabular):
    """What was quantized and how, and what stayed in float and why.

    Attributes:
        recipe: The recipe's name.
        target: The runtime whose rules were followed.
        sqnr: Each output's signal-to-noise ratio in dB on held-out calibration samples, where it was measured.
        steps: What the algorithms did, a sentence each.
        warnings: What the user should look into.
        rescaled: The tensors that equalization replaced.
    """

    recipe: str
    target: str
    layers: tuple[LayerRecord, ...]
    tensors: tuple[TensorRecord, ...]
    sqnr: dict[str, float]
    steps: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    rescaled: tuple[Rescaling, ...] = ()

    @property
    def float_layers(self) -> dict[str, str]:
        """The reason for each layer that stays wholly or partly in float."""
        return {layer.name: layer.reason for layer in self.layers if layer.reason}

    def notes(self) -> list[str]:
        return [
            f"Recipe {self.recipe} for {self.target}.",
            *self.steps,
            *(f"Output {name!r}: {value:.1f} dB SQNR on held-out samples." for name, value in self.sqnr.items()),
            *(f"Warning: {warning}" for warning in self.warnings),
        ]

    def tables(self) -> list[Table]:
        layer_columns = ("layer", "op", "weights", "activations", "why float")
        tensor_columns = ("tensor", "format", "low", "high", "scale", "zero point", "range from")
        return [
            Table("Layers", layer_columns, [astuple(layer) for layer in self.layers]),
            Table("Activations", tensor_columns, [astuple(tensor) for tensor in self.tensors]),
        ]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Report":
        return cls(
            stored["recipe"],
            stored["target"],
            tuple(LayerRecord(**layer) for layer in stored["layers"]),
            tuple(TensorRecord(**tensor) for tensor in stored["tensors"]),
            stored["sqnr"],
            tuple(stored["steps"]),
            tuple(stored["warnings"]),
            tuple(Rescaling(**item | {"powers": tuple(item["powers"])}) for item in stored.get("rescaled", ())),
        )
