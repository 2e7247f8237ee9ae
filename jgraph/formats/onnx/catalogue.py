"""Which reader takes each node, and how large a model is once its functions are expanded."""

import functools
from collections.abc import Iterable, Sequence

from onnx import FunctionProto, NodeProto

from jgraph.formats import limits
from jgraph.formats.onnx.ordering import domain_of, subgraphs
from jgraph.formats.onnx.readers import READERS
from jgraph.formats.onnx.scope import OnnxNode, Reader


class Catalogue:
    """The readers of ONNX's ops, and of one model's own functions."""

    def __init__(self, functions: Iterable[FunctionProto]) -> None:
        self._functions = {(domain_of(f), f.name, f.overload): f for f in functions}
        self._sizes: dict[tuple[str, str, str], int] = {}

    def find(self, node: NodeProto) -> Reader | None:
        """A node's reader, or None if jgraph lacks its op."""
        if function := self.function(node):
            return functools.partial(OnnxNode.expand, function=function, defaults=function.attribute_proto)
        return READERS.get(f"{node.domain}.{node.op_type}" if domain_of(node) else node.op_type)

    def function(self, node: NodeProto) -> FunctionProto | None:
        """The model's own function that a node calls, if any."""
        return self._functions.get(_function_key(node)) if self._functions else None

    def check_size(self, nodes: Sequence[NodeProto], depth: int = 0) -> int:
        """How many nodes these expand to. Refuses more than the limits allow, and visits each function only once."""
        limits.check_nesting(depth)
        total = len(nodes)
        for node in nodes:
            if function := self.function(node):
                key = _function_key(node)
                if key not in self._sizes:
                    self._sizes[key] = self.check_size(function.node, depth + 1)
                total += self._sizes[key]
            for graph in subgraphs(node):
                total += self.check_size(graph.node, depth + 1)
            limits.check_node_count(total)
        return total


def _function_key(node: NodeProto) -> tuple[str, str, str]:
    return domain_of(node), node.op_type, node.overload
