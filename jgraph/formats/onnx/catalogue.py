"""Which ONNX ops can be read, and by what."""

import functools
from collections.abc import Iterable, Sequence

from onnx import FunctionProto, NodeProto

from jgraph.errors import UnsupportedError
from jgraph.formats import limits
from jgraph.formats.onnx.ordering import needed_nodes, subgraphs
from jgraph.formats.onnx.readers import READERS
from jgraph.formats.onnx.scope import Reader, Source, domain_of


class Catalogue:
    """The readers of ONNX's ops, and of one model's own functions."""

    def __init__(self, functions: Iterable[FunctionProto]) -> None:
        self._functions = {(domain_of(f), f.name, f.overload): f for f in functions}
        self._sizes: dict[tuple[str, str, str], int] = {}
        self._unsupported: dict[str, list[NodeProto]] = {}

    def find(self, node: NodeProto) -> Reader:
        if function := self._functions.get(_function_key(node)):
            return functools.partial(Source.expand, function=function, defaults=function.attribute_proto)
        if _full_name(node) not in READERS:
            raise UnsupportedError(f"the model needs the op {_full_name(node)}, which jgraph does not support.")
        return READERS[_full_name(node)]

    def check(self, nodes: Sequence[NodeProto]) -> None:
        """Refuses a model that expands beyond the limits, and lists all its unsupported ops in one error."""
        self._count(nodes, 0)
        if not self._unsupported:
            return
        listed = "".join(
            f"\n  {name}: {len(found)} node{'s' * (len(found) > 1)}, such as {found[0].name or found[0].output[0]!r}"
            for name, found in sorted(self._unsupported.items())
        )
        cut = self._cut(nodes)
        advice = f"\nTo load what comes before them, cut the graph there: outputs={cut}." if cut else ""
        raise UnsupportedError(f"the model has ops that jgraph does not support:{listed}{advice}")

    def _count(self, nodes: Sequence[NodeProto], depth: int) -> int:
        """How many nodes these are once functions are expanded. Each function is visited once."""
        limits.check_nesting(depth)
        total = len(nodes)
        for node in nodes:
            key = _function_key(node)
            if function := self._functions.get(key):
                if key not in self._sizes:
                    self._sizes[key] = self._count(function.node, depth + 1)
                total += self._sizes[key]
            elif _full_name(node) not in READERS and node.output:
                self._unsupported.setdefault(_full_name(node), []).append(node)
            for graph in subgraphs(node):
                total += self._count(needed_nodes(graph.node, (value.name for value in graph.output)), depth + 1)
            limits.check_node_count(total)
        return total

    def _cut(self, nodes: Sequence[NodeProto]) -> list[str]:
        """The computed tensors that go into the first nodes that cannot be read."""
        unreadable = {node.output[0] for found in self._unsupported.values() for node in found}
        lost: set[str] = set()
        computed: set[str] = set()
        cut: list[str] = []
        for node in nodes:
            if node.output[0] in unreadable and lost.isdisjoint(node.input):
                cut += [name for name in node.input if name in computed]
            if node.output[0] in unreadable or not lost.isdisjoint(node.input):
                lost.update(filter(None, node.output))
            elif node.op_type != "Constant":
                computed.update(filter(None, node.output))
        return list(dict.fromkeys(cut))


def _function_key(node: NodeProto) -> tuple[str, str, str]:
    return domain_of(node), node.op_type, node.overload


def _full_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node) else node.op_type
