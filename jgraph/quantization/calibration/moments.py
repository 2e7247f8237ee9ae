"""The mean and covariance of what each layer multiplies its weights by."""

import math
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jgraph import ops
from jgraph.ir import Graph, Node
from jgraph.ir.weights import QuantizedWeight
from jgraph.passes.fold_affine import output_channel_axis
from jgraph.quantization.calibration.probing import Probe
from jgraph.quantization.plan import Plan

# Wider inputs are cut into blocks of channels that are taken to be uncorrelated, since the cost grows with the cube.
WIDEST_BLOCK = 1152
# A covariance needs several rows for each of its columns.
ROWS_PER_COLUMN = 16
FEWEST_ROWS, MOST_ROWS = 1024, 12288
# A mean needs fewer.
MOST_ROWS_FOR_MEANS = 4096
# Rows wait until there are this many for each column, within these bounds. Products of fewer would be bound by memory.
BUFFERED_ROWS_PER_COLUMN = 2
BUFFERED_ROWS = (128, 1024)


@dataclass(frozen=True)
class Matrices:
    """A layer as a stack of small dense layers: one for each group and block of its input channels.

    Attributes:
        probe: Takes the rows that the matrices multiply.
        positions: Takes single positions of the same tensor, for their rounding error.
    """

    probe: Probe
    positions: Probe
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
        positions = Probe(layer.inputs[0], axis, math.ceil(min(rows, MOST_ROWS_FOR_MEANS) / samples))
        return cls(probe, positions, shape, order, op.group if isinstance(op, ops.Conv) else 1, blocks)

    @property
    def rows_key(self) -> Hashable:
        """Equal for layers whose `rows` are the same."""
        return self.probe, self.groups, self.blocks

    def columns(self, values: np.ndarray | float) -> np.ndarray:
        """A value for each input channel, or one for all, as [matrix, column]."""
        _, channels, *kernel = (self.shape[axis] for axis in self.order)
        return self.rows(np.broadcast_to(np.float32(values), (1, 1, math.prod(kernel), self.groups * channels)))[:, 0]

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
    """Running sums over a layer's input rows `x`, and over their products with any other rows. Threads may share it."""

    def __init__(self) -> None:
        self.count = 0
        self._sums: list[np.ndarray] = []
        self._pending: list[list[np.ndarray]] = []
        self._lock = threading.Lock()

    def add(self, *rows: np.ndarray) -> None:
        """Adds `x` and the others, each as [matrix, row, column]."""
        self._pending.append([np.ascontiguousarray(part) for part in rows])
        self.count += rows[0].shape[1]
        enough = min(max(BUFFERED_ROWS_PER_COLUMN * rows[0].shape[2], BUFFERED_ROWS[0]), BUFFERED_ROWS[1])
        if sum(parts[0].shape[1] for parts in self._pending) >= enough:
            self._flushed()

    def means(self) -> list[np.ndarray]:
        """The mean of `x`, and of each of the others."""
        return [total / self.count for total in self._flushed()[0::2]]

    def products(self, centred: bool) -> list[np.ndarray]:
        """The mean product of `x` with itself and with each of the others: their covariance if `centred`."""
        means, products = self.means(), [total / self.count for total in self._flushed()[1::2]]
        if centred:
            for mean, product in zip(means, products):
                product -= means[0][:, :, None] * mean[:, None, :]
        return products

    def _flushed(self) -> list[np.ndarray]:
        with self._lock:
            if self._pending:
                parts = [np.concatenate(pieces, axis=1) for pieces in zip(*self._pending)]
                ones, x = np.ones(parts[0].shape[1], np.float32), parts[0].transpose(0, 2, 1)
                terms = [term for part in parts for term in (ones @ part, x @ part)]
                for total, term in zip(self._sums, terms):
                    total += term
                self._sums, self._pending = self._sums or terms, []
            return self._sums


class RoundingError:
    """The mean of what rounding adds to a layer's input.

    It is not always near zero: the many small values in the dip of a SiLU may all round up. Clipping is left out, since
    it hits few values and says little of the rest.
    """

    def __init__(self, plan: Plan, tensor: str) -> None:
        self.tensor = tensor
        self._format = plan.sites[tensor].format
        self._scale, self._zero_point = plan.parameters(tensor)
        self._count = 0
        self._sum: np.ndarray | float = 0.0

    @property
    def mean(self) -> np.ndarray | float:
        """For each channel, or 0 if nothing was rounded."""
        return self._sum / max(self._count, 1)

    def add(self, rows: np.ndarray) -> None:
        """Adds a probe's rows."""
        if self._format.is_float:
            return
        least, greatest = (np.float32(end - int(self._zero_point)) for end in self._format.bounds)
        # Rounding the zero point may cut off part of a small negative side, and that is no rare event.
        steps = np.clip(rows / self._scale, least - (1 if least > -8 else 0), greatest)
        self._sum = self._sum + (np.maximum(np.rint(steps), least) - steps).sum((0, 1, 2)) * self._scale
        self._count += math.prod(rows.shape[:3])


class LayerInput(NamedTuple):
    """All that fitting a layer needs to know of its input.

    Attributes:
        mean_rounding: A `RoundingError`'s mean.
        factors: What each channel has been divided by since the moments were measured.
        last_fit: The layer's weight as it was last rounded on these moments, under all else that it depended on.
    """

    matrices: Matrices
    moments: Moments
    mean_rounding: np.ndarray | float
    factors: np.ndarray | float
    last_fit: dict[Hashable, QuantizedWeight]
