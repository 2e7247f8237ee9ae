"""How good a graph is, by itself and beside the float model that it came from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

from jax.sharding import Mesh

from jgraph.analysis.choosing import KINDS, Evidence, check_measure, choose, labels_fit
from jgraph.analysis.measures import Accuracy, MeasureName
from jgraph.analysis.running import Mode, Results, Runner
from jgraph.analysis.scores import Metric, Score, UserMetric
from jgraph.backends.devices import DeviceLike
from jgraph.data import Data, Labels, batches
from jgraph.errors import GraphError, suggest
from jgraph.ir import Graph
from jgraph.numerics.arrays import is_float
from jgraph.numerics.noise import NoiseMeter
from jgraph.tables import Bytes, Decibels, Percent, Table, Tabular, counted, like_names, shorten
from jgraph.targets import Target, target_of

PERCENTAGES = ("top-1", "top-5", "top-1 agreement", "overlap", "detections kept")
# The measure is chosen from so many samples, or from fewer if their outputs hold so many values.
EVIDENCE_SAMPLES = 16
EVIDENCE_VALUES = 2**22


@dataclass(frozen=True, repr=False)
class Evaluation(Tabular):
    """What `evaluate` measured. Whatever needs labels or a reference is None or empty without them.

    Attributes:
        samples: How many samples were run.
        mode: "integer", "fake-quant" or "float".
        scores: The measure's scores, such as "top-1", "perplexity" or "AP50", and the user's metrics, by name.
        agreement: The share of predicted classes or tokens that equal the reference's.
        sqnr: Each float output's signal-to-noise ratio against the reference, in dB.
        size: The bytes of the graph's constants, as a file stores them.
        reference_size: Those of the reference.
        remarks: Why something could not be measured.
        measure: "top-1", "perplexity", "cosine", "overlap", "ap", or "sqnr" if none of those fits.
        output: The output that the measure is of.
        target: The runtime whose arithmetic integer mode follows.

    Example:
        >>> import numpy as np, jgraph as jg
        >>> graph = (jg.Stream((None, 3)) << jg.layers.Softmax()).build()
        >>> result = jg.evaluate(graph, np.eye(3), labels=np.array([0, 1, 0]))
        >>> result.measure, round(result.top1, 2)
        ('top-1', 0.67)
    """

    samples: int
    mode: Mode
    scores: dict[str, Score]
    agreement: float | None
    sqnr: dict[str, float]
    size: int
    reference_size: int | None
    remarks: tuple[str, ...] = ()
    measure: MeasureName = "sqnr"
    output: str = ""
    target: str = ""

    @property
    def top1(self) -> float | None:
        """The share of samples whose label has the highest score."""
        return self.scores["top-1"].value if "top-1" in self.scores else None

    @property
    def top5(self) -> float | None:
        """The share of samples whose label is among the five highest scores."""
        return self.scores["top-5"].value if "top-5" in self.scores else None

    def notes(self) -> list[str]:
        arithmetic = {
            "integer": f"in integer mode, with the arithmetic of {self.target}",
            "fake-quant": "in fake-quant mode, which simulates quantization in float",
            "float": "in float",
        }[self.mode]
        subject = "The outputs are" if self.measure == "ap" else f"The output '{shorten(self.output)}' is"
        choice = f"{subject} measured as {KINDS[self.measure]}."
        return [f"Evaluated on {counted(self.samples, 'sample')} {arithmetic}.", choice, *self.remarks]

    def tables(self) -> list[Table]:
        rows = [_score_row(name, score) for name, score in self.scores.items()]
        if self.agreement is not None:
            rows.append(_score_row("top-1 agreement", Score(self.agreement)))
        for label, names in like_names(self.sqnr).items():
            title = f"SQNR of {label}" if len(names) == 1 else f"SQNR of {label} (worst of {len(names)})"
            rows.append((title, Decibels(min(self.sqnr[name] for name in names)), None, None, None))
        if self.reference_size is None:
            return [Table("Evaluation", ("measure", "model"), [*(row[:2] for row in rows), ("size", Bytes(self.size))])]
        ratio = f"{self.size / self.reference_size:.2f}× the size" if self.reference_size else None
        rows.append(("size", Bytes(self.size), Bytes(self.reference_size), None, ratio))
        return [Table("Evaluation", ("measure", "model", "reference", "difference", "verdict (95% interval)"), rows)]


def _score_row(name: str, score: Score) -> tuple[Any, ...]:
    kind, spec = (Percent, "+.2%") if name in PERCENTAGES else (float, "+.3g")
    if score.reference is None or score.interval is None:
        return name, kind(score.value), None, None, None
    low, high = score.interval
    verdict = ("higher" if low > 0 else "lower") if score.significant else "within noise"
    values = map(kind, (score.value, score.reference, score.value - score.reference))
    return name, *values, f"{verdict} ({low:{spec}} to {high:{spec}})"


def evaluate(
    graph: Graph,
    data: Data,
    *,
    labels: Labels | None = None,
    reference: Graph | None = None,
    measure: MeasureName | None = None,
    metric: Metric | Mapping[str, Metric] | None = None,
    output: str | None = None,
    integer: bool | None = None,
    target: Target | str | None = None,
    batch_size: int | None = None,
    device: DeviceLike = None,
    mesh: Mesh | None = None,
) -> Evaluation:
    """Runs a graph over the data once, and measures it in the way that fits its output.

    Args:
        graph: A float or quantized graph. If its inputs or outputs are integer codes, their real values are measured.
        data: Samples, in any form that `jg.data.batches` takes.
        labels: Class numbers, which give top-1 and top-5 accuracy, or whatever `metric` takes.
        reference: The float graph. It gives agreement, SQNR, and each score's difference with its 95% interval.
        measure: "top-1" for class scores, "perplexity" for next-token logits, "cosine" for embeddings, "overlap" for
            masks, "ap" for detections, or "sqnr" for none of these. By default it is chosen from the output.
        metric: A function `metric(outputs, labels)`, or several by name. It gives a value per sample, or one number.
        output: The output to measure; the first by default.
        integer: Whether to use the target's integer arithmetic. By default, wherever it has kernels for the graph.
        target: The runtime whose arithmetic that is, if not the graph's own.
        batch_size: Samples per batch.
        device: Where to run.
        mesh: Devices to split each batch across.

    Returns:
        The scores. Printing them, or showing them in a notebook, gives a table.

    Raises:
        DataError: The data, labels or measure do not fit the model, or an output holds NaN.
        GraphError: The reference has other inputs or outputs, or there is no such `output`.

    Example:
        >>> import numpy as np, jgraph as jg
        >>> graph = (jg.Stream((None, 8)) << jg.layers.Dense(4, name="logits")).build()
        >>> x = np.random.default_rng(0).normal(size=(64, 8))
        >>> result = jg.evaluate(jg.quantize(graph, recipe="w8"), x, reference=graph)
        >>> result.agreement > 0.9, result.sqnr["logits"] > 35
        (True, True)
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"evaluate takes a Graph, not a {type(graph).__name__}. Make one with jg.load or jg.trace.")
    if output is not None and output not in graph.outputs:
        raise GraphError(f"the graph has no output {output!r}. {suggest(output, graph.outputs)}")
    check_measure(measure)
    measured = output or graph.outputs[0]
    metrics = _user_metrics(metric)
    source = batches(graph, data, labels=labels, batch_size=batch_size).shared(mesh)
    runner = Runner(graph, reference, integer, target, device, mesh)
    varying = runner.dense != graph.outputs
    # Detections do not always say which image they are of.
    remaining = runner.results(source.resized(1) if varying else source)
    first = _first_results(remaining)
    evidence = Evidence(reference or graph, graph.outputs, measured, source, first, varying)
    needs_accuracy = labels is not None and not metrics
    kind, measures = choose(evidence, measure, may_be_detections=output is None, has_classes=needs_accuracy)
    accuracy = Accuracy(measured, source.classes, required=needs_accuracy)
    if needs_accuracy or kind == "top-1" or (kind in ("perplexity", "overlap") and labels_fit(evidence)):
        measures.insert(0, accuracy)
    meters = {name: NoiseMeter(name) for name in runner.dense if reference is not None}
    samples = 0
    for results in chain(first, remaining):
        samples += results.batch.size
        for name, meter in meters.items():
            found, expected = (outputs[name] for outputs in results.outputs)
            meter.add(expected, found)
        for each in measures:
            each.add(results)
        own_outputs = [{name: outputs[name] for name in graph.outputs} for outputs in results.outputs]
        for user_metric in metrics.values():
            user_metric.add(own_outputs, results.batch.labels, results.batch.size)
    scores = {name: score for each in measures for name, score in each.scores().items()}
    agreement = scores.pop("top-1 agreement", None)
    return Evaluation(
        samples,
        runner.mode,
        scores | {name: user_metric.score() for name, user_metric in metrics.items()},
        agreement.value if agreement else None,
        {name: float(meter.sqnr) for name, meter in meters.items() if is_float(first[0].outputs[0][name].dtype)},
        graph.nbytes,
        None if reference is None else reference.nbytes,
        tuple(remark for each in measures if each is not accuracy or not metrics for remark in each.remarks()),
        kind,
        measured,
        target_of(graph, target).name,
    )


def _user_metrics(metric: Metric | Mapping[str, Metric] | None) -> dict[str, UserMetric]:
    if metric is None:
        return {}
    if not isinstance(metric, Mapping):
        name = getattr(metric, "__name__", "")
        metric = {name if name.isidentifier() else "metric": metric}
    return {name: UserMetric(name, function) for name, function in metric.items()}


def _first_results(results: Iterator[Results]) -> list[Results]:
    first = []
    values = 0
    for each in results:
        first.append(each)
        values += sum(value.size for value in each.outputs[0].values())
        if each.batch.start + each.batch.size >= EVIDENCE_SAMPLES or values >= EVIDENCE_VALUES:
            break
    return first
