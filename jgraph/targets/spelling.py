"""How another tool spelled a quantized file, which decides what the runtime's optimizer does to it.

jgraph's own graphs are exported so that the optimizer changes no value. A graph from another tool's file is saved as
it came, and integer mode follows what the optimizer makes of it.
"""

from jgraph.ir import Graph

SPELLING_KEY = "jgraph.spelling"

# Float ops between QuantizeLinear and DequantizeLinear, which the optimizer fuses and rewrites.
QDQ = "qdq"
# Ops on codes such as QLinearConv, which run as they are.
OPERATORS = "operators"


def foreign_spelling(graph: Graph) -> str | None:
    """`QDQ` or `OPERATORS` for a graph that another tool quantized, otherwise None."""
    return None if graph.report else graph.metadata.get(SPELLING_KEY)
