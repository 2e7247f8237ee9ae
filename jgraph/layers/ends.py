"""Where values enter and leave a graph, beside `Input`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jgraph import ops
from jgraph.errors import GraphError
from jgraph.frontends.layer import Layer, LayerContext


@dataclass(eq=False)
class Constant(Layer):
    """An array, which becomes the stream's last tensor. Floats are float32 unless `dtype` says otherwise."""

    value: ArrayLike
    dtype: DTypeLike | None = None

    def add(self, site: LayerContext) -> str:
        value = np.asarray(self.value, self.dtype)
        if value.dtype.kind not in "biufV":
            raise TypeError(f"its value must be an array of numbers, not {self.value!r}")
        narrowed = self.dtype is None and value.dtype == np.float64
        return site.builder.constant(value, site.name, np.float32 if narrowed else None)


class Output(Layer):
    """Makes the stream's last tensor an output of the graph, under this name if there is one. The stream may go on."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name

    def add(self, site: LayerContext) -> str:
        tensor = site.x
        outputs = site.draft.outputs
        name = self.name or tensor
        if name in outputs or (name != tensor and name in site.builder.descriptors):
            raise GraphError(f"two tensors are named {name!r}. Give each its own name.")
        # `build` renames the tensor. An input, a constant or another output must keep its name, so it is copied.
        if name != tensor and (site.builder.producer(tensor) is None or tensor in outputs.values()):
            (tensor,) = site.finish(ops.Identity(), tensor)
        outputs[name] = tensor
        return tensor


class Print(Layer):
    """Prints the values that pass through it whenever the graph runs in JAX. An exported file just passes them on."""

    def add(self, site: LayerContext) -> tuple[str, ...]:
        return site.finish(ops.Print(site.x), site.x)
