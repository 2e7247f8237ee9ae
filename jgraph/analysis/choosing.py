"""Chooses the measure that fits an output, from its shape and values, its name, and the op that gives it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np

from jgraph import ops
from jgraph.analysis.classification import accuracies
from jgraph.analysis.detections import AveragePrecision, find_reader
from jgraph.analysis.measures import Agreement, Cosine, Measure, MeasureName, Overlap, Perplexity
from jgraph.analysis.running import Outputs, Results
from jgraph.data import Batches
from jgraph.errors import DataError
from jgraph.ir import Graph
from jgraph.ir.range_rules import SameAsInput
from jgraph.numerics.arrays import is_float

# What each measure takes an output for.
KINDS: dict[MeasureName, str] = {
    "top-1": "class scores",
    "perplexity": "token scores",
    "cosine": "embeddings",
    "overlap": "masks",
    "ap": "detections",
    "sqnr": "plain values",
}

_CLASS_NAME = re.compile(r"logit|prob|score|class|label|softmax", re.IGNORECASE)
_EMBEDDING_NAME = re.compile(r"embed|feature|hidden|pooler", re.IGNORECASE)
_MASK_NAME = re.compile(r"mask|seg|logit|alpha", re.IGNORECASE)

LEAST_EMBEDDING = 16
# Embeddings are nearly always a multiple of this wide, and the number of classes seldom is.
EMBEDDING_STEP = 64
LEAST_MASK_SIDE = 8
MOST_MASK_CLASSES = 256
LEAST_VOCABULARY = 8192


@dataclass(frozen=True)
class Evidence:
    """The first few samples' results, and what else is known of the output.

    Attributes:
        graph: The reference, or else the model.
        names: The model's outputs.
        output: The one to measure.
        varying: Whether the outputs come after an op such as NonMaxSuppression, so that their rows are not samples.
    """

    graph: Graph
    names: tuple[str, ...]
    output: str
    source: Batches
    results: Sequence[Results]
    varying: bool

    def outputs(self) -> Outputs:
        """The reference's outputs, with those of the batches that have the first one's shape joined."""
        joined = {}
        for name in self.names:
            parts = [each.outputs[-1][name] for each in self.results]
            first = parts[0]
            alike = [part for part in parts if part.shape[1:] == first.shape[1:]]
            joined[name] = np.concatenate(alike) if len(alike) > 1 and first.ndim else first
        return joined


def check_measure(name: str | None) -> None:
    """Refuses a name that is no measure's."""
    if name is not None and name not in get_args(MeasureName):
        raise DataError(f"there is no measure {name!r}. Choose from {', '.join(get_args(MeasureName))}.")


def choose(
    evidence: Evidence, wanted: MeasureName | None, may_be_detections: bool, has_classes: bool
) -> tuple[MeasureName, list[Measure]]:
    """The measure that is wanted, or else the one that fits, and what computes it.

    Args:
        evidence: The first results.
        wanted: The user's choice.
        may_be_detections: Whether all outputs may be looked at, since the user named none.
        has_classes: Whether the user gave labels to score against, which settles that the output has classes.
    """
    outputs = evidence.outputs()
    name = evidence.output
    value = outputs[name]
    tokens = evidence.source.inputs.tokens
    if wanted == "ap" or (wanted is None and may_be_detections and not tokens.ids):
        if reader := find_reader(outputs, evidence.varying):
            return "ap", [AveragePrecision(reader)]
        if wanted:
            shapes = ", ".join(f"{name!r} {list(value.shape)}" for name, value in outputs.items())
            raise DataError(f"AP needs decoded boxes and scores from 0 to 1, and none are among the outputs {shapes}.")
    kind = wanted or _kind(evidence, value)
    if has_classes and not wanted and kind in ("cosine", "sqnr"):
        kind = "top-1"
    if kind == "top-1":
        return kind, [Agreement(name)]
    if kind == "perplexity":
        return kind, [Perplexity(name, tokens, predicts_next=bool(wanted) or not _repeats_its_input(evidence))]
    if kind == "cosine":
        return kind, [Cosine(name, tokens)]
    if kind == "overlap":
        return kind, [Overlap(name, _class_axis(evidence, value), threshold=0.5 if _are_shares(value) else 0)]
    return kind, []


def _kind(evidence: Evidence, value: np.ndarray) -> MeasureName:
    if not value.size or value.dtype.kind in "OUS":
        return "sqnr"
    if _is_mask(evidence, value):
        return "overlap"
    if not is_float(value.dtype):
        return "top-1"
    if _scores_tokens(evidence, value):
        return "perplexity"
    rows = value.reshape(*value.shape[:1], *(size for size in value.shape[1:] if size != 1)).astype(np.float32)
    if rows.ndim < 2:
        return "sqnr"
    named_for_classes = bool(_CLASS_NAME.search(evidence.output))
    if rows.ndim <= 3 and _are_probabilities(rows, -1):
        return "top-1"
    is_wide = rows.ndim <= 3 and rows.shape[-1] >= LEAST_EMBEDDING
    if is_wide and not named_for_classes and _is_surely_embedding(evidence, rows):
        return "cosine"
    if value.ndim == 3 and value.shape[-1] == 1:
        return "sqnr"  # One number for each anchor or time step.
    if labels_fit(evidence) or (named_for_classes and rows.ndim <= 3 and not _are_shares(rows)):
        return "top-1"
    if is_wide and any(given.shape[1:] == value.shape[1:] for given in evidence.results[0].batch.inputs.values()):
        return "sqnr"  # A reconstruction of the input.
    if is_wide and not named_for_classes and rows.shape[-1] % EMBEDDING_STEP == 0:
        return "cosine"
    return "top-1" if rows.ndim == 2 and not _has_unlike_columns(rows) else "sqnr"


