"""A quantized graph as a function of values that gradient descent can move, and the way back to a graph."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jgraph import backends, ops
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.numerics import Format
from jgraph.numerics.affine import snap
from jgraph.numerics.arrays import Array, is_float
from jgraph.numerics.parameters import spread
from jgraph.quantization.weights.pairs import paired_axis, window_shifts

Values = dict[str, dict[str, Array]]


class Trainable:
    """The values come in three kinds, each in a unit in which one learning rate suits every layer.

    "codes" are weights in steps of their scale, "scales" are logarithms of factors on the weights' and activations'
    scales, and "biases" are shifts in steps of the layer's output.
    """

    def __init__(self, graph: Graph, device: Any = None, mesh: Any = None) -> None:
        self.graph, constants = graph, graph.constants
        stored = [
            node
            for node in graph.nodes
            if isinstance(node.op, ops.Dequantize) and all(x in constants for x in node.inputs)
        ]
        self.weights = {node.output: node for node in stored if constants[node.inputs[0]].dtype != np.int32}
        integer_biases = {node.output: node for node in stored if node.output not in self.weights}
        layers = [
            node for node in graph.nodes if isinstance(node.op, ops.Conv | ops.Gemm) and node.inputs[1] in self.weights
        ]
        self.biases = {
            layer.inputs[2]: layer
            for layer in layers
            if (layer.input(2) in integer_biases or layer.input(2) in constants)
            and graph.sole_consumer(layer.inputs[2])
        }
        quantizers = [node for node in graph.nodes if isinstance(node.op, ops.Quantize | ops.FakeQuant)]
        self.activation_scales = list(
            dict.fromkeys(node.inputs[1] for node in quantizers if node.inputs[1] in constants)
        )
        free = [*self.weights, *self.biases, *self.activation_scales]
        opened = replace(
            graph,
            inputs=(*graph.inputs, *free),
            nodes=tuple(
                node for node in graph.nodes if node.output not in self.weights and node.output not in self.biases
            ),
            constants={
                name: value for name, value in constants.items() if name not in {*self.biases, *self.activation_scales}
            },
        )
        self.program = backends.for_training(backends.lower(opened, device=device, mesh=mesh))
        self._first_biases = {name: self._real_bias(name) for name in self.biases}

    def start(self) -> Values:
        """The values that give the graph as it is."""
        constants = self.graph.constants
        scales = [*(node.inputs[1] for node in self.weights.values()), *self.activation_scales]
        return {
            "codes": {
                name: constants[node.inputs[0]].astype(np.float32) - self._zero_point(node)
                for name, node in self.weights.items()
            },
            "scales": {name: np.zeros(constants[name].shape, np.float32) for name in scales},
            "biases": {name: np.zeros(bias.shape, np.float32) for name, bias in self._first_biases.items()},
        }

    def apply(self, values: Values, params: Mapping[str, Array], inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs in fake-quant. `params` are those of `program`."""
        scales = {name: self.graph.constants[name] * jnp.exp(value) for name, value in values["scales"].items()}
        free = {name: scales[name] for name in self.activation_scales}
        for name, node in self.weights.items():
            scale = self._spread(node, scales[node.inputs[1]])
            free[name] = self._rounded(node, values["codes"][name]) * scale
        free |= {name: self._bias(name, shift) for name, shift in values["biases"].items()}
        return self.program.apply(params, {**inputs, **free})

    def to_graph(self, values: Values) -> Graph:
        """The quantized graph with these values, of the same structure."""
        old = self.graph.constants
        new = {name: old[name] * np.exp(np.asarray(value)) for name, value in values["scales"].items()}
        for name, node in self.weights.items():
            steps = self._rounded(node, values["codes"][name])
            new[node.inputs[0]] = np.asarray(steps) + self._zero_point(node)
        for name, layer in self.biases.items():
            bias, stored = self._bias(name, np.asarray(values["biases"][name])), self.graph.producer(name)
            if stored is None:
                new[name] = bias
                continue
            # An integer kernel takes the bias to have the product of the input's and the weight's scales.
            sources = [self.graph.producer(tensor) for tensor in layer.inputs[:2]]
            growth = [
                new.get(source.inputs[1], 1) / old[source.inputs[1]]
                for source in sources
                if source and source.input(1) in new
            ]
            scale = old[stored.inputs[1]] * np.prod(np.broadcast_arrays(*growth), axis=0)
            new[stored.inputs[0]] = np.clip(np.rint(bias / np.float64(scale)), 1 - 2**31, 2**31 - 1)
            new[stored.inputs[1]] = scale
        constants = {
            name: np.asarray(new[name]).astype(value.dtype) if name in new else value for name, value in old.items()
        }
        builder = GraphBuilder.like(replace(self.graph, constants=constants))
        for node in self.graph.nodes:
            builder.append(node)
        return builder.build(self.graph.outputs)

    def _spread(self, node: Node, parameter: Array) -> Array:
        assert isinstance(node.op, ops.Dequantize)
        return spread(parameter, self.graph.descriptors[node.output].shape, node.op.axis, node.op.block_size)

    def _zero_point(self, node: Node) -> np.ndarray:
        return self._spread(node, self.graph.constants[node.inputs[2]].astype(np.float32))

    def _rounded(self, node: Node, steps: Array) -> Array:
        """Codes keep within what they use now, alone and in pairs, since a kernel may saturate on more."""
        codes, zero_point = self.graph.constants[node.inputs[0]], self._zero_point(node)
        format, used, fixed = Format.of(codes.dtype), codes.astype(np.float32), jax.lax.stop_gradient(steps)
        least, greatest = used.min(), used.max()
        axes = {paired_axis(layer, codes.shape) for layer in self.graph.consumers(node.output)}
        for axis in [axis for axis in axes if axis is not None and codes.dtype == np.int8]:
            reach, shifts = np.abs(used - window_shifts(used, axis)).max(), window_shifts(fixed + zero_point, axis)
            least, greatest = jnp.clip(shifts - reach, least, greatest), jnp.clip(shifts + reach, least, greatest)
        snapped = snap(fixed, 1.0, least - zero_point, greatest - zero_point, format.dtype if format.is_float else None)
        # The gradient also passes a bound, or a weight that once reached it could never come back.
        return snapped + (steps - fixed)

    def _real_bias(self, name: str) -> np.ndarray:
        node = self.graph.producer(name)
        return node.op(*(self.graph.constants[x] for x in node.inputs)) if node else self.graph.constants[name]

    def _bias(self, name: str, shift: Array) -> Array:
        first, after = self._first_biases[name], self.graph.sole_consumer(self.biases[name].output)
        step = self.graph.constants.get(after.input(1)) if after and isinstance(after.op, ops.Quantize) else None
        return first + shift * (
            np.abs(first).mean() / 16 + 1e-6 if step is None or not is_float(step.dtype) else step.mean()
        )
