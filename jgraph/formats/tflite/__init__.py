"""LiteRT's .tflite files."""

from jgraph.formats.tflite.reader import read

__all__ = ["read"]
