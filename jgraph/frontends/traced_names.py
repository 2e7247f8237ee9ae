"""Names a traced graph's nodes after its modules and its weights."""

import itertools
from collections.abc import Mapping

from jgraph import ops
from jgraph.frontends.jaxpr.emitter import Emitter
from jgraph.frontends.naming import rename
from jgraph.ir import Graph
from jgraph.ir.names import Names
from jgraph.passes.recover.normalization import NORMS

# The ops that are a module of their own, and so take the path of their weights as it is.
LAYERS = (ops.Conv, ops.ConvTranspose, ops.Gemm, ops.MatMul, ops.Gather, ops.PRelu, ops.LSTM, ops.GRU, ops.RNN, *NORMS)


def name_nodes(e: Emitter, graph: Graph, outputs: Mapping[str, str]) -> Graph:
    """A layer is "block/conv", and any other node "block/relu". Each writes the tensor of its own name.

    Args:
        e: Knows the module of each node that it made. Nodes made later have one of its names as a prefix.
        outputs: The new name of each output.
    """
    names = Names([*graph.inputs, *graph.constants, *outputs.values()])
    # The paths of the weights behind each tensor that depends on no input.
    behind = {name: [name.split("/")] if name in e.weights else [] for name in graph.constants}
    nodes: dict[str, str] = {}
    tensors: dict[str, str] = {}
    for node in graph.nodes:
        paths = [path for name in node.inputs for path in behind.get(name, ())]
        scope, kind = e.scopes.get(node.name.partition("/")[0], ""), node.op.name.lower()
        module = "/".join(_common([path[:-1] for path in paths]))
        if node.name in e.given_names:
            wanted = [e.given_names[node.name]]
        elif all(name in behind for name in node.inputs if name):
            common = _common(paths)
            behind.update(dict.fromkeys(node.outputs, paths[:1] + paths[1:][-1:]))
            wanted = [*common, kind]
        elif module and isinstance(node.op, LAYERS):
            wanted = [module]
        else:
            wanted = [scope or module or ("/".join(paths[0]) if paths else ""), kind]
        name = nodes[node.name] = names.fresh("/".join(filter(None, wanted)))
        several = len(node.outputs) > 1
        tensors |= {old: f"{name}:{index}" if several else name for index, old in enumerate(node.outputs)}
    return rename(graph, tensors | dict(outputs), nodes)


def _common(paths: list[list[str]]) -> list[str]:
    return [parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths))]
