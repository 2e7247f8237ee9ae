"""Decides what to judge in a graph's outputs, from the ops that make them.

An output of real values is judged by its error against its spread, and so is each tensor that a Concat joins into it,
since boxes would hide the error of the scores beside them. Labels, indices and masks are judged by agreement. Few
samples say little about agreement, so the scores behind such a decision are judged too.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from jgraph import ops
from jgraph.ir import Graph, Node
from jgraph.ir.range_rules import SameAsInput
from jgraph.numerics.arrays import is_float
from jgraph.ops.reductions import ArgExtreme
from jgraph.quantization.placement.flow import activations

# With fewer columns, a regression keeps its largest column as easily as a classifier keeps its class.
FEWEST_CLASSES = 4
# Scores with more axes than [sample, class] are taken for next-token logits if there are this many classes.
SMALLEST_VOCABULARY = 1000
# A TopK of more values picks candidates, as in a detector. Their order changes with any error, and does not matter.
LONGEST_RANKING = 10

# What may lie between a classifier's last layer and its scores.
_AFTER_LAST_LAYER = (ops.GlobalAveragePool, ops.AveragePool, ops.ReduceMean, ops.Add, ops.Cast)


@dataclass(frozen=True)
class Scores:
    """A tensor whose greatest value along `axis` is a prediction; or its least, if `sign` is -1."""

    tensor: str
    axis: int = -1
    sign: int = 1


@dataclass(frozen=True)
class Part:
    """One thing to judge.

    Attributes:
        output: The graph's output that it belongs to.
        tensor: The tensor that is compared with the float model's.
        kind: "values" must reach the floor, or else keep their predictions if they have `scores`. "labels" must agree:
            as their `scores` predict, or without those, as counted.
    """

    output: str
    tensor: str
    kind: Literal["values", "labels"]
    scores: Scores | None = None

    @property
    def measured(self) -> str:
        """The tensor whose noise stands for this part's. For labels, that is their scores if they have any."""
        return self.scores.tensor if self.kind == "labels" and self.scores else self.tensor


def find_parts(graph: Graph) -> tuple[Part, ...]:
    """All that is judged of a graph's outputs. Those that do not depend on the inputs' values are left out."""
    live = set(activations(graph))
    selected = _selected_candidates(graph)
    parts: list[Part] = []
    for output in graph.outputs:
        if output in selected:
            for source in _upstream(graph, output, lambda name: name in live and name not in selected):
                parts += _value_parts(graph, output, source, live)
        elif is_float(graph.descriptors[output].dtype):
            parts += _value_parts(graph, output, output, live)
        else:
            parts += _label_parts(graph, output, live)
    return tuple(dict.fromkeys(parts))


def judged_tensors(parts: tuple[Part, ...]) -> tuple[str, ...]:
    """The tensors that must be computed to judge these parts."""
    names = [part.tensor for part in parts] + [part.scores.tensor for part in parts if part.scores]
    return tuple(dict.fromkeys(names))


def _value_parts(graph: Graph, output: str, tensor: str, live: set[str]) -> list[Part]:
    if tensor not in live or tensor in graph.inputs:
        return []
    joined = [name for name in _joined(graph, tensor) if name in live and name not in graph.inputs]
    if len(joined) == 1 and not isinstance(getattr(_maker(graph, tensor), "op", None), ops.Concat):
        return [Part(output, tensor, "values", _class_scores(graph, tensor))]
    return [Part(output, name, "values") for name in (tensor, *joined)]


def _label_parts(graph: Graph, output: str, live: set[str]) -> list[Part]:
    sources = list(_upstream(graph, output, live.__contains__))
    if len(sources) == 1:
        deciding = [node for node in graph.consumers(sources[0]) if isinstance(node.op, ArgExtreme)]
        if deciding and graph.descriptors[deciding[0].output].size == graph.descriptors[output].size:
            op = deciding[0].op
            assert isinstance(op, ArgExtreme)
            scores = _before_softmax(graph, sources[0]) or sources[0]
            return [Part(output, output, "labels", Scores(scores, op.axis, 1 if isinstance(op, ops.ArgMax) else -1))]
    parts = [part for source in sources for part in _value_parts(graph, output, source, live)]
    return [Part(output, output, "labels"), *parts] if sources else []


def _class_scores(graph: Graph, tensor: str) -> Scores | None:
    """The scores whose predictions a tensor holds, if it looks like a classifier's result."""
    shape = graph.descriptors[tensor].shape
    wide = [axis for axis, size in enumerate(shape) if size > 1]
    if not wide:
        return None
    maker = _maker(graph, tensor)
    if maker and isinstance(maker.op, ops.Softmax | ops.LogSoftmax):
        # A softmax at every position, as over a detector's anchors, is mostly background, which always agrees.
        is_one_per_sample = set(wide) <= {0, wide[-1]}
        return Scores(maker.inputs[0], maker.op.axis) if is_one_per_sample else None
    fewest = FEWEST_CLASSES if set(wide) <= {0, wide[-1]} else SMALLEST_VOCABULARY
    while maker and isinstance(maker.op, _AFTER_LAST_LAYER):
        data = [name for name in maker.inputs if name not in graph.constants]
        maker = _maker(graph, data[0]) if len(data) == 1 else None
    is_layer = maker is not None and isinstance(maker.op, ops.Gemm | ops.MatMul | ops.Conv)
    return Scores(tensor, wide[-1]) if is_layer and shape[wide[-1]] >= fewest else None


def _before_softmax(graph: Graph, tensor: str) -> str | None:
    node = graph.producer(tensor)
    return node.inputs[0] if node and isinstance(node.op, ops.Softmax | ops.LogSoftmax) else None


def _maker(graph: Graph, tensor: str) -> Node | None:
    """The node that computes a tensor's values, looking past those that only rearrange all of them or cast them."""
    node = graph.producer(tensor)
    while node and (isinstance(node.op.ranges, SameAsInput) or isinstance(node.op, ops.Cast)):
        if graph.descriptors[node.inputs[0]].size != graph.descriptors[node.output].size:
            break
        node = graph.producer(node.inputs[0])
    return node


def _joined(graph: Graph, tensor: str) -> list[str]:
    """The tensors that Concats join into this one; or else itself."""
    node = _maker(graph, tensor)
    if node is None or not isinstance(node.op, ops.Concat):
        return [tensor]
    return [leaf for name in node.inputs for leaf in _joined(graph, name)]


def _upstream(graph: Graph, tensor: str, is_wanted: Callable[[str], bool]) -> Iterator[str]:
    """The nearest wanted tensors whose values lead to this one."""
    waiting, seen = [tensor], {tensor}
    while waiting:
        node = graph.producer(waiting.pop())
        for name in node.inputs if node and node.op.reads_values else ():
            if name not in seen:
                seen.add(name)
                if is_wanted(name):
                    yield name
                else:
                    waiting.append(name)


def _selected_candidates(graph: Graph) -> set[str]:
    """The tensors that follow from a long TopK."""
    selected: set[str] = set()
    for node in graph.nodes:
        is_long_ranking = (
            isinstance(node.op, ops.TopK) and graph.descriptors[node.output].shape[node.op.axis] > LONGEST_RANKING
        )
        has_weights = any(node.inputs[index] in graph.constants and index for index, _ in graph.weight_inputs(node))
        # A layer with weights after the selection must still be judged, so its results count as they are.
        if is_long_ranking or not (has_weights or selected.isdisjoint(node.inputs)):
            selected.update(node.outputs)
    return selected
