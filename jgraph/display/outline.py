"""A graph as people read it: its layers, without the bookkeeping between them, and which blocks repeat."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jgraph.ir import Graph, Node
from jgraph.ops import Dequantize, DynamicQuantize, FakeQuant, Quantize

LONGEST_BLOCK = 300
# Folding away fewer boxes than this hides more than it helps.
LEAST_SAVING = 4


@dataclass(frozen=True)
class Box:
    """An input or a layer.

    Attributes:
        types: Its outputs' types. A quantized one has the dtype of its codes.
        weights: Its weights' types, likewise.
        sources: The places in the outline of the boxes that feed it.
        reads_codes: Whether all its activations arrive quantized.
        outputs: The graph's outputs that it gives.
    """

    name: str
    op: str
    types: tuple[str, ...]
    weights: tuple[str, ...] = ()
    sources: tuple[int, ...] = ()
    reads_codes: bool = False
    quantized_weights: bool = False
    outputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Repeat:
    """`count` equal blocks of `length` boxes, one after another from place `start`."""

    start: int
    length: int
    count: int

    @property
    def stop(self) -> int:
        return self.start + self.length * self.count


def outline(graph: Graph) -> list[Box]:
    """The inputs and layers in order. Quantize and Dequantize become types, and shape arithmetic is left out."""
    types = {name: dict.fromkeys([str(graph.descriptors[name]), _stored_type(graph, name)]) for name in graph.inputs}
    boxes = [Box(name, "Input", tuple(types[name])) for name in graph.inputs]
    places = {name: place for place, name in enumerate(graph.inputs)}
    quantized: set[str] = set()
    for node in graph.nodes:
        activations = [name for name in node.inputs if name in places]
        if not activations or not node.op.reads_values:
            continue
        if _converts(node) and node.inputs[0] in places:
            places[node.output] = places[node.inputs[0]]
            quantized.add(node.output)
            continue
        weights = [node.inputs[index] for index, _ in graph.weight_inputs(node) if node.inputs[index] not in places]
        codes = [_codes(graph, name) for name in weights]
        places.update(dict.fromkeys(node.outputs, len(boxes)))
        boxes.append(
            Box(
                node.name,
                node.op.name,
                tuple(dict.fromkeys(_stored_type(graph, name) for name in node.outputs if name)),
                tuple(str(graph.descriptors[name]) for name in codes),
                tuple(dict.fromkeys(places[name] for name in activations)),
                reads_codes=quantized.issuperset(activations),
                quantized_weights=codes != weights,
            )
        )
    for name in graph.outputs:
        if name in places:
            boxes[places[name]] = replace(boxes[places[name]], outputs=(*boxes[places[name]].outputs, name))
    return boxes


def find_repeats(boxes: Sequence[Box]) -> list[Repeat]:
    """Runs of blocks with the same ops, types and wiring, which do not overlap."""
    kinds: dict[Hashable, int] = {}
    looks = (box if box.op == "Input" else replace(box, name="", sources=(len(box.sources),)) for box in boxes)
    tokens = np.array([kinds.setdefault(look, len(kinds)) for look in looks])
    runs = []
    for length in range(1, min(LONGEST_BLOCK, len(boxes) // 2) + 1):
        edges = np.flatnonzero(np.diff(tokens[:-length] == tokens[length:], prepend=False, append=False))
        starts, spans = edges[::2], edges[1::2] - edges[::2]
        long = spans >= max(length, LEAST_SAVING)
        runs += [(span, length, start) for span, start in zip(spans[long].tolist(), starts[long].tolist())]
    repeats, taken = [], np.zeros(len(boxes), bool)
    for span, length, start in sorted(runs, key=lambda run: (-run[0], run[1])):
        stop = start + span + length
        if (free := start + np.flatnonzero(~taken[start:stop])).size < 2 * length:
            continue
        repeat = _best_cut(boxes, int(free[0]), int(free[-1]) + 1, length)
        saving = repeat.stop - repeat.start - length
        if saving >= LEAST_SAVING and not taken[repeat.start : repeat.stop].any() and _same_wiring(boxes, repeat):
            taken[repeat.start : repeat.stop] = True
            repeats.append(repeat)
    return repeats


def _best_cut(boxes: Sequence[Box], start: int, stop: int, length: int) -> Repeat:
    """Where the run has room to spare, the blocks begin where the fewest boxes feed them from outside."""
    count, spare = divmod(stop - start, length)

    def feeders(first: int) -> int:
        return len({source for box in boxes[first : first + length] for source in box.sources if source < first})

    return Repeat(min(range(start, start + spare + 1), key=feeders), length, count)


def _same_wiring(boxes: Sequence[Box], repeat: Repeat) -> bool:
    def wiring(first: int) -> list[list[int]]:
        return [[max(source - first, -1) for source in box.sources] for box in boxes[first : first + repeat.length]]

    return all(wiring(first) == wiring(repeat.start) for first in range(repeat.start, repeat.stop, repeat.length))


def _converts(node: Node | None) -> bool:
    return node is not None and isinstance(node.op, Quantize | Dequantize | FakeQuant | DynamicQuantize)


def _stored_type(graph: Graph, tensor: str) -> str:
    descriptor, consumer = graph.descriptors[tensor], graph.sole_consumer(tensor)
    if consumer and isinstance(consumer.op, Quantize | DynamicQuantize):
        descriptor = replace(descriptor, dtype=graph.descriptors[consumer.output].dtype)
    return str(descriptor)


def _codes(graph: Graph, weight: str) -> str:
    source = graph.producer(weight)
    return source.inputs[0] if source and isinstance(source.op, Dequantize) else weight
