"""The mean and covariance of what each layer multiplies its weights by."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jgraph import ops
from jgraph.ir import Graph, Node
from jgraph.passes.fold_affine import output_channel_axis
from jgraph.quantization.calibration.probing import Probe
from jgraph.quantization.plan import Plan

# Wider inputs are cut into blocks of channels that are taken to be uncorrelated, since the cost grows with the cube.
WIDEST_BLOCK = 1152
# A covariance needs several rows for each of its columns.
ROWS_PER_COLUMN = 16
FEWEST_ROWS, MOST_ROWS = 1024, 12288
# Rows wait until there are this many, or this many for each column. Products of fewer would be bound by memory.
BUFFERED_ROWS = 1024
BUFFERED_ROWS_PER_COLUMN = 2


@dataclass(frozen=True)
class Matrices:
    """A layer as a stack of small dense layers: one for each group and block of its input channels."""

    probe: Probe
    shape: tuple[int, ...]
    order: tuple[int, ...]
    groups: int
    blocks: int

    @classmethod
    def of(cls, graph: Graph, layer: Node, samples: int) -> "Matrices":
        op, shape = layer.op, graph.descriptors[layer.inputs[1]].shape
        order = op.weight_order(len(shape)) if isinstance(op, ops.Conv) else (1, 0) if op.weight_axis(1, 2) else (0, 1)
        _, channels, *kernel = (shape[axis] for axis in order)
        taps = math.prod(kernel)
        fitting = (n for n in range(1, channels + 1) if channels % n == 0 and channels // n * taps <= WIDEST_BLOCK)
        blocks = next(fitting, channels)
        rows = np.clip(ROWS_PER_COLUMN * channels // blocks * taps, FEWEST_ROWS, MOST_ROWS)
        axis = output_channel_axis(layer, graph.descriptors[layer.inputs[0]].ndim)
        conv = (op, tuple(kernel)) if isinstance(op, ops.Conv) else None
        probe = Probe(layer.inputs[0], axis, math.ceil(rows / samples), conv)
        return cls(probe, shape, order, op.group if isinstance(op, ops.Conv) else 1, blocks)

    def stack(self, weight: np.ndarray) -> np.ndarray:
        """Anything that broadcasts to the weight's shape, as [matrix, column, output]."""
        outputs, channels, *_ = (self.shape[axis] for axis in self.order)
        parts = np.broadcast_to(weight, self.shape).transpose(self.order)
        parts = parts.reshape(self.groups, outputs // self.groups, self.blocks, channels // self.blocks, -1)
        return parts.transpose(0, 2, 4, 3, 1).reshape(self.groups * self.blocks, -1, outputs // self.groups)

    def unstack(self, matrices: np.ndarray) -> np.ndarray:
        """The reverse of `stack`."""
        shape = [self.shape[axis] for axis in self.order]
        parts = matrices.reshape(self.groups, self.blocks, -1, shape[1] // self.blocks, matrices.shape[-1])
        return parts.transpose(0, 4, 1, 3, 2).reshape(shape).transpose(np.argsort(self.order))

    def per_output(self, values: np.ndarray) -> np.ndarray:
        """[matrix, output] summed over the blocks, for each of the layer's outputs."""
        return values.reshape(self.groups, self.blocks, -1).sum(1).ravel()

    def rows(self, taken: np.ndarray) -> np.ndarray:
        """A probe's rows as [matrix, row, column]."""
        taps, channels = taken.shape[2:]
        count = self.groups * self.blocks
        return (
            taken.reshape(-1, taps, count, channels // count)
            .transpose(2, 0, 1, 3)
            .reshape(count, -1, taps * channels // count)
        )

    def shared_outputs(self, weight: np.ndarray, taken: np.ndarray, *added: np.ndarray) -> np.ndarray:
        """The layer's outputs for a probe's rows, plus others like them, as an even share for each matrix."""
        products = self.rows(taken) @ weight
        total = products.reshape(self.groups, self.blocks, *products.shape[1:]).sum(1)
        for rows in added:
            total += rows.reshape(-1, self.groups, total.shape[-1]).transpose(1, 0, 2)
        return np.repeat(total / self.blocks, self.blocks, axis=0)


class Moments:
    """Running sums over a layer's input rows `x`, and over their products with any other rows."""

    def __init__(self) -> None:
        self.count = 0
        self._sums: list[np.ndarray] = []
        self._pending: list[tuple[np.ndarray, ...]] = []

    def add(self, *rows: np.ndarray) -> None:
        """Adds `x` and the others, each as [matrix, row, column]."""
        self._pending.append(rows)
        enough = min(BUFFERED_ROWS, BUFFERED_ROWS_PER_COLUMN * rows[0].shape[2])
        if sum(parts[0].shape[1] for parts in self._pending) >= enough:
            self._flush()

    def result(self, centred: bool) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The means of what was added, and the mean product of `x` with each: their covariance if `centred`."""
        self._flush()
        means, products = ([total / self.count for total in self._sums[start::2]] for start in (0, 1))
        if centred:
            for mean, product in zip(means, products):
                product -= means[0][:, :, None] * mean[:, None, :]
        return means, products

    def _flush(self) -> None:
        if not self._pending:
            return
        parts = [np.concatenate(pieces, axis=1) for pieces in zip(*self._pending)]
        terms = [term for part in parts for term in (part.sum(1), parts[0].transpose(0, 2, 1) @ part)]
        for total, term in zip(self._sums, terms):
            total += term
        self._sums, self._pending = self._sums or terms, []
        self.count += parts[0].shape[1]


class RoundingError:
    """The mean of what rounding adds to a layer's input.

    It is not always near zero: the many small values in the dip of a SiLU may all round up. Clipping is left out, since
    it hits few values and says little of the rest.
    """

    def __init__(self) -> None:
        self._count = 0
        self._sum: np.ndarray | float = 0.0

    @property
    def mean(self) -> np.ndarray | float:
        """As [matrix, column], or 0 if nothing was rounded."""
        return self._sum / max(self._count, 1)

    def add(self, plan: Plan, matrices: Matrices, layer: str, rows: np.ndarray) -> None:
        """Adds a probe's rows of a layer that reads codes."""
        tensor = plan.graph.node(layer).inputs[0]
        format = plan.sites[tensor].format
        if format.is_float:
            return
        scale, zero_point = plan.parameters(tensor)
        least, greatest = (np.float32(end - int(zero_point)) for end in format.bounds)
        # Rounding the zero point may cut off part of a small negative side, and that is no rare event.
        steps = np.clip(rows / scale, least - (1 if least > -8 else 0), greatest)
        total = (np.maximum(np.rint(steps), least) - steps).sum((0, 1), keepdims=True) * scale
        self._sum = self._sum + matrices.rows(total)[:, 0]
        self._count += math.prod(rows.shape[:2])


class LayerInput(NamedTuple):
    """All that fitting a layer needs to know of its input. `mean_rounding` is a `RoundingError`'s mean."""

    matrices: Matrices
    moments: Moments
    mean_rounding: np.ndarray | float
