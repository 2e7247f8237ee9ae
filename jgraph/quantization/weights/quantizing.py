"""Quantizes weights: chooses their format and scales, rounds them, and corrects the bias."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from jgraph import ops
from jgraph.ir import Node, QuantizedWeight
from jgraph.numerics import Format, scale_and_zero_point
from jgraph.numerics.parameters import spread
from jgraph.progress import track
from jgraph.quantization.calibration.moments import ROWS_PER_COLUMN, Matrices, Moments
from jgraph.quantization.placement.placer import has_weight_kernel
from jgraph.quantization.plan import Correction, Plan, Slot
from jgraph.quantization.preparation import weight_slots
from jgraph.quantization.weights.pairs import LARGEST_SHIFT, pair_means, paired_axis, window_shifts
from jgraph.quantization.weights.rounding import Compensator, damp, snapper

# Below 6 bits it pays to clip the largest weights. These are the shares of the full range to try.
CLIPPINGS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)
# A bias may take half of int32, which leaves the other half to the products.
LARGEST_BIAS = 2**30


def quantize_weights(plan: Plan, moments: Mapping[str, tuple[Matrices, Moments]] | None = None) -> Plan:
    """The plan with the weights that it lacks: by compensation where there are `moments`."""
    axes, moments = dict(weight_slots(plan.graph)), moments or {}
    todo = [slot for slot in axes if slot not in plan.weights and plan.settings[slot.node].weight_format]
    weights, corrections = dict(plan.weights), dict(plan.corrections)
    for slot in track(todo, "Rounding weights", len(todo)):
        if slot.node in moments:
            weights[slot], correction = compensate(plan, slot, *moments[slot.node])
            corrections |= {slot.node: correction} if correction else {}
        else:
            weights[slot] = _Grid.of(plan, slot).round_to_nearest()
    return replace(plan, weights=weights, corrections=corrections)


def compensable_layers(plan: Plan) -> list[Node]:
    """The layers whose rounding should be fitted to data. A weight that several layers share is not."""
    uses = Counter(name for node in plan.graph.nodes for name in node.inputs)
    return [
        node
        for node in plan.graph.nodes
        if has_weight_kernel(plan.graph, plan.target, node)
        and uses[node.inputs[1]] == 1
        and plan.settings[node.name].weight_format
        and plan.settings[node.name].rounding != "nearest"
    ]


def compensate(
    plan: Plan, slot: Slot, matrices: Matrices, moments: Moments
) -> tuple[QuantizedWeight, Correction | None]:
    """A layer's weight and bias, fitted so that its output is as near the float model's as they can make it.

    Beside the input's rows, `moments` may have the error that earlier layers cause at the layer's output.
    """
    layer = plan.graph.node(slot.node)
    # A bias can take up the mean error, which leaves the weights only the variance to care for.
    has_bias = plan.bias_slot(layer) is not None
    means, (covariance, *drift) = moments.result(centred=has_bias)
    np.einsum("gkk->gk", covariance)[:] += damp(covariance, means[0], moments.count)
    compensator, grid = Compensator(covariance), _Grid.of(plan, slot)
    original = target = matrices.stack(grid.weight)
    if drift:
        # Takes out the part of that error that follows the input, as far as these rows can tell it from noise.
        # Its mean stays: in a trained network, that offsets what noise adds to the mean of a ReLU.
        trust = moments.count / (moments.count + ROWS_PER_COLUMN * original.shape[1])
        target = original - np.float32(trust) * compensator.solve(drift[0])
        grid = replace(grid, weight=matrices.unstack(target))
    best = grid.round_by(compensator, matrices, target)
    if not has_bias:
        return best, None
    rounded = matrices.stack(best.dequantize())
    for_weights = means[0][:, None] @ (original - rounded)
    for_input = -np.broadcast_to(moments.mean_rounding, means[0].shape)[:, None] @ rounded
    return best, Correction(*(matrices.per_output(x[:, 0]).astype(np.float32) for x in (for_weights, for_input)))


@dataclass(frozen=True)
class _Grid:
    """A weight and the constraints on its scales.

    Attributes:
        axis: The axis of the scales or the blocks, or None for one scale.
        smallest_scale: What keeps the bias within int32.
        one_zero_point: Whether all channels must share a zero point.
        pair_axis: If not None, `format` bounds only the means of pairs of weights along this axis.
    """

    weight: np.ndarray
    format: Format
    axis: int | None
    block_size: int
    smallest_scale: np.ndarray
    one_zero_point: bool
    pair_axis: int | None

    @classmethod
    def of(cls, plan: Plan, slot: Slot) -> "_Grid":
        layer, settings, target = plan.graph.node(slot.node), plan.settings[slot.node], plan.target
        weight = plan.graph.constants[layer.inputs[slot.input]]
        format = settings.weight_format or Format()
        axis: int | None = (layer.op.weight_axis(slot.input, weight.ndim) or 0) % weight.ndim
        site = plan.sites[layer.inputs[0]] if slot.node in plan.readers and slot.input == 1 else None
        on_kernel = slot.node in plan.dynamic or (site is not None and site.format.dtype in target.code_types)
        saturates = on_kernel and format.dtype == "int8" and not (site and _is_depthwise(layer, weight.shape))
        pair_axis = None
        if saturates and format.bits > target.weight_pair_bits:
            format = replace(format, bits=target.weight_pair_bits)
            if format.symmetric and settings.granularity != "block":
                pair_axis = paired_axis(layer, weight.shape)
        block_size = 0
        if settings.granularity == "tensor":
            axis = None
        elif settings.granularity == "block" and weight.ndim > 1:
            along = max((other for other in range(weight.ndim) if other != axis), key=weight.shape.__getitem__)
            if weight.shape[along] > settings.block_size:
                axis, block_size = along, settings.block_size
        bias, smallest = plan.bias(layer), np.zeros(())
        if site and bias is not None and not block_size and not isinstance(layer.op, ops.MatMul):
            smallest = np.abs(bias, dtype=np.float64) / (LARGEST_BIAS * plan.parameters(layer.inputs[0])[0].item())
        smallest = smallest if axis is not None and smallest.size == weight.shape[axis] else smallest.max()
        return cls(weight, format, axis, block_size, smallest, on_kernel and target.one_weight_zero_point, pair_axis)

    def round_to_nearest(self) -> QuantizedWeight:
        return self._with_codes(*self._parameters(1.0))

    def round_by(self, compensator: Compensator, matrices: Matrices, target: np.ndarray) -> QuantizedWeight:
        """Compensated rounding, with the clipping that suits each channel or block."""
        clippings = CLIPPINGS if self.format.bits < 6 else (1.0,)
        if self.block_size:
            candidates = [self._closest([self._parameters(share) for share in clippings[:4]])]
        else:
            candidates = [self._parameters(share) for share in clippings]
        results = []
        for scale, zero_point in candidates:
            shifts = self._shifts(scale)
            steps, middles = matrices.stack(self._spread(scale)), matrices.stack(self._spread(zero_point) - shifts)
            codes, loss = compensator.round(target, steps, middles, self.format)
            results.append((matrices.unstack(codes) + shifts, loss))
        if len(results) == 1:
            return self._with_codes(*candidates[0], results[0][0])
        losses = np.array([self._merge(matrices.per_output(loss)) for _, loss in results])
        choice = losses.argmin(0)
        scale, zero_point = (np.choose(choice, [x.astype(np.float32) for x in options]) for options in zip(*candidates))
        codes = np.choose(self._spread(choice).astype(int), [codes for codes, _ in results])
        return self._with_codes(scale, zero_point, codes)

    def _merge(self, losses: np.ndarray) -> np.ndarray:
        return losses.sum() if self.axis is None else losses

    def _closest(self, candidates: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        """For each block, the parameters under which nearest rounding errs least."""
        errors = [
            self._reduce(np.add, np.square(self._with_codes(*pair).dequantize() - self.weight)) for pair in candidates
        ]
        choice = np.argmin(errors, axis=0)
        scale, zero_point = (np.choose(choice, [x.astype(np.float32) for x in options]) for options in zip(*candidates))
        return scale, zero_point

    def _reduce(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        """One value for each scale."""
        if self.block_size and self.axis is not None:
            return function.reduceat(values, np.arange(0, values.shape[self.axis], self.block_size), self.axis)
        return function.reduce(values, tuple(axis for axis in range(values.ndim) if axis != self.axis))

    def _parameters(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        bounded = self.weight
        if self.pair_axis is not None:
            limit = self.format.bounds[1]
            bounded = np.maximum(
                abs(pair_means(bounded, self.pair_axis)), abs(bounded) * limit / (limit + LARGEST_SHIFT)
            )
        low, high = (
            share * self._reduce(function, bounded).astype(np.float64) for function in (np.minimum, np.maximum)
        )
        # A channel of zeros takes any scale, and a small one keeps its bias precise.
        low, high = (
            np.minimum(low, 0),
            np.maximum(high, 1e-6 * max(high.max(), -low.min(), 1e-6) * ((low == 0) & (high == 0))),
        )
        scale, zero_point = scale_and_zero_point(low, high, self.format)
        if self.one_zero_point and not self.format.symmetric and scale.size > 1:
            least, greatest = self.format.bounds
            middle = np.clip(np.rint(np.median(zero_point.astype(int))), least + 1, greatest - 1)
            middle = np.clip(middle, *np.rint(np.interp([0.25, 0.75], [0, 1], [least, greatest])))
            scale, zero_point = (
                np.maximum(low / (least - middle), high / (greatest - middle)),
                np.full(scale.shape, middle),
            )
        return np.asarray(np.maximum(scale, self.smallest_scale), np.float32), zero_point

    def _shifts(self, scale: np.ndarray) -> np.ndarray:
        if self.pair_axis is None:
            return np.zeros((), np.float32)
        return window_shifts(self.weight / self._spread(scale), self.pair_axis)

    def _spread(self, parameter: np.ndarray) -> np.ndarray:
        return spread(np.asarray(parameter, np.float32), self.weight.shape, self.axis, self.block_size)

    def _with_codes(
        self, scale: np.ndarray, zero_point: np.ndarray, codes: np.ndarray | None = None
    ) -> QuantizedWeight:
        if codes is None:
            shifts = self._shifts(scale)
            codes = snapper(self.format)(self.weight / self._spread(scale), self._spread(zero_point) - shifts) + shifts
        storage = self.format.storage
        return QuantizedWeight(
            np.ascontiguousarray(codes).astype(storage),
            np.asarray(scale),
            np.asarray(zero_point).astype(storage),
            self.axis or 0,
            self.block_size,
        )


def _is_depthwise(layer: Node, shape: tuple[int, ...]) -> bool:
    if not isinstance(layer.op, ops.Conv):
        return False
    outputs, inputs, *_ = (shape[axis] for axis in layer.op.weight_order(len(shape)))
    return inputs == 1 < outputs == layer.op.group
