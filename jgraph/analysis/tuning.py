"""Finds the bit widths for each layer's weights that best meet a goal."""

import bisect
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jgraph.analysis.classification import accuracies
from jgraph.errors import DataError, RecipeError
from jgraph.ir import Graph
from jgraph.ir.graph import stored_bytes
from jgraph.numerics.arrays import is_float
from jgraph.numerics.noise import energies
from jgraph.quantization.calibration.probing import Reading
from jgraph.quantization.calibration.samples import Samples
from jgraph.quantization.emission.emitter import to_graph
from jgraph.quantization.plan import Plan
from jgraph.quantization.precision.error_estimates import WEIGHED_SAMPLES, Source, estimate_errors
from jgraph.quantization.precision.repair import check
from jgraph.quantization.preparation import prepare
from jgraph.quantization.quantizer import RecipeLike, plan_activations
from jgraph.quantization.recipe import FLOAT, Recipe, Rule
from jgraph.quantization.weights.quantizing import quantize_weights
from jgraph.tables import Bytes, Table

CURVE_POINTS = 5
# Sizes are told apart to one part in this many of the span from the smallest choice to the largest.
RESOLUTION = 4096
# A limit must hold with this many standard errors to spare, since it is to hold on other data too.
CONFIDENCE = 2.0


class Point(NamedTuple):
    """A size in bytes, and the value measured at it on held-out samples."""

    size: int
    value: float


@dataclass(frozen=True, repr=False)
class TunedRecipe(Recipe):
    """A recipe that also keeps the trade-off that it was chosen from."""

    curve: tuple[Point, ...] = field(default=(), compare=False)
    chosen: Point | None = field(default=None, compare=False)
    measure: str = field(default="", compare=False)

    def tables(self) -> list[Table]:
        rows = [(Bytes(point.size), point.value, "chosen" * (point == self.chosen)) for point in self.curve]
        return [Table("Trade-off", ("size", self.measure, ""), rows), *super().tables()]


def tune(
    graph: Graph,
    data: Any,
    *,
    size: float | None = None,
    sqnr: float | None = None,
    accuracy_drop: float | None = None,
    labels: Any = None,
    recipe: RecipeLike = "w8a8",
    weights: Sequence[str] = ("int4", "int8"),
    device: Any = None,
    mesh: Any = None,
) -> TunedRecipe:
    """The mixed-precision recipe with the least error within a size, or the least size within a limit.

    Args:
        graph: The float graph.
        data: Samples. Most calibrate, and the rest are held out to measure on.
        size: The greatest `nbytes` of the quantized graph.
        sqnr: The least SQNR of the outputs, in dB.
        accuracy_drop: The greatest loss of top-1 accuracy, as a fraction: 0.01 is one point. It needs labels.
        recipe: The recipe to start from. Layers whose weights its rules set stay as they are.
        weights: The formats to choose from.
    """
    if sum(goal is not None for goal in (size, sqnr, accuracy_drop)) != 1:
        raise RecipeError("tune takes exactly one goal: size=, sqnr= or accuracy_drop=.")
    if isinstance(weights, str) or not weights:
        raise RecipeError("weights= takes the formats to choose from, such as ('int4', 'int8').")
    fitted, held_out = Samples.of(graph, data, device, mesh, labels).split(4 if accuracy_drop is None else 2)
    if held_out is None:
        raise DataError("tune holds samples out to measure on, so it needs at least 4, in more than one batch.")
    search = _Search(graph, Recipe.of(recipe), weights, fitted, held_out, accuracy_drop is not None)
    sizes = search.sizes
    if size is not None:
        if size < sizes[0]:
            raise RecipeError(
                f"no recipe fits in {Bytes(size)}: with {', '.join(weights)} the least is {Bytes(sizes[0])}."
            )
        chosen = bisect.bisect_right(sizes, size) - 1
    else:
        least = -accuracy_drop if accuracy_drop is not None else sqnr or 0
        if (best := search.measure(len(sizes) - 1)[1]) < least:
            reached = f"{best:.1f} dB" if accuracy_drop is None else f"a drop of {-best:.2%}"
            raise RecipeError(
                f"the limit is out of reach: the widest weights assure only {reached} on held-out samples."
            )
        chosen = bisect.bisect_left(range(len(sizes) - 1), True, key=lambda index: search.measure(index)[1] >= least)
    spaced = np.searchsorted(sizes, np.linspace(sizes[0], sizes[-1], CURVE_POINTS)).tolist()
    curve = {index: Point(sizes[index], search.measure(index)[0]) for index in sorted({*spaced, chosen})}
    found = search.recipe(chosen)
    measure = "SQNR (dB)" if accuracy_drop is None else "top-1 accuracy"
    return TunedRecipe(
        found.preset, found.rules, **found.changes(), curve=tuple(curve.values()), chosen=curve[chosen], measure=measure
    )


