"""The typed, immutable graph, its builder and its evaluator."""

from jgraph.ir.builder import GraphBuilder
from jgraph.ir.descriptor import Descriptor
from jgraph.ir.evaluator import evaluate
from jgraph.ir.graph import Graph, Node
from jgraph.ir.op import Op
from jgraph.ir.weights import QuantizedWeight

__all__ = ["Descriptor", "Graph", "GraphBuilder", "Node", "Op", "QuantizedWeight", "evaluate"]
