"""Users' data as batches."""

from jgraph.data.batching import Batch, Batches
from jgraph.data.folders import ImageFolder
from jgraph.data.images import Preprocessing
from jgraph.data.sources import batches

__all__ = ["Batch", "Batches", "ImageFolder", "Preprocessing", "batches"]
