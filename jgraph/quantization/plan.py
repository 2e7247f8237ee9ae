"""The plan: everything decided about a graph's quantization, before it becomes a graph."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jgraph import ops
from jgraph.ir import Graph, Node, QuantizedWeight
from jgraph.ir.range_rules import Clamped
from jgraph.ir.report import Rescaling
from jgraph.numerics import Format, scale_and_zero_point
from jgraph.ops.linear import Convolution
from jgraph.quantization.ranges import Range, Ranges
from jgraph.quantization.recipe import Recipe, Settings
from jgraph.targets import TARGETS, Target


@dataclass(frozen=True)
class Site:
    """A tensor that gets quantized.

    Attributes:
        group: The tensor whose scale and zero point it shares; its own name if it leads.
        exclusive: No consumer sees its float values.
    """

    settings: Settings
    group: str
    exclusive: bool

    @property
    def format(self) -> Format:
        return self.settings.activation_format or Format()


class Slot(NamedTuple):
    """A weight's place: a node and the index of its input."""

    node: str
    input: int


class Correction(NamedTuple):
    """What to add to a layer's bias, to cancel the mean errors of rounding its weights and its input."""

    for_weights: np.ndarray
    for_input: np.ndarray


@dataclass(frozen=True)
class Plan:
    """A float graph and the decisions about it. Each algorithm returns a plan with more of them made.

    Attributes:
        graph: The prepared float graph.
        settings: Each node's settings, once the recipe's rules are applied.
        given: The user's ranges.
        everywhere: Quantize every layer, and not only those that feed integer convolutions and products.
        excluded: The nodes that must compute in float, and why.
        sites: The quantized activations, and the constants of element-wise kernels.
        readers: For each node that reads codes, the indices of those inputs.
        dynamic: The layers that quantize their input at run time.
        reasons: Why each other node computes in float.
        ranges: Each site's range, and where it came from.
        weights: The quantized weights.
        corrections: The changes to biases, by node.
        rescaled: The tensors that equalization made, by name.
        steps: What was done, for the report.
    """

    graph: Graph
    recipe: Recipe
    settings: Mapping[str, Settings]
    given: Ranges
    everywhere: bool = False
    excluded: Mapping[str, str] = field(default_factory=dict)
    sites: Mapping[str, Site] = field(default_factory=dict)
    readers: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    dynamic: frozenset[str] = frozenset()
    reasons: Mapping[str, str] = field(default_factory=dict)
    ranges: Mapping[str, tuple[Range, str]] = field(default_factory=dict)
    weights: Mapping[Slot, QuantizedWeight] = field(default_factory=dict)
    corrections: Mapping[str, Correction] = field(default_factory=dict)
    rescaled: Mapping[str, Rescaling] = field(default_factory=dict)
    sqnr: Mapping[str, float] = field(default_factory=dict)
    steps: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def target(self) -> Target:
        return TARGETS[self.recipe.target]

    def noting(self, step: str) -> "Plan":
        return replace(self, steps=(*self.steps, step))

    def has_rule(self, layer: str, setting: str) -> bool:
        """Whether one of the user's rules gives a layer this setting."""
        op_name = self.graph.node(layer).op.name
        return any(setting in rule.given() and rule.matches(layer, [op_name]) for rule in self.recipe.rules)

    def resetting(self, layers: Collection[str], **changes: Any) -> "Plan":
        """The plan without these layers' quantized weights, and with any changes to their settings."""
        layers = set(layers)
        return replace(
            self,
            settings={**self.settings, **{name: replace(self.settings[name], **changes) for name in layers}},
            weights={slot: weight for slot, weight in self.weights.items() if slot.node not in layers},
            corrections={name: found for name, found in self.corrections.items() if name not in layers},
        )

    def parameters(self, tensor: str) -> tuple[np.ndarray, np.ndarray]:
        """A site's scale and zero point."""
        site = self.sites[tensor]
        return scale_and_zero_point(*self.ranges[site.group][0], site.format)

    def input_scale(self, layer: Node) -> np.ndarray | None:
        """The scale of a layer's input, if it reads codes whose scale is known in advance."""
        return self.parameters(layer.inputs[0])[0] if layer.name in self.readers else None

    def bias(self, layer: Node) -> np.ndarray | None:
        """A layer's constant bias, corrected if it has been."""
        slot = self.bias_slot(layer)
        stored = self.graph.constants.get(self.graph.node(slot.node).input(slot.input)) if slot else None
        if layer.name not in self.corrections:
            return stored
        for_weights, for_input = self.corrections[layer.name]
        return (0 if stored is None else stored) + for_weights + for_input * (layer.name in self.readers)

    def bias_slot(self, layer: Node) -> Slot | None:
        """Where a layer's bias is or can go. A MatMul's is the constant of a float Add after it."""
        if isinstance(layer.op, Convolution | ops.Gemm):
            return Slot(layer.name, 2)
        add = self.graph.sole_consumer(layer.output) if isinstance(layer.op, ops.MatMul) else None
        if add is None or not isinstance(add.op, ops.Add) or add.name in self.readers:
            return None
        index = 1 - add.inputs.index(layer.output)
        bias = self.graph.constants.get(add.inputs[index])
        is_bias = (
            bias is not None and bias.shape[-1:] == (bias.size,) == self.graph.descriptors[layer.output].shape[-1:]
        )
        return Slot(add.name, index) if is_bias else None

    def writer(self, tensor: str) -> Node | None:
        """The node that computes a site, looking past a ReLU or Clip that the site absorbs."""
        node = self.graph.producer(tensor)
        if node and node.name not in self.readers and isinstance(node.op.ranges, Clamped):
            return self.graph.producer(node.inputs[0]) or node
        return node

    def origin(self, tensor: str) -> str:
        """The user's name for a tensor."""
        return self.rescaled[tensor].origin if tensor in self.rescaled else tensor
