"""Judges a quantized graph's outputs against the float model's.

Error is measured against an output's spread, its variation around its mean over the data, since an offset is no signal.
Agreement is estimated from margins where there are scores: every error seen on the few held-out samples is tried
against the margins of all samples, so that luck does not decide.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from jgraph.data.batching import evenly
from jgraph.data.spool import Spool
from jgraph.ir import Graph
from jgraph.numerics.noise import energy, signal_and_error
from jgraph.quantization.calibration.histogram import ClippingRisk
from jgraph.quantization.calibration.samples import Piece, Samples
from jgraph.quantization.precision.outputs import Part, Scores, judged_tensors

Outputs = Mapping[str, np.ndarray]

# The share of predictions that must be kept.
AGREEMENT = 0.95
# The floor at which that share is asked for. Each 6 dB more halves the share of predictions that may change.
AGREEMENT_FLOOR = 20.0
# Under these, an output is of no use.
RUINED_DECIBELS = 6.0
RUINED_AGREEMENT = 0.6
# What stands for no error at all, since JSON has no infinity.
EXACT_DECIBELS = 150.0
# A repair must hold on other data too. So it takes the noise to be two standard errors higher, within these factors.
STANDARD_ERRORS = 2.0
CAUTION = (1.25, 2.0)
# How many of the highest scores can overtake each other, and how many rows of them are kept from each piece.
RANKS = 5
ROWS_PER_PIECE = 256
MOST_ROWS = 1024
# Scores that give one class for more of the data than this agree whatever their error, so that proves nothing.
MOST_COMMON_CLASS = 0.8
# Enough to rank quantizers by their error.
QUICK_SAMPLES = 8


@dataclass(frozen=True)
class Score:
    """How near one part is to the float model's.

    Attributes:
        noise: The energy of the error over that of the spread; infinite for NaN or infinity. For labels it is that of
            their scores, or 0 without any.
        spread: The energy of the spread.
        caution: The factor by which `noise` may be higher on other data.
        agreement: The share of predictions that are kept, if the part makes any.
    """

    part: Part
    noise: float
    spread: float
    caution: float = 1.0
    agreement: float | None = None

    @property
    def decibels(self) -> float:
        """The spread over the error."""
        return -10 * math.log10(max(self.noise, 10 ** (-EXACT_DECIBELS / 10)))

    @property
    def is_ruined(self) -> bool:
        if self.part.kind == "labels":
            return math.isinf(self.noise) or (self.agreement or 0) < RUINED_AGREEMENT
        return self.decibels < RUINED_DECIBELS

    def shortfall(self, floor: float, cautious: bool = False) -> float:
        """The factor by which the noise is too high. At 1 or less the part passes."""
        caution = self.caution if cautious else 1.0
        by_noise = caution * self.noise * 10 ** (floor / 10)
        if self.agreement is None or math.isinf(self.noise):
            return by_noise
        # The share of predictions that change grows with the error's amplitude, and noise with its square.
        allowed = (1 - AGREEMENT) * 10 ** ((AGREEMENT_FLOOR - floor) / 20)
        by_agreement = min(caution, CAUTION[1]) * ((1 - self.agreement) / allowed) ** 2
        if self.part.kind == "labels":
            return by_agreement
        return by_noise if self.is_ruined else min(by_noise, by_agreement)

    def with_clipping(self, risks: Iterable[ClippingRisk]) -> "Score":
        """With the greatest of these errors, which the samples did not show. An exact part gets none.

        A tensor's relative error is taken to reach the outputs unchanged. The same rare samples are clipped in layer
        after layer, so the risks do not add up.
        """
        if not 0 < self.noise < math.inf:
            return self
        expected, cautious = np.max([ClippingRisk(), *risks], axis=0).tolist()
        noise = self.noise + expected
        return replace(self, noise=noise, caution=(self.noise * self.caution + cautious) / noise)

    def worse(self, other: "Score") -> "Score":
        """The higher noise and the lower agreement of two scores of one part."""
        agreements = [score.agreement for score in (self, other) if score.agreement is not None]
        noise = max(self.noise, other.noise)
        # The other score has more samples, so it knows better how much the error varies.
        return replace(self, noise=noise, caution=other.caution, agreement=min(agreements, default=None))


class OutputStatistics:
    """The float model's outputs over the data: the mean of each, and the margins of its predictions.

    A mean is taken for each position along the axes of fixed size, so a detector's anchors count as an offset.
    """

    def __init__(self, graph: Graph, parts: tuple[Part, ...]) -> None:
        self.parts = parts
        self.seen: set[int] = set()
        self._dynamic = {name: graph.descriptors[name].dynamic for name in judged_tensors(parts)}
        self._sums: dict[str, np.ndarray] = {}
        self._counts: dict[str, float] = defaultdict(float)
        self._margins: dict[Scores, list[np.ndarray]] = defaultdict(list)
        self._classes: dict[Scores, list[np.ndarray]] = defaultdict(list)

    def add(self, piece: Piece, outputs: Outputs, rows_are_samples: bool) -> None:
        """Counts a piece's outputs, unless its samples were counted before."""
        if self.seen.issuperset(piece.numbers.tolist()):
            return
        self.seen.update(piece.numbers.tolist())
        for name in {part.measured for part in self.parts if part.kind == "values" or part.scores}:
            values = outputs[name]
            axes = {axis for axis, varies in enumerate(self._dynamic[name]) if varies and axis < values.ndim}
            if rows_are_samples and values.shape[:1] == (piece.size,):
                axes.add(0)
            total = np.nan_to_num(values.sum(tuple(axes), np.float64, keepdims=True), posinf=0, neginf=0)
            self._count(name, total, values.size / max(total.size, 1))
        for scores in {part.scores for part in self.parts if part.scores}:
            rows = _score_rows(scores, outputs)
            ranks = _ranks(scores, rows)
            top = _ranked(scores, rows, ranks)
            self._margins[scores].append(top[:, :1] - top[:, 1:])
            self._classes[scores].append(ranks[:, 0])

    def centred(self, name: str, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A tensor's values less its mean at each position, and less its one overall mean."""
        count = max(self._counts[name], 1)
        mean = self._sums[name] / count
        # A mean of few samples lies nearer to them than the true one does.
        correction = math.sqrt(count / (count - 1)) if count > 1 else 0
        return (values - mean) * correction, values - mean.mean()

    def margins(self, scores: Scores) -> np.ndarray:
        """For rows from all the data, how far each runner-up is behind the prediction."""
        return _thinned(np.concatenate(self._margins[scores]), MOST_ROWS)

    def predicts_variously(self, scores: Scores) -> bool:
        """Whether the predicted class changes from sample to sample."""
        classes = np.concatenate(self._classes[scores])
        return bool(classes.size and np.bincount(classes).max() <= MOST_COMMON_CLASS * classes.size)

    def _count(self, name: str, total: np.ndarray, count: float) -> None:
        earlier = self._sums.get(name, np.zeros_like(total))
        if earlier.shape != total.shape:
            # The shape varies in a way that the graph does not declare, so only one overall mean is left.
            earlier, total = earlier.mean(), total.mean()
        self._sums[name] = np.asarray(earlier + total)
        self._counts[name] += count


class Judge:
    """Scores any graph's outputs on some samples, for which it keeps the float model's outputs.

    Args:
        statistics: The float model's outputs over all the data, these samples included.
        exact: The float model's outputs for each piece of `samples`, in order.
        backup: A judge on more samples, whose score counts where it is worse. It sees more of the rare failures.
    """

    def __init__(
        self, samples: Samples, statistics: OutputStatistics, exact: Iterable[Outputs], backup: "Judge | None" = None
    ) -> None:
        self.backup = backup
        self.samples = samples
        self.statistics = statistics
        self.parts = statistics.parts
        # A language model's logits are too large to keep in memory.
        self._spool = Spool()
        self._tickets = [{name: self._spool.put(x) for name, x in outputs.items()} for outputs in exact]
        self._spreads = self._measure_spreads()
        self._ranks: dict[tuple[Scores, int], np.ndarray] = {}
        self.quick_pieces = math.ceil(len(self._tickets) * min(QUICK_SAMPLES / len(samples), 1))

    @property
    def spreads(self) -> dict[str, float]:
        """The energy of the spread of each tensor whose noise is measured."""
        return {name: float(energies.sum()) for name, energies in self._spreads.items()}

    def beside(
        self, run: Callable[[Piece], Outputs], pieces: int | None = None
    ) -> Iterator[tuple[Piece, Outputs, Outputs]]:
        """Each piece or the first few, with the float model's outputs and those that `run` gives."""
        results = self.samples.stream(lambda piece: (piece, run(piece)), islice(self.samples.read("Checking"), pieces))
        for (piece, found), tickets in zip(results, self._tickets):
            yield piece, {name: self._spool.get(ticket) for name, ticket in tickets.items()}, found

    def scores(self, run: Callable[[Piece], Outputs], quick: bool = False) -> list[Score]:
        """A score for each part of the outputs that `run` gives. A `quick` one is from the first few samples."""
        noises: dict[str, list[np.ndarray]] = defaultdict(list)
        shifts: dict[Scores, list[np.ndarray]] = defaultdict(list)
        labels: dict[str, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        for piece, exact, found in self.beside(run, self.quick_pieces if quick else None):
            for name in self._spreads:
                noises[name].append(_energies(signal_and_error(name, exact[name], found[name])[1], piece.size))
            for scores in {part.scores for part in self.parts if part.scores}:
                shifts[scores].append(self._shifts(scores, piece, exact, found))
            for name in {part.tensor for part in self.parts if part.kind == "labels" and not part.scores}:
                labels[name].append((exact[name].ravel(), found[name].ravel()))
        results = []
        for part in self.parts:
            if part.kind == "labels" and not part.scores:
                results.append(Score(part, 0.0, 0.0, CAUTION[1], _agreement(labels[part.tensor])))
                continue
            noise = np.concatenate(noises[part.measured])
            score = _by_noise(part, noise, self._spreads[part.measured][: len(noise)])
            if part.scores and (part.kind == "labels" or self.statistics.predicts_variously(part.scores)):
                kept = _kept_predictions(self.statistics.margins(part.scores), np.concatenate(shifts[part.scores]))
                score = replace(score, agreement=kept)
            results.append(score)
        return list(map(Score.worse, results, self.backup.scores(run))) if self.backup and not quick else results

    def _shifts(self, scores: Scores, piece: Piece, exact: Outputs, found: Outputs) -> np.ndarray:
        """How much each runner-up gains on the prediction through the error, as [row, runner-up]."""
        rows = _score_rows(scores, exact), _score_rows(scores, found)
        if (scores, piece.start) not in self._ranks:
            self._ranks[scores, piece.start] = _ranks(scores, rows[0])
        best = (_ranked(scores, each, self._ranks[scores, piece.start]) for each in rows)
        errors = signal_and_error(scores.tensor, *best)[1]
        with np.errstate(invalid="ignore"):
            return errors[:, 1:] - errors[:, :1]

    def _measure_spreads(self) -> dict[str, np.ndarray]:
        """The energy of each sample's spread, for every tensor whose noise is measured."""
        names = dict.fromkeys(part.measured for part in self.parts if part.kind == "values" or part.scores)
        energies: dict[str, list[np.ndarray]] = {name: [] for name in names}
        for piece, exact, _ in self.beside(lambda piece: {}):
            for name in names:
                finite = np.isfinite(exact[name])
                options = (*self.statistics.centred(name, exact[name]), exact[name].astype(np.float64))
                energies[name].append(np.stack([_energies(np.where(finite, x, 0), piece.size) for x in options]))
        spreads = {}
        for name, pieces in energies.items():
            by_position, overall, plain = np.concatenate(pieces, axis=1)
            # An output that does not vary between samples is judged against the variation within them, or its size.
            varying = [option for option in (by_position, overall) if option.sum() > 1e-12 * plain.sum()]
            spreads[name] = varying[0] if varying else plain
        return spreads


def _energies(values: np.ndarray, samples: int) -> np.ndarray:
    """Each sample's sum of squares, or one for all if the first axis does not count samples."""
    return np.array([energy(row) for row in values] if values.shape[:1] == (samples,) else [energy(values)])


def _by_noise(part: Part, noise: np.ndarray, spread: np.ndarray) -> Score:
    if not np.isfinite(noise.sum()):
        return Score(part, math.inf, float(spread.sum()))
    if not spread.any() or not noise.any():
        return Score(part, 0.0, float(spread.sum()))
    ratio = noise.sum() / spread.sum()
    caution = CAUTION[1]
    if len(noise) > 1:
        standard_error = np.std(noise - ratio * spread, ddof=1) / math.sqrt(len(noise)) / noise.mean()
        caution = float(np.clip(1 + STANDARD_ERRORS * standard_error, *CAUTION))
    return Score(part, float(ratio), float(spread.sum()), caution)


def _agreement(pairs: list[tuple[np.ndarray, np.ndarray]]) -> float:
    """The share of equal labels. Where nearly all are one label, as in a sparse mask, the others count for more."""
    exact, found = (np.concatenate(side) for side in zip(*pairs))
    if not exact.size:
        return 1.0
    rare = 1 - np.unique(exact, return_counts=True)[1].max() / exact.size
    return max(1 - float(np.mean(exact != found)) / (min(2 * rare, 1) or 1), 0.0)


def _score_rows(scores: Scores, outputs: Outputs) -> np.ndarray:
    """Some of a tensor's scores as [row, class]."""
    values = np.moveaxis(outputs[scores.tensor], scores.axis, -1)
    return _thinned(values.reshape(-1, values.shape[-1]), ROWS_PER_PIECE)


def _ranks(scores: Scores, rows: np.ndarray) -> np.ndarray:
    """The best few classes of each row, with the prediction first."""
    count, worse = min(RANKS, rows.shape[1]), -scores.sign * rows.astype(np.float32)
    best = np.argpartition(worse, count - 1, axis=1)[:, :count]
    return np.take_along_axis(best, np.argsort(np.take_along_axis(worse, best, 1), axis=1), 1)


def _ranked(scores: Scores, rows: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """The scores of these classes, signed so that greater is better."""
    return scores.sign * np.take_along_axis(rows, ranks, 1).astype(np.float32)


def _kept_predictions(margins: np.ndarray, shifts: np.ndarray) -> float:
    """The share of all pairs of a row's margins and a row's shifts in which no runner-up overtakes."""
    shifts = _thinned(shifts, MOST_ROWS)
    if not shifts.size:
        return 1.0
    # An error is as likely to come with the other sign.
    overtaken = [(sign * shifts[:, None] > margins).any(2).mean() for sign in (1, -1)]
    return 1 - float(np.mean(overtaken))


def _thinned(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[evenly(count, len(rows))] if len(rows) > count else rows
