"""How good a graph is, by itself and beside the float model that it came from."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jgraph import backends
from jgraph.analysis.classification import accuracies, agreement
from jgraph.analysis.scores import Metric, Score, UserMetric, mean_score
from jgraph.data import Batch, batches
from jgraph.errors import DataError, GraphError, suggest
from jgraph.ir import Graph
from jgraph.numerics.arrays import is_float
from jgraph.numerics.noise import decibels, energies
from jgraph.ops.quantization import Affine, DynamicQuantize
from jgraph.tables import Bytes, Decibels, Percent, Table, Tabular

MODES = {
    "integer": "in integer mode, with the target runtime's own arithmetic",
    "fake-quant": "in fake-quant mode, which simulates quantization in float",
    "float": "in float",
}
ACCURACIES = ("top-1", "top-5")


@dataclass(frozen=True, repr=False)
class Evaluation(Tabular):
    """What `evaluate` measured. Whatever needs labels or a reference is None or empty without them.

    Attributes:
        mode: "integer", "fake-quant" or "float".
        scores: "top-1", "top-5" and the user's metrics, by name.
        agreement: The share of predicted classes that equal the reference's.
        sqnr: Each float output's signal-to-noise ratio against the reference, in dB.
        size: The bytes of the graph's constants, as a file stores them.
        remarks: Why something could not be measured.
    """

    samples: int
    mode: str
    scores: dict[str, Score]
    agreement: float | None
    sqnr: dict[str, float]
    size: int
    reference_size: int | None
    remarks: tuple[str, ...] = ()

    @property
    def top1(self) -> float | None:
        return self.scores["top-1"].value if "top-1" in self.scores else None

    @property
    def top5(self) -> float | None:
        return self.scores["top-5"].value if "top-5" in self.scores else None

    def notes(self) -> list[str]:
        return [f"Evaluated on {self.samples:,} sample{'s' * (self.samples > 1)} {MODES[self.mode]}.", *self.remarks]

    def tables(self) -> list[Table]:
        rows = [_score_row(name, score) for name, score in self.scores.items()]
        if self.agreement is not None:
            rows.append(("top-1 agreement", Percent(self.agreement), None, None, None))
        rows += [(f"SQNR of {name}", Decibels(value), None, None, None) for name, value in self.sqnr.items()]
        if self.reference_size is None:
            return [Table("Evaluation", ("measure", "model"), [*(row[:2] for row in rows), ("size", Bytes(self.size))])]
        ratio = f"{self.size / self.reference_size:.2f}× the size" if self.reference_size else None
        rows.append(("size", Bytes(self.size), Bytes(self.reference_size), None, ratio))
        return [Table("Evaluation", ("measure", "model", "reference", "difference", "verdict (95% interval)"), rows)]


def _score_row(name: str, score: Score) -> tuple[Any, ...]:
    kind, spec = (Percent, "+.2%") if name in ACCURACIES else (float, "+.3g")
    if score.reference is None or score.interval is None:
        return name, kind(score.value), None, None, None
    low, high = score.interval
    verdict = ("higher" if low > 0 else "lower") if score.significant else "within noise"
    values = map(kind, (score.value, score.reference, score.value - score.reference))
    return name, *values, f"{verdict} ({low:{spec}} to {high:{spec}})"


def evaluate(
    graph: Graph,
    data: Any,
    *,
    labels: Any = None,
    reference: Graph | None = None,
    metric: Metric | Mapping[str, Metric] | None = None,
    output: str | None = None,
    integer: bool | None = None,
    batch_size: int | None = None,
    device: Any = None,
    mesh: Any = None,
) -> Evaluation:
    """Runs a graph over the data once, and measures it.

    Args:
        labels: Class numbers, which give top-1 and top-5 accuracy, or whatever `metric` takes.
        reference: The float graph. It gives agreement, SQNR, and each score's difference with its 95% interval.
        metric: A function `metric(outputs, labels)`, or several by name. It gives a value per sample, or one number.
        output: The output that holds the class scores; the first by default.
        integer: Whether to use the target's integer arithmetic. By default, wherever it has kernels for the graph.
    """
    if output is not None and output not in graph.outputs:
        raise GraphError(f"the graph has no output {output!r}. {suggest(output, graph.outputs)}")
    if reference is not None:
        check_comparable(graph, reference)
    source = batches(graph, data, labels=labels, batch_size=batch_size)
    metrics = metric if isinstance(metric, Mapping) else {_name(metric): metric} if metric else {}
    tally = _Tally(output or graph.outputs[0], metrics, source.classes, labels is not None and not metrics)
    graphs = [graph] if reference is None else [graph, reference]
    modes = [_mode(each, integer) for each in graphs]
    runs = [
        backends.compile(each, outputs=graph.outputs, integer=mode == "integer", device=device, mesh=mesh)
        for each, mode in zip(graphs, modes)
    ]
    # Filling up a short last batch costs less than compiling for its size.
    fillable = all(graph.descriptors[name].dynamic[:1] not in ((), (None,)) for name in graph.inputs)
    fillable, rows = fillable and all(map(backends.keeps_samples_apart, graphs)), 0
    for batch in source.once("Evaluating"):
        if fillable:
            rows = max(rows, batch.size)
            batch = batch.filled(rows)
        tally.add(batch, [_fetch(graph.outputs, run(batch.inputs), batch) for run in runs])
    return tally.evaluation(modes[0], graph.nbytes, None if reference is None else reference.nbytes)


def check_comparable(graph: Graph, reference: Graph) -> None:
    """Refuses a reference that does not have the graph's inputs and outputs."""
    if not isinstance(reference, Graph):
        raise GraphError(f"the reference is a {type(reference).__name__}, not a Graph. Read a file with jg.load.")
    if set(graph.inputs) != set(reference.inputs) or not set(graph.outputs) <= set(reference.descriptors):
        raise GraphError(
            f"the model maps {list(graph.inputs)} to {list(graph.outputs)}, and the reference maps "
            f"{list(reference.inputs)} to {list(reference.outputs)}. It must be the model's float original."
        )


