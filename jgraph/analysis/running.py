"""Runs a model and its reference on the same batches, and gives their outputs as real values in one layout."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh

from jgraph import backends
from jgraph.backends.devices import DeviceLike
from jgraph.data import Batch, Batches
from jgraph.data.batching import SlicedBatches, filled
from jgraph.data.fitting import Inputs, convert, fits
from jgraph.errors import DataError, GraphError
from jgraph.ir import Descriptor, Graph
from jgraph.ir.graph import nested_nodes
from jgraph.numerics import dequantize
from jgraph.numerics.arrays import is_float
from jgraph.ops.quantization import Affine, DynamicFakeQuant, DynamicQuantize
from jgraph.passes.host import split_at_host
from jgraph.targets import Target

Mode = Literal["integer", "fake-quant", "float"]
Outputs = dict[str, np.ndarray]

# A call costs more than a tiny model does. So it takes as many samples as keep the largest tensor within this many
# values, which fit in a core's cache.
CACHED_VALUES = 2**19
MOST_SAMPLES = 1024


@dataclass(frozen=True)
class Results:
    """One batch, and the outputs for it under the model's names: the model's, and then the reference's if any."""

    batch: Batch
    outputs: tuple[Outputs, ...]


class Runner:
    """A model, and perhaps a reference, compiled.

    Attributes:
        mode: The model's arithmetic.
        dense: The results that can be compared value by value. After an op such as NonMaxSuppression the number of
            rows varies, so the tensors that go into it stand in for the outputs.
    """

    def __init__(
        self,
        graph: Graph,
        reference: Graph | None,
        integer: bool | None,
        target: Target | str | None,
        device: DeviceLike,
        mesh: Mesh | None,
    ) -> None:
        self._graph = graph
        self._device = device
        self._mesh = mesh
        self._renamed = {} if reference is None else _reference_names(graph, reference)
        self._reference_inputs = None if reference is None else Inputs(reference)
        self.dense = graph.outputs
        if split := split_at_host(graph):
            crossing = split.head.outputs if split.head else ()
            self.dense = tuple(name for name in crossing if reference is None or name in reference.descriptors)
        self._names = tuple(dict.fromkeys((*graph.outputs, *self.dense)))
        self.mode = _mode(graph, integer, target)
        self._runs = [self._compile(graph, self._names, self.mode, target)]
        if reference is not None:
            names = [self._renamed.get(name, name) for name in self._names]
            self._runs.append(self._compile(reference, names, _mode(reference, integer, None), None))
        self._graphs = [graph] if reference is None else [graph, reference]

    def results(self, source: Batches) -> Iterator[Results]:
        """One pass over the data."""
        stacked = self._stacked_samples()
        if stacked > 1:
            return self._stacked_results(source, stacked)
        can_fill = all(found.ndim and found.dynamic[0] for found in source.inputs.values())
        can_fill = (
            can_fill and self.dense == self._graph.outputs and all(map(backends.keeps_samples_apart, self._graphs))
        )
        # A large batch is split among the cores. Small ones get a core each.
        is_small = False
        if can_fill and not any(any(found.dynamic[1:]) for found in source.inputs.values()):
            source = source.at_least(_samples_per_call(self._graph))
            is_small = isinstance(source, SlicedBatches) and source.batch_size <= _samples_per_call(self._graph)

        def results(batch: Batch) -> Results:
            return self._fetch(batch, [run(inputs) for run, inputs in zip(self._runs, self._inputs(batch))])

        batches = filled(source.once("Evaluating")) if can_fill else source.once("Evaluating")
        return backends.map_jitted(results, batches, self._device, self._mesh) if is_small else map(results, batches)

    def _stacked_samples(self) -> int:
        """How many samples to run in one call, where the models take only one."""
        for graph in self._graphs:
            ends = [graph.descriptors[name] for name in (*graph.inputs, *graph.outputs)]
            takes_one = all(end.dims[:1] == (1,) and not any(end.dynamic) for end in ends)
            is_plain = not any(node.op.subgraphs or node.op.runs_on_host for node in graph.nodes)
            # Under `vmap`, 64-bit values would be narrowed, and indices would not be checked.
            holds_reals = all(end.quantization or (is_float(end.dtype) and end.dtype.itemsize <= 4) for end in ends)
            if not (takes_one and is_plain and holds_reals):
                return 1
        if self._mesh is not None or any(run.launch.code.static_inputs for run in self._runs):
            return 1
        return _samples_per_call(self._graph)

    def _stacked_results(self, source: Batches, count: int) -> Iterator[Results]:
        call = _for_each_sample(self._device)

        def results(batch: Batch) -> Results:
            given = [{name: value[:, None] for name, value in inputs.items()} for inputs in self._inputs(batch)]
            found = [call(run, inputs) for run, inputs in zip(self._runs, given)]
            return self._fetch(batch, jax.tree.map(lambda value: np.asarray(value)[:, 0], found))

        return backends.map_jitted(results, source.stacked(count, "Evaluating"), self._device, None)

    def _compile(self, graph: Graph, names: Sequence[str], mode: Mode, target: Target | str | None) -> Any:
        options: dict[str, Any] = {"device": self._device, "mesh": self._mesh, "target": target}
        return backends.compile(graph, outputs=names, integer=mode == "integer", **options)

    def _inputs(self, batch: Batch) -> list[Outputs]:
        """The batch for each model. A float reference gets the real values that the model's codes stand for."""
        if self._reference_inputs is None:
            return [batch.inputs]
        inputs = {}
        for name, value in batch.inputs.items():
            theirs = self._renamed.get(name, name)
            own, wanted = self._graph.descriptors[name], self._reference_inputs[theirs]
            if own.quantization or wanted.quantization:
                value = batch.unrounded[name] if name in batch.unrounded else _real(value, own)
                value = convert(theirs, self._reference_inputs, value, batch.start + np.arange(len(value)))
            inputs[theirs] = _arranged(value, wanted)
        return [batch.inputs, inputs]

    def _fetch(self, batch: Batch, results: Sequence[Any]) -> Results:
        """The results on the host, without the rows that only filled the batch."""
        fetched = []
        for graph, result, renamed in zip(self._graphs, results, ({}, self._renamed)):
            outputs = {}
            for name in self._names:
                own = renamed.get(name, name)
                value = np.asarray(result[own] if isinstance(result, Mapping) else result)
                value = _arranged(_real(value, graph.descriptors.get(own)), self._graph.descriptors[name])
                outputs[name] = batch.trim(value) if name in self.dense else value
                _refuse_nan(name, outputs[name], batch)
            fetched.append(outputs)
        return Results(batch, tuple(fetched))


