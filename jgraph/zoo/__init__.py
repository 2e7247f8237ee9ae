"""Example networks, written with Stream."""

from jgraph.zoo.catalogue import load, names, preprocessing

__all__ = ["load", "names", "preprocessing"]
