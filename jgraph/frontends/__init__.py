"""The ways to make a graph in Python: layer by layer with a Stream, or by tracing JAX code."""

from jgraph.frontends.nnx_access import to_nnx
from jgraph.frontends.stream import Stream, SubStream
from jgraph.frontends.tracing import trace
from jgraph.frontends.weights import with_weights

__all__ = ["Stream", "SubStream", "to_nnx", "trace", "with_weights"]
