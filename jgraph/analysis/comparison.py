"""Any tensor inside a quantized graph, beside the same tensor in float."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgraph import backends
from jgraph.analysis.evaluation import check_comparable, decibels
from jgraph.data import Batches, batches
from jgraph.errors import GraphError
from jgraph.ir import Graph
from jgraph.numerics import Format, dequantize
from jgraph.numerics.arrays import Array, is_float
from jgraph.ops.quantization import Affine
from jgraph.progress import track
from jgraph.tables import Decibels, Percent, Table, Tabular

# Both graphs hold every compared tensor of a batch at once.
BATCH_SIZE = 4
# How many samples' values `Comparison[name]` brings to the host.
PAIR_SAMPLES = 16

Range = tuple[float, float]


@dataclass(frozen=True)
class TensorError:
    """How far one tensor is from float, counting all the error that reaches it.

    Attributes:
        range: The least and greatest float value.
        clip: The least and greatest value that its codes can stand for; None if it is not quantized.
        clipped: The share of the float values outside `clip`.
    """

    name: str
    sqnr: float
    range: Range
    clip: Range | None
    clipped: float

    def row(self) -> tuple[Any, ...]:
        clipping = (*self.clip, Percent(self.clipped)) if self.clip else (None, None, None)
        return self.name, Decibels(self.sqnr), *self.range, *clipping


def _table(errors: Iterable[TensorError]) -> Table:
    columns = ("tensor", "SQNR", "float min", "float max", "clip min", "clip max", "clipped")
    return Table("Tensors", columns, [error.row() for error in errors], bars="SQNR")


@dataclass(frozen=True, eq=False, repr=False)
class TensorPair(Tabular):
    """One tensor's values for the first samples, in its declared layout, and its error over all of them."""

    error: TensorError
    reference: np.ndarray
    quantized: np.ndarray

    def tables(self) -> list[Table]:
        places = np.linspace(0, self.reference.size - 1, min(8, self.reference.size)).astype(int)
        values = [
            (str(list(map(int, index))), float(self.reference[index]), float(self.quantized[index]))
            for index in (np.unravel_index(place, self.reference.shape) for place in places)
        ]
        return [_table([self.error]), Table("Some values", ("index", "float", "quantized"), values)]


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Tabular):
    """Each tensor's error, in the order of the graph. `comparison[name]` gives a tensor's values."""

    errors: dict[str, TensorError]
    graph: Graph
    reference: Graph
    data: Batches
    device: Any = None

    def __getitem__(self, name: str) -> TensorPair:
        if name not in self.errors:
            return compare(self.graph, self.data, reference=self.reference, tensors=name, device=self.device)[name]
        runs = [backends.compile(each, outputs=name, device=self.device) for each in (self.reference, self.graph)]
        parts: list[list[np.ndarray]] = []
        for batch in self.data:
            values = [np.atleast_1d(run(batch.inputs)) for run in runs]
            if batch.start >= PAIR_SAMPLES or (parts and values[0].shape[1:] != parts[0][0].shape[1:]):
                break
            parts.append(values)
        return TensorPair(self.errors[name], *map(np.concatenate, zip(*parts)))

    def notes(self) -> list[str]:
        return [f"Fake-quant beside float on {self.data.samples:,} samples. SQNR counts all the error up to a tensor."]

    def tables(self) -> list[Table]:
        return [_table(self.errors.values())]


def compare(
    graph: Graph, data: Any, *, reference: Graph, tensors: str | Sequence[str] | None = None, device: Any = None
) -> Comparison:
    """Measures tensors of a quantized graph against those of the same name in the float one.

    Args:
        tensors: Their names. By default, every float activation that both graphs have.
    """
    check_comparable(graph, reference)
    if tensors is None:
        names = [name for name in _activations(reference) if _is_comparable(name, graph, reference)]
    else:
        names = [tensors] if isinstance(tensors, str) else list(tensors)
    for name in names:
        if not _is_comparable(name, graph, reference):
            found = f"{reference.descriptor(name)} in the reference and {graph.descriptor(name)} in the model"
            raise GraphError(f"the tensor {name!r} is {found}. Only float tensors of one shape can be compared.")
    source = batches(graph, data, batch_size=BATCH_SIZE)
    runs = [backends.compile(each, outputs=names, device=device) for each in (reference, graph)]
    clips = {name: clip_range(graph, name) for name in names}
    bounds = {name: np.array(clip or (-np.inf, np.inf), np.float32) for name, clip in clips.items()}
    totals, extremes = np.zeros((len(names), 4)), np.full((len(names), 2), -np.inf)
    for batch in track(source, "Comparing"):
        measured = jax.device_get(_measure(runs, batch.inputs, bounds))
        rows = np.array([measured[name] for name in names])
        totals, extremes = totals + rows[:, :4], np.maximum(extremes, rows[:, 4:])
    errors = {
        name: TensorError(name, decibels(signal, noise), (0 - depth, height), clips[name], outside / max(count, 1))
        for name, (signal, noise, outside, count), (depth, height) in zip(names, totals.tolist(), extremes.tolist())
    }
    return Comparison(errors, graph, reference, source, device)


def clip_range(graph: Graph, tensor: str) -> Range | None:
    """The real values of a tensor's least and greatest code, if it is quantized with one scale."""
    source = graph.producer(tensor)
    for node in [*([source] if source else []), *graph.consumers(tensor)]:
        scale, zero_point = (graph.constants.get(node.input(index)) for index in (1, 2))
        if isinstance(node.op, Affine) and scale is not None and zero_point is not None and scale.size == 1:
            codes = np.array(Format.of(zero_point.dtype).bounds).astype(zero_point.dtype)
            low, high = dequantize(codes, scale.reshape(()), zero_point.reshape(())).tolist()
            return low, high
    return None


def _activations(graph: Graph) -> list[str]:
    found = dict.fromkeys(graph.inputs)
    for node in graph.nodes:
        if node.op.reads_values and any(name in found for name in node.inputs):
            found.update(dict.fromkeys(node.outputs))
    return list(found)


def _is_comparable(name: str, *graphs: Graph) -> bool:
    first, second = (graph.descriptors.get(name) for graph in graphs)
    return bool(first and second and is_float(first.dtype) and is_float(second.dtype) and first.ndim == second.ndim)


@jax.jit
def _measure(runs: list[backends.Executable], inputs: dict[str, Array], bounds: dict[str, Array]) -> dict[str, Array]:
    results = [run(inputs) if len(bounds) > 1 else dict.fromkeys(bounds, run(inputs)) for run in runs]
    rows = {}
    for name, (low, high) in bounds.items():
        exact, found = (result[name].astype(jnp.float32) for result in results)
        signal, noise = jnp.where(jnp.isinf(exact), 0, exact), jnp.where(exact == found, 0, exact - found)
        sums = [jnp.sum(signal**2), jnp.sum(noise**2), jnp.sum((exact < low) | (exact > high), dtype=jnp.float32)]
        extremes = [-jnp.min(exact, initial=np.inf), jnp.max(exact, initial=-np.inf)]
        rows[name] = jnp.stack([*sums, jnp.float32(exact.size), *extremes])
    return rows
