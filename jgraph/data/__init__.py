"""Users' data as batches."""

from jgraph.data.batching import Batch, Batches
from jgraph.data.folders import ImageFolder
from jgraph.data.images import Preprocessing
from jgraph.data.sources import Data, Labels, batches
from jgraph.data.text import Text

__all__ = ["Batch", "Batches", "Data", "ImageFolder", "Labels", "Preprocessing", "Text", "batches"]
