"""The ways to make a graph in Python: layer by layer with a Stream, or by tracing JAX code."""

from jgraph.frontends.stream import Stream, SubStream
from jgraph.frontends.tracing import trace
from jgraph.frontends.weights import with_weights

__all__ = ["Stream", "SubStream", "trace", "with_weights"]
