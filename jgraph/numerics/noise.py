"""How far a tensor is from its reference."""

import math

import numpy as np

from jgraph.errors import GraphError
from jgraph.tables import Decibels


class NoiseMeter:
    """Adds up a tensor's error against its reference, batch by batch.

    Args:
        name: The tensor's name, for error messages.

    Attributes:
        signal: The sum of squares of the reference.
        noise: The sum of squares of the error. It is infinite if only one side has NaN or infinity somewhere.
        count: How many values were compared.
        equal: How many of them were equal.
        largest_error: The greatest absolute difference.

    Example:
        >>> import numpy as np
        >>> meter = NoiseMeter("y")
        >>> meter.add(np.array([6.0, 8.0]), np.array([6.0, 9.0]))
        >>> float(meter.sqnr), meter.equal_share, meter.largest_error
        (20.0, 0.5, 1.0)
    """

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.signal = 0.0
        self.noise = 0.0
        self.count = 0
        self.equal = 0
        self.largest_error = 0.0

    def add(self, exact: np.ndarray, found: np.ndarray) -> None:
        """Adds a batch of reference values and those to judge. Raises `GraphError` if their shapes differ."""
        signal, error = signal_and_error(self.name, exact, found)
        self.signal += energy(signal)
        self.noise += energy(error)
        self.count += error.size
        self.equal += error.size - int(np.count_nonzero(error))
        self.largest_error = max(self.largest_error, float(np.abs(error).max(initial=0)))

    @property
    def sqnr(self) -> Decibels:
        """The signal-to-noise ratio in dB."""
        return decibels(self.signal, self.noise)

    @property
    def equal_share(self) -> float:
        """The share of the values that equal their reference."""
        return self.equal / self.count if self.count else 1.0


def signal_and_error(name: str, exact: np.ndarray, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The reference and the error, in float64.

    NaN or infinity that both sides give, as a mask does, counts for nothing. On one side only, it is an infinite error.
    """
    if found.shape != exact.shape:
        raise GraphError(
            f"{name!r} has shape {list(found.shape)}, and the reference's has {list(exact.shape)}. "
            "The reference must be the model's float original."
        )
    signal = exact.astype(np.float64)
    with np.errstate(invalid="ignore"):
        error = found.astype(np.float64)
        error -= signal
        if np.isfinite(error).all():
            return signal, error
        same = (found == exact) | (np.isnan(signal) & (found != found))
    error = np.where(same, 0, np.where(np.isnan(error), np.inf, error))
    return np.where(np.isfinite(signal), signal, 0), error


def energy(values: np.ndarray) -> float:
    """The sum of squares."""
    flat = values.ravel()
    return float(np.einsum("i,i", flat, flat))


def decibels(signal: float, noise: float) -> Decibels:
    """The ratio of two energies."""
    if noise == 0:
        return Decibels(math.inf)
    ratio = signal / noise
    return Decibels(10 * math.log10(ratio) if ratio > 0 else -math.inf)
