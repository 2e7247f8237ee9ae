"""The ways to make a graph in Python: layer by layer with a Stream, or by tracing JAX code."""

from jgraph.frontends.stream import Stream, SubStream

__all__ = ["Stream", "SubStream"]
