"""Error-compensating rounding: each weight makes up for the rounding of those before it.

This is GPTQ (Frantar et al., 2023) in the form of LDLQ (Chee et al., 2023), which needs one Cholesky factorization
and no inverse. Weights come as [matrix, column, output], and covariances as [matrix, column, column].
"""

from collections.abc import Callable

import numpy as np
import scipy.linalg

from jgraph.numerics import Format

BLOCK = 64
# How far a covariance is shrunk toward its diagonal: always, and for each column per row that it was measured on.
DAMPING, DAMPING_PER_COLUMN = 0.01, 0.25


def damp(covariance: np.ndarray, means: np.ndarray, rows: int) -> np.ndarray:
    """The amount to add to the diagonal, so that the covariance is invertible and does not overfit its rows."""
    variance = np.maximum(np.einsum("gkk->gk", covariance), 0)
    share = DAMPING + DAMPING_PER_COLUMN * variance.shape[1] / rows
    # The second term covers a column that never varied, and the third what float32 lost in subtracting the means.
    added = share * variance + share * 0.1 * variance.mean(1, keepdims=True) + 1e-4 * means**2
    return np.where(added.max(1, keepdims=True) > 1e-30, added + 1e-6 * added.max(1, keepdims=True), 1).astype(
        np.float32
    )


class Compensator:
    """Rounds weights so as to minimize the error of the layer's output, for one damped covariance."""

    def __init__(self, covariance: np.ndarray) -> None:
        # Columns that matter most go first, while there are many left to make up for them.
        self.order = np.argsort(-np.einsum("gkk->gk", covariance), axis=1, kind="stable")
        self.matrix = np.arange(len(covariance))[:, None]
        factors = [_cholesky(one[order[::-1]][:, order[::-1]]) for one, order in zip(covariance, self.order)]
        # The error of `e` is |root @ e|², with `root` lower triangular.
        self.root = np.ascontiguousarray(np.stack(factors)[:, ::-1, ::-1].transpose(0, 2, 1))

    def round(
        self, weight: np.ndarray, scale: np.ndarray, zero_point: np.ndarray, format: Format
    ) -> tuple[np.ndarray, np.ndarray]:
        """Codes as floats, and the squared error of each [matrix, output], which nearest rounding never beats."""
        weight, scale, zero_point = (x[self.matrix, self.order] for x in (weight, scale, zero_point))
        snap = snapper(format)
        diagonal = np.einsum("gkk->gk", self.root)[:, :, None]
        feedback = self.root / diagonal
        codes, error, residue = np.empty_like(weight), np.empty_like(weight), np.empty_like(weight)
        for start in range(0, weight.shape[1], BLOCK):
            block = slice(start, start + BLOCK)
            carried = weight[:, block] + feedback[:, block, :start] @ error[:, :start]
            for k in range(start, start + carried.shape[1]):
                wanted = carried[:, k - start] + (feedback[:, k : k + 1, start:k] @ error[:, start:k])[:, 0]
                codes[:, k] = snap(wanted / scale[:, k], zero_point[:, k])
                value = (codes[:, k] - zero_point[:, k]) * scale[:, k]
                error[:, k], residue[:, k] = weight[:, k] - value, wanted - value
        loss = np.square(residue * diagonal).sum(1)
        nearest = snap(weight / scale, zero_point)
        nearest_loss = np.square(self.root @ (weight - (nearest - zero_point) * scale)).sum(1)
        codes = np.where((nearest_loss < loss)[:, None], nearest, codes)
        return codes[self.matrix, np.argsort(self.order, axis=1)], np.minimum(loss, nearest_loss)

    def solve(self, right: np.ndarray) -> np.ndarray:
        """The inverse of the covariance times `right`."""
        # Reversed, `root` is the upper Cholesky factor of the reversed covariance.
        pairs = zip(self.root[:, ::-1, ::-1], right[self.matrix, self.order][:, ::-1])
        solved = np.stack([scipy.linalg.cho_solve((root, False), one, check_finite=False) for root, one in pairs])
        return solved[:, ::-1][self.matrix, np.argsort(self.order, axis=1)]


def snapper(format: Format) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """A function from steps and zero points to the nearest codes, as floats."""
    least, greatest = format.bounds
    if format.is_float:
        return lambda steps, _: steps.clip(least, greatest).astype(format.storage).astype(np.float32)
    # A symmetric 8-bit weight leaves out -128, which some kernels cannot negate.
    least += format.symmetric and format.bits > 4
    return lambda steps, zero_point: np.minimum(np.maximum(np.rint(steps) + zero_point, least), greatest)


def _cholesky(matrix: np.ndarray) -> np.ndarray:
    return (
        scipy.linalg.cholesky(matrix, lower=True, check_finite=False)
        if len(matrix) > BLOCK
        else np.linalg.cholesky(matrix)
    )
