"""The form in which another tool wrote a quantized file, which decides what a runtime's optimizer does to it.

jgraph's own graphs are exported so that the optimizer changes no value. A graph from another tool's file is saved as
it came, and integer mode follows what the optimizer makes of it.
"""

from jgraph.ir import Graph

FORM_KEY = "jgraph.spelling"
# Present if the file's MatMulNBits nodes round their inputs to int8.
ROUNDS_INPUTS_KEY = "jgraph.rounds_inputs"

# Float ops between QuantizeLinear and DequantizeLinear, which the optimizer fuses and rewrites.
QDQ = "qdq"
# Ops on codes such as QLinearConv, which run as they are.
OPERATORS = "operators"
# The `accuracy_level` at which MatMulNBits rounds its input.
INT8_ACCURACY_LEVEL = 4


def foreign_form(graph: Graph) -> str | None:
    """`QDQ` or `OPERATORS` for a graph that another tool quantized, otherwise None."""
    return graph.metadata.get(FORM_KEY)