class _Search:
    """The best assignments of formats by their estimated error, from the smallest to the largest."""

    def __init__(
        self,
        graph: Graph,
        recipe: Recipe,
        formats: Sequence[str],
        fitted: Samples,
        held_out: Samples,
        by_accuracy: bool,
    ) -> None:
        self.formats, self.held_out, self.by_accuracy = formats, held_out, by_accuracy
        self.base = recipe.replace(repair=False, spare=0.0)
        self._plan_formats(graph, fitted)
        if recipe.repair:
            # What a repair would leave in float goes into the recipe, so that it gives what is measured here.
            widest = max(self.plans, key=lambda plan: sum(_layer_bytes(plan).values()))
            repaired = (
                check(replace(widest, recipe=recipe), self.survey, held_out).excluded.keys() - widest.excluded.keys()
            )
            if repaired:
                self.base = self.base.with_rules(*(Rule(name, activations=FLOAT) for name in sorted(repaired)))
                self._plan_formats(graph, fitted)
        errors = [estimate_errors(plan, held_out.head(WEIGHED_SAMPLES)) for plan in self.plans]
        costs = [_layer_bytes(plan) for plan in self.plans]
        self.layers = [name for name in self.free if name in costs[0]]
        cost = np.array([[found[name] for found in costs] for name in self.layers]).reshape(-1, len(formats))
        error = np.array([[found.get(Source("weights", name), 0) for found in errors] for name in self.layers])
        self.choices = _frontier(cost, error.reshape(cost.shape))
        rest = to_graph(self.plans[0]).nbytes - int(cost[:, 0].sum())
        self.sizes = [rest + int(cost[np.arange(len(cost)), choice].sum()) for choice in self.choices]
        self.measure = functools.cache(self._measure)

    def recipe(self, index: int) -> Recipe:
        names = [self.formats[choice] for choice in self.choices[index]]
        usual = max(self.formats, key=names.count)
        rules = [Rule(layer, weights=name) for layer, name in zip(self.layers, names) if name != usual]
        return self.base.replace(weights=usual).with_rules(*rules)

    def _plan_formats(self, graph: Graph, fitted: Samples) -> None:
        recipes = [self.base.replace(weights=name) for name in self.formats]
        plan, self.survey = plan_activations(prepare(graph, recipes[0], None), fitted)
        moments = self.survey.moments(plan, fitted)
        self.free = [node.name for node in plan.graph.nodes if not plan.has_rule(node.name, "weights")]
        self.plans = [quantize_weights(plan.resetting(self.free, weights=name), moments) for name in self.formats]

    def _measure(self, index: int) -> tuple[float, float]:
        """An assignment's held-out value, and the least SQNR or change of accuracy that this assures."""
        chosen = {layer: self.plans[choice] for layer, choice in zip(self.layers, self.choices[index])}
        first = self.plans[0]
        weights = {slot: chosen.get(slot.node, first).weights[slot] for slot in first.weights}
        corrections = {name: chosen.get(name, first).corrections[name] for name in first.corrections}
        results = self.survey.beside(to_graph(replace(first, weights=weights, corrections=corrections)), self.held_out)
        if not self.by_accuracy:
            return _sqnr(np.concatenate([_energies(reading, outputs) for reading, outputs in results]))
        hits, name = [], first.graph.outputs[0]
        for reading, outputs in results:
            if reading.batch.labels is None:
                raise DataError("accuracy_drop= needs labels.")
            pair = (reading.outputs[name], outputs[name])
            hits.append(
                [accuracies(scores, reading.batch.labels, self.held_out.source.classes)["top-1"] for scores in pair]
            )
        before, after = np.concatenate(hits, axis=1)
        # A sample that turns right by luck would not do so on other data, so it offsets no loss.
        return float(after.mean()), -float(np.maximum(before * 1.0 - after, 0).mean())


def _energies(reading: Reading, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
    """The signal and noise as [sample, output, 2], or with one row if the outputs do not tell samples apart."""
    exact, size = {name: x for name, x in reading.outputs.items() if is_float(x.dtype)}, reading.batch.size
    rows: Sequence[Any] = range(size) if all(x.shape[:1] == (size,) for x in exact.values()) else [...]
    found = [[energies(name, x[row], outputs[name][row]) for name, x in exact.items()] for row in rows]
    return np.array(found).reshape(len(rows), len(exact), 2)


def _sqnr(powers: np.ndarray) -> tuple[float, float]:
    signal, noise = powers[:, powers[..., 0].sum(0) > 0].transpose(2, 0, 1)
    if not signal.size:
        raise DataError("tune needs a float output that is not all zeros.")
    ratios = noise.sum(0) / signal.sum(0)
    ratio = max(ratios.mean(), 1e-15)
    spread = ((noise - ratios * signal) / signal.mean(0)).mean(1)
    standard_error = spread.std(ddof=1) / np.sqrt(len(spread)) if len(spread) > 1 else ratio / 4
    return float(-10 * np.log10(ratio)), float(-10 * np.log10(ratio + CONFIDENCE * standard_error))


def _layer_bytes(plan: Plan) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for slot, weight in plan.weights.items():
        sizes[slot.node] = sizes.get(slot.node, 0) + sum(
            map(stored_bytes, (weight.codes, weight.scale, weight.zero_point))
        )
    return sizes


def _frontier(cost: np.ndarray, error: np.ndarray) -> list[np.ndarray]:
    """The choices of one column in each row that no other beats in both total cost and total error: a knapsack."""
    extra = cost - cost.min(1, keepdims=True)
    units = np.ceil(extra * (RESOLUTION / max(extra.max(1, initial=0).sum(), 1))).astype(int)
    budgets = np.arange(units.max(1, initial=0).sum() + 1)
    least, picks = np.zeros(len(budgets)), []
    for row_units, row_errors in zip(units, error):
        options = np.where(
            budgets >= row_units[:, None], least[budgets - row_units[:, None]] + row_errors[:, None], np.inf
        )
        least = options.min(0)
        picks.append(options.argmin(0))
    left, choices = budgets[np.diff(least, prepend=np.inf) < 0], []
    for row_units, pick in zip(units[::-1], picks[::-1]):
        choices.append(pick[left])
        left = left - row_units[pick[left]]
    found = np.array(choices[::-1], int).reshape(len(cost), len(left)).T
    return sorted(found, key=lambda choice: cost[np.arange(len(cost)), choice].sum())
