"""How far a tensor is from its reference."""

import math

import numpy as np

from jgraph.errors import GraphError
from jgraph.tables import Decibels


def energies(name: str, exact: np.ndarray, found: np.ndarray) -> tuple[float, float]:
    """The sums of squares of a tensor's reference values and of its error."""
    if found.shape != exact.shape:
        raise GraphError(
            f"{name!r} has shape {list(found.shape)}, and the reference's has {list(exact.shape)}. "
            "The reference must be the model's float original."
        )
    with np.errstate(invalid="ignore"):
        signal = exact.astype(np.float64).ravel()
        noise = signal - found.ravel()
    if (infinite := np.isinf(signal)).any():  # Infinities that both give, as a mask does, count for nothing.
        noise[signal == found.ravel()], signal[infinite] = 0, 0
    return float(np.einsum("i,i", signal, signal)), float(np.einsum("i,i", noise, noise))


def decibels(signal: float, noise: float) -> Decibels:
    """The ratio of two energies."""
    return Decibels(math.inf if noise == 0 else 10 * math.log10(signal / noise) if signal / noise else -math.inf)
