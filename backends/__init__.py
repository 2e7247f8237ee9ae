"""How a graph runs: compilation and its cache, kernels for each device, and batches split across devices."""

from jgraph.backends.devices import jit, place, replicate
from jgraph.backends.integer import has_integer_kernels
from jgraph.backends.xla.executable import Executable, compile
from jgraph.backends.xla.program import Program, lower
from jgraph.backends.xla.samples import keeps_samples_apart
from jgraph.backends.xla.segments import jit_quickly
from jgraph.backends.xla.streams import map_jitted, map_numpy
from jgraph.backends.xla.training import for_training

__all__ = [
    "Executable",
    "Program",
    "compile",
    "for_training",
    "has_integer_kernels",
    "jit",
    "jit_quickly",
    "keeps_samples_apart",
    "lower",
    "map_jitted",
    "map_numpy",
    "place",
    "replicate",
]
