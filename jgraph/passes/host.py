"""Parts a graph where it stops being traceable: at the ops that run on the host, such as NonMaxSuppression."""

from dataclasses import dataclass, replace

from jgraph.ir import Graph
from jgraph.passes.compose import cut, join


@dataclass(frozen=True)
class HostSplit:
    """A graph in two parts.

    Attributes:
        whole: The graph itself.
        head: All that comes before any op that runs on the host, with the graph's inputs. None if there is nothing.
        tail: The rest. Its inputs are outputs of `head`, and inputs of the graph.
    """

    whole: Graph
    head: Graph | None
    tail: Graph

    def with_head(self, head: Graph) -> Graph:
        """The whole graph with another head, such as a quantized one."""
        links = {name: name for name in self.tail.inputs}
        return join(head, replace(self.tail, report=None), links, outputs=self.whole.outputs)


def split_at_host(graph: Graph) -> HostSplit | None:
    """A graph's two parts, or None if all of it can be traced."""
    if not any(node.op.runs_on_host for node in graph.nodes):
        return None
    on_host: set[str] = set()
    computed = set(graph.inputs)
    crossing: list[str] = []
    for node in graph.nodes:
        if node.op.runs_on_host or not on_host.isdisjoint(node.inputs):
            on_host.update(node.outputs)
            crossing += [name for name in node.inputs if name in computed]
        elif not computed.isdisjoint(node.inputs):
            computed.update(node.outputs)
    crossing = list(dict.fromkeys(crossing))
    results = [name for name in graph.outputs if name not in on_host]
    head_outputs = [*results, *(name for name in crossing if name not in graph.inputs)]
    tail = cut(graph, crossing, [name for name in graph.outputs if name in on_host])
    if not head_outputs:
        return HostSplit(graph, None, tail)
    head = cut(graph, outputs=head_outputs)
    descriptors = {**{name: graph.descriptors[name] for name in graph.inputs}, **head.descriptors}
    return HostSplit(graph, replace(head, inputs=graph.inputs, descriptors=descriptors), tail)