def _is_surely_embedding(evidence: Evidence, rows: np.ndarray) -> bool:
    if _EMBEDDING_NAME.search(evidence.output) or np.allclose(np.linalg.norm(rows, axis=-1), 1, atol=0.02):
        return True
    node = evidence.graph.producer(evidence.output)
    while node and isinstance(node.op.ranges, SameAsInput):
        node = evidence.graph.producer(node.input(0))
    return node is not None and isinstance(node.op, ops.LayerNormalization | ops.RMSNormalization | ops.Tanh)


def _has_unlike_columns(rows: np.ndarray) -> bool:
    """Whether the columns are on scales so far apart that they are quantities of their own, which never compete."""
    if len(rows) < 8 or _are_shares(rows):
        return False
    sizes = np.sqrt(np.mean(np.square(rows), axis=0))
    sizes = sizes[sizes > 0]
    return bool(sizes.size > 1 and np.sort(sizes)[-1] > 10 * np.median(np.sort(sizes)[:-1]))


def labels_fit(evidence: Evidence) -> bool:
    """Whether the data has labels that could be classes of the output."""
    first = evidence.results[0]
    if first.batch.labels is None:
        return False
    try:
        accuracies(first.outputs[-1][evidence.output], first.batch.labels, None)
    except DataError:
        return False
    return True


def _scores_tokens(evidence: Evidence, value: np.ndarray) -> bool:
    """Whether there is a score for each word of the vocabulary at each token."""
    tokens = evidence.source.inputs.tokens
    if not tokens.ids or value.ndim != 3:
        return False
    ids = evidence.results[0].batch.inputs[tokens.ids]
    width = value.shape[-1]
    if value.shape[1] != ids.shape[1] or ids.max() >= width:
        return False
    graph = evidence.graph
    tables = [graph.descriptors[node.inputs[0]] for node in graph.nodes if isinstance(node.op, ops.Gather)]
    vocabulary = max((table.shape[0] for table in tables if table.ndim == 2), default=0)
    return width == vocabulary or width >= LEAST_VOCABULARY


def _repeats_its_input(evidence: Evidence) -> bool:
    """A masked language model scores the token that it is shown, and not the next."""
    first = evidence.results[0]
    tokens = evidence.source.inputs.tokens
    assert tokens.ids is not None
    ids = first.batch.trim(first.batch.inputs[tokens.ids])
    real = first.batch.trim(tokens.real_tokens(first.batch.inputs))
    return not tokens.named("cache") and np.mean((first.outputs[-1][evidence.output].argmax(-1) == ids)[real]) > 0.5


def _is_mask(evidence: Evidence, value: np.ndarray) -> bool:
    """Whether a model of images gives a class, or scores of classes, for each pixel of a map of the image."""
    # A decoder's cache has four axes too, but starts empty.
    image = next((x for x in evidence.results[0].batch.inputs.values() if x.ndim == 4 and x.size), None)
    if image is None or value.ndim not in (3, 4):
        return False
    image_axis = _channel_axis(image)
    image_sides = np.delete(image.shape, (0, image_axis))
    sides = np.array(value.shape[1:]) if value.ndim == 3 else np.delete(value.shape, (0, _map_axis(image, value)))
    zoom = sides / image_sides
    if sides.min() < LEAST_MASK_SIDE or not np.isclose(zoom[0], zoom[1], rtol=0.1):
        return False
    if not is_float(value.dtype):
        return len(np.unique(value)) <= 32 or bool(_MASK_NAME.search(evidence.output))
    axis = _class_axis(evidence, value)
    named = bool(_MASK_NAME.search(evidence.output))
    if axis is None:
        # A mask is nearly all 0 or 1, and a grey picture is not.
        return named or (_are_shares(value) and float(np.mean((value < 0.1) | (value > 0.9))) > 0.8)
    classes = value.shape[axis]
    is_picture = classes in (3, image.shape[image_axis])
    return (
        named or _are_probabilities(value, axis) or (not is_picture and classes <= MOST_MASK_CLASSES and zoom[0] == 1)
    )


def _class_axis(evidence: Evidence, value: np.ndarray) -> int | None:
    if value.ndim != 4:
        return None
    image = next((found for found in evidence.results[0].batch.inputs.values() if found.ndim == 4), value)
    axis = _map_axis(image, value)
    return axis if value.shape[axis] > 1 else None


def _channel_axis(image: np.ndarray) -> int:
    return 1 if image.shape[1] <= image.shape[3] else 3


def _map_axis(image: np.ndarray, value: np.ndarray) -> int:
    """An output's channel axis: where the image has its own, unless only the other leaves the image's proportions."""
    own = _channel_axis(image)
    height, width = np.delete(image.shape, (0, own))
    for axis in (own, 4 - own):
        rows, columns = np.delete(value.shape, (0, axis))
        if np.isclose(rows / height, columns / width, rtol=0.1):
            return axis
    return own


def _are_shares(value: np.ndarray) -> bool:
    return bool(value.min() >= 0 and value.max() <= 1)


def _are_probabilities(value: np.ndarray, axis: int) -> bool:
    """Also their logarithms."""
    shares = value if value.max() > 0 else np.exp(value)
    return _are_shares(shares) and np.allclose(shares.sum(axis, dtype=np.float32), 1, atol=0.05)