def _name(metric: Any) -> str:
    name = getattr(metric, "__name__", "")
    return name if name.isidentifier() else "metric"


def _mode(graph: Graph, integer: bool | None) -> str:
    if not any(isinstance(node.op, Affine | DynamicQuantize) for node in graph.nodes):
        return "float"
    return "integer" if (backends.has_integer_kernels(graph) if integer is None else integer) else "fake-quant"


def _fetch(names: tuple[str, ...], result: Any, batch: Batch) -> dict[str, np.ndarray]:
    """A run's outputs on the host, without the rows that only filled the batch."""
    outputs = {}
    for name in names:
        value = batch.trim(np.asarray(result[name] if len(names) > 1 else result))
        if is_float(value.dtype) and (found := np.argwhere(np.isnan(value))).size:
            sample = batch.start + (found[0, 0] if value.shape[:1] == (batch.size,) else 0)
            raise DataError(f"the output {name!r} has NaN for sample {sample} (counting from 0), so it has no score.")
        outputs[name] = value
    return outputs


class _Tally:
    """Sums over batches. Of each sample it keeps only its scores."""

    def __init__(
        self, output: str, metrics: Mapping[str, Metric], classes: tuple[str, ...] | None, needs_accuracy: bool
    ) -> None:
        self._output, self._classes, self._needs_accuracy = output, classes, needs_accuracy
        self._metrics = {name: UserMetric(name, metric) for name, metric in metrics.items()}
        self._samples = 0
        self._hits: dict[str, list[np.ndarray]] = defaultdict(list)
        self._no_accuracy = ""
        self._agreements: list[np.ndarray] = []
        self._energies: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def add(self, batch: Batch, results: list[dict[str, np.ndarray]]) -> None:
        self._samples += batch.size
        if len(results) > 1:
            self._compare(results[0], results[1], batch.labels)
        if batch.labels is not None and not self._no_accuracy:
            self._classify(results, batch.labels)
        for metric in self._metrics.values():
            metric.add(results, batch.labels, batch.size)

    def evaluation(self, mode: str, size: int, reference_size: int | None) -> Evaluation:
        scores = {name: mean_score(*np.concatenate(hits, axis=1)) for name, hits in self._hits.items()}
        scores |= {name: metric.score() for name, metric in self._metrics.items()}
        agreed = float(np.concatenate(self._agreements).mean()) if self._agreements else None
        sqnr = {name: float(decibels(*sums)) for name, sums in self._energies.items()}
        remarks = (f"No accuracy: {self._no_accuracy}",) if self._no_accuracy and not self._metrics else ()
        return Evaluation(self._samples, mode, scores, agreed, sqnr, size, reference_size, remarks)

    def _classify(self, results: list[dict[str, np.ndarray]], labels: np.ndarray) -> None:
        try:
            hits = [accuracies(result[self._output], labels, self._classes) for result in results]
        except DataError as error:
            if self._needs_accuracy:
                raise
            self._no_accuracy = str(error)  # Labels that merely came with the data need not be classes.
            self._hits.clear()
            return
        for name in hits[0]:
            self._hits[name].append(np.array([each[name] for each in hits]))

    def _compare(self, result: dict[str, np.ndarray], expected: dict[str, np.ndarray], labels: Any) -> None:
        for name, value in result.items():
            measured = energies(name, expected[name], value)
            if is_float(value.dtype):
                self._energies[name] += measured
        if (agreed := agreement(result[self._output], expected[self._output], labels)) is not None:
            self._agreements.append(agreed)
