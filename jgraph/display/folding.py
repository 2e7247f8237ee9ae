"""Makes an outline short enough to read: runs of small ops become one box, and equal blocks are found."""

import heapq
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter

import numpy as np

from jgraph.display.outline import INPUT, Box
from jgraph.tables import like_names

LONGEST_BLOCK = 300
# Folding fewer boxes than this hides more than it helps.
LEAST_FOLDED = 4
NAMED_OPS = 3
_PRODUCTS = ("MatMul", "Gemm", "Einsum")


@dataclass(frozen=True)
class Repeat:
    """`count` equal blocks of `length` boxes, one after another from place `start`."""

    start: int
    length: int
    count: int

    @property
    def stop(self) -> int:
        return self.start + self.length * self.count


def fold_small_ops(boxes: Sequence[Box]) -> list[Box]:
    """With one box for each run of small ops, such as attention, and for like inputs, such as the layers of a cache."""
    groups = _small_runs(boxes)
    places = {box.name: place for place, box in enumerate(boxes) if box.op == INPUT}
    names = {}
    for pattern, inputs in like_names(places).items():
        if len(inputs) > 1:
            groups.append([places[name] for name in inputs])
            names[places[inputs[0]]] = f"{pattern} ({len(inputs)})"
    members = {place: [place] for place in range(len(boxes))}
    leader = list(range(len(boxes)))
    for group in groups:
        for place in group:
            leader[place] = group[0]
            del members[place]
        members[group[0]] = group
    sources = {
        first: list(dict.fromkeys(leader[s] for place in group for s in boxes[place].sources if leader[s] != first))
        for first, group in members.items()
    }
    position = {first: place for place, first in enumerate(_in_order(sources))}
    patterns = {
        name: pattern if len(group) == 1 else f"{pattern} ({len(group)})"
        for pattern, group in like_names(name for box in boxes for name, _ in box.outputs).items()
        for name in group
    }
    folded = []
    for first in position:
        box = _merged([boxes[place] for place in members[first]])
        outputs = tuple({patterns[name]: type_ for name, type_ in box.outputs}.items())
        feeders = tuple(position[source] for source in sources[first])
        folded.append(replace(box, name=names.get(first, box.name), sources=feeders, outputs=outputs))
    return folded


def _small_runs(boxes: Sequence[Box]) -> list[list[int]]:
    """Small ops that are wired together and lie behind equally many layers. So no layer comes between two of a run."""
    depths: list[int] = []
    runs: dict[int, list[int]] = {}
    for place, box in enumerate(boxes):
        depth = max((depths[source] for source in box.sources), default=0)
        depths.append(depth if box.is_small or box.op == INPUT else depth + 1)
        if not box.is_small:
            continue
        joined = {
            id(runs[source]): runs[source] for source in box.sources if source in runs and depths[source] == depth
        }
        run, *others = sorted(joined.values(), key=len, reverse=True) or [[]]
        for member in (*(member for other in others for member in other), place):
            run.append(member)
            runs[member] = run
    distinct = {id(run): run for run in runs.values()}
    return [sorted(run) for run in distinct.values() if len(run) >= LEAST_FOLDED]


def _in_order(sources: dict[int, list[int]]) -> list[int]:
    """Each after its sources, and otherwise in the order that they had."""
    sorter = TopologicalSorter(sources)
    sorter.prepare()
    ready: list[int] = []
    order = []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        order.append(heapq.heappop(ready))
        sorter.done(order[-1])
    return order


def _merged(run: Sequence[Box]) -> Box:
    outputs = tuple(output for box in run for output in box.outputs)
    if len(run) == 1 or run[0].op == INPUT:
        return replace(run[0], outputs=outputs)
    counts = Counter(box.op for box in run)
    products = [box for box in run if box.op in _PRODUCTS]
    softmax = next((box for box in run if box.op == "Softmax"), None)
    listed = ", ".join(list(counts)[:NAMED_OPS]) + (", …" if len(counts) > NAMED_OPS else "")
    title = f"Attention, {len(run)} ops" if softmax and products else f"{len(run)} ops: {listed}"
    reads_codes = all(box.reads_codes for box in products or run)
    return replace(run[-1], name=(softmax or run[-1]).name, op=title, reads_codes=reads_codes, outputs=outputs)


def find_repeats(boxes: Sequence[Box]) -> list[Repeat]:
    """Runs of blocks with the same ops, types and wiring, which do not overlap."""
    kinds: dict[Hashable, int] = {}
    looks = (box if box.op == INPUT else replace(box, name="", sources=(len(box.sources),)) for box in boxes)
    tokens = np.array([kinds.setdefault(look, len(kinds)) for look in looks])
    runs = []
    # A run of equal blocks is a stretch in which each box looks like the one a block's length later.
    for length in range(1, min(LONGEST_BLOCK, len(boxes) // 2) + 1):
        edges = np.flatnonzero(np.diff(tokens[:-length] == tokens[length:], prepend=False, append=False))
        starts = edges[::2]
        spans = edges[1::2] - starts
        long = spans >= max(length, LEAST_FOLDED)
        runs += [(span, length, start) for span, start in zip(spans[long].tolist(), starts[long].tolist())]
    repeats = []
    taken = np.zeros(len(boxes), bool)
    for span, length, start in sorted(runs, key=lambda run: (-run[0], run[1])):
        stop = start + span + length
        if (free := start + np.flatnonzero(~taken[start:stop])).size < 2 * length:
            continue
        repeat = _best_cut(boxes, int(free[0]), int(free[-1]) + 1, length)
        saving = repeat.stop - repeat.start - length
        if saving >= LEAST_FOLDED and not taken[repeat.start : repeat.stop].any() and _same_wiring(boxes, repeat):
            taken[repeat.start : repeat.stop] = True
            repeats.append(repeat)
    return repeats


def _best_cut(boxes: Sequence[Box], start: int, stop: int, length: int) -> Repeat:
    """Where the run has room left over, the blocks begin where the fewest boxes feed them from outside."""
    count, slack = divmod(stop - start, length)

    def feeders(first: int) -> int:
        return len({source for box in boxes[first : first + length] for source in box.sources if source < first})

    return Repeat(min(range(start, start + slack + 1), key=feeders), length, count)


def _same_wiring(boxes: Sequence[Box], repeat: Repeat) -> bool:
    def wiring(first: int) -> list[list[int]]:
        return [[max(source - first, -1) for source in box.sources] for box in boxes[first : first + repeat.length]]

    return all(wiring(first) == wiring(repeat.start) for first in range(repeat.start, repeat.stop, repeat.length))
