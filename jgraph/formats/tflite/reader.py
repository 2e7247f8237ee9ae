"""A .tflite file as a graph."""

import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from jgraph import ops
from jgraph.errors import FileError, GraphError, UnsupportedError, suggest
from jgraph.formats import examples, limits
from jgraph.formats.examples import Inputs
from jgraph.formats.tflite.model import Model, Signature, Subgraph
from jgraph.formats.tflite.operators import AS_READ
from jgraph.formats.tflite.readers import READERS, called_subgraphs
from jgraph.formats.tflite.schema import FILE_IDENTIFIER, SCHEMA_VERSION
from jgraph.formats.tflite.scope import Scope, Value
from jgraph.ir import Descriptor, Graph, GraphBuilder
from jgraph.ir.descriptor import UNNAMED
from jgraph.ir.pruning import leading_to
from jgraph.targets import with_target

# Metadata of a graph whose ends the writer had moved to channels last.
CHANNELS_LAST_KEY = "tflite.channels_last"

Shapes = Mapping[str, Sequence[int]]


def read(
    path: Path, *, shapes: Shapes | None = None, outputs: Sequence[str] | None = None, signature: str | None = None
) -> Graph:
    """The graph in a .tflite file. See `jgraph.load`."""
    data = path.read_bytes()
    if data[4:8] != FILE_IDENTIFIER:
        raise FileError(f"'{path}' is damaged, or is not a .tflite model.")
    try:
        return _graph(data, path.stem, shapes or {}, outputs, signature)
    except struct.error as error:
        raise FileError(f"'{path}' is damaged: it points past its own end, so it may have been cut short.") from error


def entry_point(model: Model, key: str | None = None) -> Signature:
    """The signature of this name, or else what the interpreter runs by default, with a name for each of its ends."""
    signatures = model.signatures()
    if key is not None and key not in signatures:
        raise GraphError(f"the model has no signature {key!r}. {suggest(key, signatures)}")
    first = next((each for each in signatures.values() if each.subgraph == 0), Signature(0, {}, {}))
    chosen = first if key is None else signatures[key]
    subgraph, names = model.subgraph(chosen.subgraph), GraphBuilder()

    def named(positions: Sequence[int], given: Mapping[int, str], role: str) -> dict[int, str]:
        return {p: names.fresh(given.get(p) or subgraph.tensors[p].name or role) for p in dict.fromkeys(positions)}

    inputs = named(subgraph.inputs, chosen.inputs, "input")
    return Signature(chosen.subgraph, inputs, named(subgraph.outputs, chosen.outputs, "output"))


def _graph(data: bytes, name: str, shapes: Shapes, outputs: Sequence[str] | None, key: str | None) -> Graph:
    model = Model(data)
    if (version := model.root.Version()) != SCHEMA_VERSION:
        raise UnsupportedError(f"the model has schema version {version}, and jgraph reads version {SCHEMA_VERSION}.")
    ends = entry_point(model, key)
    subgraph = model.subgraph(ends.subgraph)
    if outputs is not None:
        ends = _cut(subgraph, ends, outputs)
    _check_operators(model, ends)
    declared = {end: _declared_input(model, subgraph, position) for position, end in ends.inputs.items()}
    candidates, names = _examples(declared, shapes), list(ends.outputs.values())
    graph = examples.build_at_an_example(candidates, lambda inputs: _build(model, ends, inputs, name), names)
    return _with_metadata(graph, model)


def _cut(subgraph: Subgraph, ends: Signature, outputs: Sequence[str]) -> Signature:
    """The ends of the part of a subgraph that computes the tensors with these names."""
    positions = {tensor.name: position for position, tensor in enumerate(subgraph.tensors) if tensor.name}
    positions |= {name: position for position, name in (*ends.inputs.items(), *ends.outputs.items())}
    for name in outputs:
        if name not in positions:
            raise GraphError(f"outputs= names {name!r}, which is no tensor of the model. {suggest(name, positions)}")
    wanted = {positions[name]: name for name in outputs}
    used = {*wanted, *(position for call in leading_to(subgraph.calls, wanted) for position in call.inputs)}
    return Signature(ends.subgraph, {p: name for p, name in ends.inputs.items() if p in used}, wanted)


def _check_operators(model: Model, ends: Signature) -> None:
    """Raises one error for all the operators that have no reader, and refuses subgraphs that expand without end."""
    missing: Counter[str] = Counter()
    sizes: dict[int, int] = {}

    def count(index: int, outputs: Sequence[int], depth: int) -> int:
        limits.check_nesting(depth)
        total = 0
        for call in leading_to(model.subgraph(index).calls, outputs):
            if call.code not in READERS:
                missing[call.code] += 1
            total += 1
            for called in called_subgraphs(call):
                if called not in sizes:
                    sizes[called] = count(called, model.subgraph(called).outputs, depth + 1)
                total += sizes[called]
        limits.check_node_count(total)
        return total

    count(ends.subgraph, list(ends.outputs), 0)
    if missing:
        listed = ", ".join(f"{code!r} ({number:,})" for code, number in sorted(missing.items()))
        raise UnsupportedError(
            f"the model has operators that jgraph cannot read: {listed}. "
            "If they come after the part that you need, cut the graph before them with outputs=."
        )


def _declared_input(model: Model, subgraph: Subgraph, position: int) -> Descriptor:
    tensor = subgraph.tensors[position]
    dynamic = [UNNAMED if free else None for free in tensor.free]
    if dynamic[:1] == [UNNAMED]:
        dynamic[0] = "batch"
    return Descriptor(tensor.shape, tensor.dtype, tuple(dynamic), model.quantization(subgraph, tensor))


def _examples(declared: Inputs, shapes: Shapes) -> list[Inputs]:
    """The inputs' example shapes to try. A converter writes 1 for a free size, which is a poor example of a length."""
    own = examples.with_shapes(declared, shapes)
    lengths = [size for each in declared.values() for size, name in zip(each.shape, each.dynamic) if name == UNNAMED]
    return [*examples.guesses(declared, shapes), own] if 1 in lengths else [own]


def _build(model: Model, ends: Signature, inputs: Inputs, name: str) -> GraphBuilder:
    builder = GraphBuilder(name)
    builder.reserve(ends.outputs.values())
    scope = Scope(model, model.subgraph(ends.subgraph), builder, READERS, names=ends.outputs)
    for position, end in ends.inputs.items():
        limits.check_tensor(end, inputs[end])
        scope.values[position] = Value(builder.input(end, inputs[end]), quantization=inputs[end].quantization)
    allowance = model.constant_bytes_left
    try:
        tensors = scope.read(list(ends.outputs))
    finally:
        model.constant_bytes_left = allowance  # Each attempt may make as much as the first.
    for end, tensor in zip(ends.outputs.values(), tensors):
        if tensor != end:
            builder.add(ops.Identity(), tensor, output=end)
    return builder


def _with_metadata(graph: Graph, model: Model) -> Graph:
    stored = model.about()
    metadata = {str(key): str(value) for key, value in stored.get("metadata", {}).items()}
    dequantized = (node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Dequantize))
    if any(codes not in graph.constants for codes in dequantized):
        metadata |= AS_READ
    if stored.get("channels_last"):
        metadata[CHANNELS_LAST_KEY] = "as read"
    graph = replace(graph, name=str(stored.get("name", graph.name)), metadata=metadata)
    return with_target(graph, str(stored.get("target", "litert")))
