"""Channel equalization: evens out the ranges of a tensor's channels, so that one scale suits them all.

Each channel is divided by a power of its relative range. The factors fold into the weights before and after it.
Where nothing before it can take them, as after a transformer's layer norm or GELU, a Mul applies them
(SmoothQuant; Xiao et al., 2023). The float function does not change.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from jgraph import ops
from jgraph.ir import GraphBuilder, Node
from jgraph.ir.report import Rescaling
from jgraph.numerics.parameters import spread
from jgraph.passes.fold_affine import output_channel_axis
from jgraph.quantization.equalization.channels import PINNED, ChannelMap
from jgraph.quantization.equalization.factors import Reach, choose_powers
from jgraph.quantization.placement.flow import saturations
from jgraph.quantization.placement.gates import Rescaled, is_gated
from jgraph.quantization.placement.placer import place
from jgraph.quantization.plan import Plan
from jgraph.quantization.recipe import FLOAT

# A rescaling that needs an op of its own must cut its tensor's rounding noise to this share.
WORTHWHILE = 0.7


def map_channels(plan: Plan) -> ChannelMap:
    """The channels that a plan lets change: none with a range from the user, or in a layer that keeps float weights."""
    frozen = {name for name, settings in plan.settings.items() if settings.weights == settings.activations == FLOAT}
    frozen |= {node.name for node in plan.graph.nodes if is_gated(node.op) and node.name not in plan.readers}
    return ChannelMap(plan.graph, set(plan.given), frozen)


def channel_axes(plan: Plan, channels: ChannelMap) -> dict[str, int]:
    """The sites that might be rescaled, and their channel axes."""
    axes = {name: channels.tensors[name].axis for name in plan.sites if name in channels.tensors}
    return axes | {name: axis for name, axis in _smoothable(plan, channels).items() if name not in axes}


def equalize(plan: Plan, channels: ChannelMap, extremes: Mapping[str, np.ndarray]) -> Plan:
    """The plan with its graph rescaled. `extremes` is from `channel_extremes`, for the tensors of `channel_axes`."""
    graph, limits, axes = plan.graph, saturations(plan.graph), channel_axes(plan, channels)
    reaches = {name: Reach.of(np.clip(extremes[name], *limits[name])) for name in axes if name in extremes}
    powers = np.zeros(channels.count, int)
    for family in channels.families([name for name in reaches if name in channels.tensors]):
        members = [(reaches[name], channels.tensors[name].ids) for name in family]
        ids, chosen, gain = choose_powers(members)
        # A sigmoid can read plain codes, but rescaled ones must be scaled back first.
        costs_an_op = any(isinstance(node.op, ops.Silu) for name in family for node in graph.consumers(name))
        powers[ids] = chosen * (gain < WORTHWHILE or not costs_an_op)
    for node in graph.nodes:
        if isinstance(node.op, ops.Clip) and node.output in reaches and node.output in channels.tensors:
            limit = reaches[node.output].largest_powers(node.op.ranges.low, node.op.ranges.high)
            np.minimum.at(powers, channels.tensors[node.output].ids, limit)
    folded = {name: (found.axis, powers[found.ids]) for name, found in channels.tensors.items()}
    folded = {name: how for name, how in folded.items() if how[1].any()}
    smoothed: dict[str, tuple[int, np.ndarray]] = {}
    for name, axis in _smoothable(plan, channels).items():
        if name not in folded and name in reaches and axes[name] == axis:
            _, chosen, gain = choose_powers(
                [(reaches[name], PINNED + 1 + np.arange(graph.descriptors[name].shape[axis]))]
            )
            smoothed |= {name: (axis, chosen)} if gain < WORTHWHILE else {}
    if not folded and not smoothed:
        return plan
    result = place(_Rescaler(plan, channels, folded, smoothed).run())
    count = sum(name in result.sites for name in result.rescaled)
    return result.noting(f"Equalized the channels of {count} activations.")


def _smoothable(plan: Plan, channels: ChannelMap) -> dict[str, int]:
    """The sites that float ops write and only layers with weights read as codes, with their channel axes."""
    graph, found = plan.graph, {}
    for name in plan.sites:
        producer = plan.writer(name)
        if name in plan.given or graph.descriptors[name].ndim < 2 or (producer and producer.name in plan.readers):
            continue
        readers = [node for node in graph.consumers(name) if node.name in plan.readers]
        axes = {output_channel_axis(node, graph.descriptors[name].ndim) for node in readers}
        if len(axes) == 1 and all(node.name in channels.sinks for node in readers):
            found[name] = axes.pop()
    return found


class _Rescaler:
    """Rebuilds a plan's graph. `folded` and `smoothed` give tensors' channel axes and the powers of their factors."""

    def __init__(self, plan: Plan, channels: ChannelMap, folded: dict, smoothed: dict) -> None:
        self.plan, self.graph, self.channels = plan, plan.graph, channels
        self.builder = GraphBuilder.like(plan.graph)
        self.settings = dict(plan.settings)
        self.folded, self.smoothed = (
            {name: self._describe(name, *how) for name, how in tensors.items()} for tensors in (folded, smoothed)
        )

    def run(self) -> Plan:
        for name in self.graph.inputs:
            self._smooth(name)
        for node in self.graph.nodes:
            self._rescale(node)
            for name in node.outputs:
                self._smooth(name)
        rescaled = {item.tensor: item for item in (*self.folded.values(), *self.smoothed.values())}
        graph = self.builder.build(self.graph.outputs)
        return replace(self.plan, graph=graph, settings=self.settings, rescaled=rescaled)

    def _describe(self, name: str, axis: int, powers: np.ndarray) -> Rescaling:
        return Rescaling(self.builder.fresh(f"{name}/equalized"), name, axis, tuple(powers.tolist()))

    def _broadcast(self, item: Rescaling) -> np.ndarray:
        shape = self.graph.descriptors[item.origin].shape
        return item.factors.reshape([-1 if axis == item.axis else 1 for axis in range(len(shape))])

    def _smooth(self, name: str) -> None:
        if item := self.smoothed.get(name):
            node_name = self.builder.fresh(f"{name}/smooth")
            self.builder.add(ops.Mul(), name, 1 / self._broadcast(item), name=node_name, output=item.tensor)
            self.settings[node_name] = replace(self.plan.sites[name].settings, activations=FLOAT)

    def _rescale(self, node: Node) -> None:
        op, constants = node.op, self.graph.constants
        inputs = [self.folded[name].tensor if name in self.folded else name for name in node.inputs]
        before, after = self.folded.get(node.input(0)), self.folded.get(node.output)
        if node.name in self.plan.readers and node.input(0) in self.smoothed:
            before = self.smoothed[node.inputs[0]]
            inputs[0] = before.tensor

        def scale(index: int, factors: np.ndarray) -> None:
            if name := node.input(index):
                inputs[index] = self.builder.constant(
                    constants[name] * factors, self.builder.fresh(f"{name}/equalized")
                )

        if node.name in self.channels.sinks and (before or after):
            scale(1, _weight_factors(node, constants[node.inputs[1]].shape, before, after))
            if after:
                scale(2, 1 / after.factors)
        elif node.name in self.channels.sources and after:
            scale(1, 1 / after.factors)
            scale(2, 1 / after.factors)
        elif after and isinstance(op, ops.Add | ops.Sub):
            for index, name in enumerate(node.inputs):
                if name in constants:
                    scale(index, 1 / np.squeeze(self._broadcast(after), tuple(range(after.axis))))
        elif after and (is_gated(op) or isinstance(op, ops.Clip)):
            op = Rescaled(op)
            inputs.append(self.builder.constant(self._broadcast(after), self.builder.fresh(f"{node.name}/factors")))
        outputs = (after.tensor,) if after else node.outputs
        self.builder.append(Node(node.name, op, tuple(inputs), outputs))


def _weight_factors(
    layer: Node, shape: tuple[int, ...], before: Rescaling | None, after: Rescaling | None
) -> np.ndarray:
    """What to multiply a weight by, if its input is divided by `before` and its output is to be by `after`."""
    outputs = layer.op.weight_axis(1, len(shape)) or 0
    inputs = layer.op.weight_order(len(shape))[1] if isinstance(layer.op, ops.Conv) else 1 - outputs
    factors = np.ones((1,) * len(shape), np.float32)
    if before:
        by_group = before.factors.reshape(-1, shape[inputs])
        by_output = np.repeat(by_group, shape[outputs] // len(by_group), axis=0)
        factors = np.moveaxis(by_output.reshape(by_output.shape + (1,) * (len(shape) - 2)), (0, 1), (outputs, inputs))
    return factors / spread(after.factors, shape, outputs) if after else factors
