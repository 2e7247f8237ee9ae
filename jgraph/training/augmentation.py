"""More inputs from few samples. A reference model can label any input, so they need only be like real ones."""

from dataclasses import replace

import numpy as np

from jgraph import ops
from jgraph.data import Batch
from jgraph.ir import Graph
from jgraph.numerics.arrays import is_float
from jgraph.passes.masks import masked_tensors


class Augmenter:
    """Shifts and mirrors images, and blends batches. A graph with tokens or masks gets its batches as they are."""

    def __init__(self, graph: Graph) -> None:
        masked = masked_tensors(graph)
        self.applies = all(is_float(graph.descriptors[name].dtype) and name not in masked for name in graph.inputs)
        self.image_axes = _image_axes(graph)

    def __call__(self, batch: Batch, partner: Batch, random: np.random.Generator) -> Batch:
        if not self.applies or any(x.shape != partner.inputs[name].shape for name, x in batch.inputs.items()):
            return batch
        # Weights whose squares add up to 1 keep the inputs' variance.
        angle = random.uniform(0, np.pi / 4)
        inputs = {
            name: _blend(self._moved(x, random), self._moved(partner.inputs[name], random), angle)
            for name, x in batch.inputs.items()
        }
        return replace(batch, inputs=inputs)

    def _moved(self, x: np.ndarray, random: np.random.Generator) -> np.ndarray:
        if not self.image_axes:
            return x
        x = np.roll(x, [random.integers(x.shape[axis]) for axis in self.image_axes], self.image_axes)
        return np.flip(x, self.image_axes[-1]) if random.integers(2) else x


def _image_axes(graph: Graph) -> tuple[int, ...]:
    """The height and width of a graph's only input, if a 2-D convolution reads it and a global pool follows.

    Only then is it clear that the model cares little where things are.
    """
    first = next((node for node in graph.nodes if isinstance(node.op, ops.Conv)), None)
    is_pooled = any(isinstance(node.op, ops.GlobalAveragePool) for node in graph.nodes)
    if len(graph.inputs) != 1 or not first or not is_pooled:
        return ()
    shape = graph.descriptors[graph.inputs[0]].shape
    is_image = len(shape) == 4 and graph.descriptors[first.inputs[0]].shape == shape
    return tuple(first.op.spatial_axes(4)) if is_image and isinstance(first.op, ops.Conv) else ()


def _blend(x: np.ndarray, other: np.ndarray, angle: float) -> np.ndarray:
    mean = x.mean(dtype=np.float32)
    mixed = mean + float(np.cos(angle)) * (x - mean) + float(np.sin(angle)) * (other - other.mean(dtype=np.float32))
    return np.clip(mixed, x.min(), x.max()).astype(x.dtype)