def _samples_per_call(graph: Graph) -> int:
    activations = (node.output for node in graph.nodes if node.input(0) not in graph.constants)
    largest = max((graph.descriptors[name].size for name in activations), default=1)
    per_sample = largest / max(graph.descriptors[graph.inputs[0]].shape[0], 1)
    return 2 ** int(np.log2(np.clip(CACHED_VALUES / max(per_sample, 1), 1, MOST_SAMPLES)))


@functools.cache
def _for_each_sample(device: DeviceLike) -> Callable[..., Any]:
    """Maps a compiled graph over a new first axis of its inputs. Kept, so that equal graphs compile only once."""
    return backends.jit(jax.vmap(lambda run, inputs: run(inputs), (None, 0)), device)


def check_comparable(graph: Graph, reference: Graph) -> None:
    """Refuses a reference that does not have the graph's inputs and outputs."""
    if not isinstance(reference, Graph):
        raise GraphError(f"the reference is a {type(reference).__name__}, not a Graph. Read a file with jg.load.")
    if set(graph.inputs) != set(reference.inputs) or not set(graph.outputs) <= set(reference.descriptors):
        raise GraphError(
            f"the model maps {list(graph.inputs)} to {list(graph.outputs)}, and the reference maps "
            f"{list(reference.inputs)} to {list(reference.outputs)}. It must be the model's float original."
        )


def _reference_names(graph: Graph, reference: Graph) -> dict[str, str]:
    """Other converters rename the ends. With one input and one output, there is no doubt which is which."""
    if isinstance(reference, Graph):
        ends = (graph.inputs, graph.outputs, reference.inputs, reference.outputs)
        if all(len(names) == 1 for names in ends) and graph.inputs != reference.inputs:
            return {graph.inputs[0]: reference.inputs[0], graph.outputs[0]: reference.outputs[0]}
    check_comparable(graph, reference)
    return {}


def _mode(graph: Graph, integer: bool | None, target: Target | str | None) -> Mode:
    if not _is_quantized(graph):
        return "float"
    if integer is None:
        integer = backends.has_integer_kernels(graph, target)
    return "integer" if integer else "fake-quant"


def _is_quantized(graph: Graph) -> bool:
    quantizers = Affine | DynamicQuantize | DynamicFakeQuant
    return any(isinstance(node.op, quantizers) for node in nested_nodes(graph.nodes))


def _real(value: np.ndarray, descriptor: Descriptor | None) -> np.ndarray:
    found = descriptor.quantization if descriptor else None
    return value if found is None else dequantize(value, found.scale, found.zero_point, axis=found.axis)


def _arranged(value: np.ndarray, descriptor: Descriptor) -> np.ndarray:
    """With its channels first or last, as the descriptor has them. A file's ends may differ in that from its source."""
    if value.ndim < 3:
        return value
    layouts = (value, np.moveaxis(value, 1, -1), np.moveaxis(value, -1, 1))
    return next((layout for layout in layouts if fits(descriptor, layout.shape, start=1)), value)


def _refuse_nan(name: str, value: np.ndarray, batch: Batch) -> None:
    if is_float(value.dtype) and np.isnan(value).any():
        row = np.argwhere(np.isnan(value))[0, 0] if value.shape[:1] == (batch.size,) else 0
        raise DataError(
            f"the output {name!r} has NaN for sample {batch.start + row} (counting from 0), so it has no score."
        )
