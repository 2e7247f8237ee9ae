"""Which of an ONNX graph's nodes are needed, and in which order they can run."""

import heapq
from collections.abc import Iterable, Iterator, Sequence

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto

from jgraph.errors import GraphError


def domain_of(entry: NodeProto | FunctionProto | OperatorSetIdProto) -> str:
    """The domain, with "" for ONNX's own under both its names."""
    return "" if entry.domain == "ai.onnx" else entry.domain


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH)


def reads(node: NodeProto) -> list[str]:
    """The tensors that a node takes as inputs, or that its subgraphs take from around it."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in used if name not in own]
    return names


def needed_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """The nodes behind these outputs, in the file's order as far as each comes after those it reads."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise GraphError(f"two nodes write the tensor {name!r}.")
    waits_for: dict[int, set[int]] = {}
    readers: dict[int, list[int]] = {}
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (index := pending.pop()) not in waits_for:
            waits_for[index] = {producers[name] for name in reads(nodes[index]) if name in producers}
            pending.extend(waits_for[index])
            for source in waits_for[index]:
                readers.setdefault(source, []).append(index)
    ready = sorted(index for index, sources in waits_for.items() if not sources)
    order: list[int] = []
    while ready:
        order.append(source := heapq.heappop(ready))
        for index in readers.get(source, ()):
            waits_for[index].remove(source)
            if not waits_for[index]:
                heapq.heappush(ready, index)
    if len(order) < len(waits_for):
        node = nodes[_on_cycle(waits_for)]
        raise GraphError(f"the graph has a cycle: node {node.name or node.output[0]!r} needs its own output.")
    return [nodes[index] for index in order]


def _on_cycle(waits_for: dict[int, set[int]]) -> int:
    """A node on a cycle: going back through what is still waited for must come to one a second time."""
    index = next(index for index, sources in waits_for.items() if sources)
    seen: set[int] = set()
    while index not in seen:
        seen.add(index)
        index = min(waits_for[index])
    return index
