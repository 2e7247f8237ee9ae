"""Calibration data, cut to suit the graph and split into samples to fit to and samples to check on."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from jax.sharding import Mesh

from jgraph import backends
from jgraph.backends.devices import find_device
from jgraph.data import Batch, Batches, batches
from jgraph.ir import Graph
from jgraph.progress import track
from jgraph.quantization.placement.flow import activations

# How many values the largest activation of a batch should hold, so that a batch stays in the processor's cache.
CACHED_VALUES = 2**22
LARGEST_BATCH = 256
HELD_OUT_SHARE = 8

Result = TypeVar("Result")


@dataclass(frozen=True)
class Samples:
    """The samples numbered from `first` up to `end`, and where to run them.

    Attributes:
        piece: The size that batches are cut or filled to, if the graph lets their size change.
    """

    source: Batches
    piece: int | None
    first: int
    end: int
    device: Any = None
    mesh: Mesh | None = None

    @classmethod
    def of(cls, graph: Graph, data: Any, device: Any = None, mesh: Mesh | None = None, labels: Any = None) -> "Samples":
        source = batches(graph, data, labels=labels)
        inputs = [graph.descriptors[name] for name in graph.inputs]
        piece = None
        if all(found.ndim and found.dynamic[0] for found in inputs) and backends.keeps_samples_apart(graph):
            largest = max([1, *(graph.descriptors[name].size for name in activations(graph))]) / inputs[0].shape[0]
            wanted = min(CACHED_VALUES / largest, LARGEST_BATCH) * (1 if mesh is None else mesh.size)
            piece = _power_of_two(min(wanted, max(source.samples / HELD_OUT_SHARE, 1)))
            source = source.resized(piece)
            # Ready batches keep their size, and filling up small ones would multiply the work.
            piece = min(piece, _power_of_two(2 * round(source.samples / len(source)) - 1))
        return cls(source, piece, 0, source.samples, device, mesh)

    def __len__(self) -> int:
        return self.end - self.first

    def split(self, share: int = HELD_OUT_SHARE) -> tuple["Samples", "Samples | None"]:
        """The samples to fit to, and about one in `share` held out, if there are enough."""
        held = len(self) // share
        # Every piece size divides this step, so the split does not depend on it.
        step = _power_of_two(len(self) // HELD_OUT_SHARE)
        boundary = (self.end - held + step // 2) // step * step
        if not held or not self.piece:
            starts = [batch.start for batch in self.source if batch.start >= self.end - held]
            boundary = starts[0] if starts else self.end
        if boundary >= self.end:
            return self, None
        return replace(self, end=boundary), replace(self, first=boundary)

    def head(self, count: int) -> "Samples":
        """The first samples, or the batches that hold them."""
        return replace(self, end=min(self.end, self.first + count))

    def in_pieces(self, size: int) -> "Samples":
        """The same samples this many at a time, if the graph allows it."""
        return replace(self, source=self.source.resized(size), piece=size) if self.piece else self

    def read(self, description: str) -> Iterator[Batch]:
        """One pass, with a progress bar."""
        for batch in track(self.source, description, len(self.source)):
            if batch.start >= self.end:
                return
            if self.piece is None:
                yield from [batch] if batch.start >= self.first else []
                continue
            end = min(self.end - batch.start, batch.size)
            for offset in range(max(self.first - batch.start, 0), end, self.piece):
                size = min(self.piece, end - offset)
                # A short piece is filled up by repeating samples, which spares a compilation.
                rows = slice(offset, offset + size) if size == self.piece else offset + np.arange(self.piece) % size
                labels = None if batch.labels is None else batch.labels[offset : offset + size]
                yield Batch({name: x[rows] for name, x in batch.inputs.items()}, labels, batch.start + offset, size)

    def map(self, function: Callable[[Batch], Result], description: str) -> Iterator[Result]:
        """A jitted function's result for each batch, in order. On a CPU, each core takes a batch of its own."""
        pieces = self.read(description)
        side_by_side = self.mesh is None and find_device(self.device).platform == "cpu"
        # The first call runs alone, so that it alone compiles.
        yield from map(function, islice(pieces, 1))
        yield from backends.streamed(function, pieces) if side_by_side else map(function, pieces)

    def lower(self, graph: Graph, keep: tuple[str, ...] = ()) -> backends.Program:
        return backends.lower(graph, keep=keep, device=self.device, mesh=self.mesh)

    def place(self, program: backends.Program, batch: Batch) -> Any:
        return backends.place(program.pin(batch.inputs), self.device, self.mesh)

    def run(self, program: backends.Program, batch: Batch, params: Any = None) -> dict[str, np.ndarray]:
        """A program's outputs for a batch, with its own parameters or these."""
        outputs = _compiled(program.key, self.device, self.mesh)(params or program.params, self.place(program, batch))
        return {name: batch.trim(np.asarray(outputs[name])) for name in program.key.outputs}


@functools.lru_cache(maxsize=8)
def _compiled(code: Any, device: Any, mesh: Mesh | None) -> Callable[..., Any]:
    return backends.jit(code.apply, device, mesh=mesh)


def _power_of_two(limit: float) -> int:
    return 2 ** (max(int(limit), 1).bit_length() - 1)
