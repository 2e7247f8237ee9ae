"""A quantized graph as a function of values that gradient descent can move, and the way back to a graph."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from jgraph import backends, ops
from jgraph.ir import Graph, GraphBuilder, Node
from jgraph.numerics import Format
from jgraph.numerics.affine import snap
from jgraph.numerics.arrays import Array, is_float
from jgraph.numerics.parameters import spread
from jgraph.quantization.pairs import paired_axis, window_shifts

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
        self.program = backends.lower(opened, device=device, mesh=mesh)
        bounds = {name: self._bounds(node) for name, node in self.weights.items()}
        self.params = self.program.params, backends.replicate(bounds, device, mesh)
        self._first_biases = {name: self._real_bias(name) for name in self.biases}

    def start(self) -> Values:
        """The values that give the graph as it is."""
        constants = self.graph.constants
        scales = [*(node.inputs[1] for node in self.weights.values()), *self.activation_scales]
        return {
            "codes": {
                name: constants[node.inputs[0]].astype(np.float32) - self._spread(node, 2)
                for name, node in self.weights.items()
            },
            "scales": {name: np.zeros(constants[name].shape, np.float32) for name in scales},
            "biases": {name: np.zeros(bias.shape, np.float32) for name, bias in self._first_biases.items()},
        }

    def apply(self, values: Values, params: Any, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs in fake-quant. `params` is the attribute of that name, which a jit takes as an argument."""
        fixed, bounds = params
        scales = {name: self.graph.constants[name] * jnp.exp(value) for name, value in values["scales"].items()}
        free = {name: scales[name] for name in self.activation_scales}
        for name, node in self.weights.items():
            scale = spread(scales[node.inputs[1]], values["codes"][name].shape, node.op.axis, node.op.block_size)
            free[name] = self._rounded(node, values["codes"][name], bounds[name]) * scale
        free |= {name: self._bias(name, shift) for name, shift in values["biases"].items()}
        return self.program.apply(fixed, {**inputs, **free})

    def to_graph(self, values: Values) -> Graph:
        """The quantized graph with these values, of the same structure."""
        old = self.graph.constants
        new = {name: old[name] * np.exp(np.asarray(value)) for name, value in values["scales"].items()}
        for name, node in self.weights.items():
            steps = self._rounded(node, values["codes"][name], self.params[1][name])
            new[node.inputs[0]] = np.asarray(steps) + self._spread(node, 2)
        for name, layer in self.biases.items():
            bias, node = self._bias(name, np.asarray(values["biases"][name])), self.graph.producer(name)
            if node is None:
                new[name] = bias
                continue
            # An integer kernel takes the bias to have the product of the input's and the weight's scales.
            sources = [self.graph.producer(tensor) for tensor in layer.inputs[:2]]
            growth = [
                new.get(source.inputs[1], 1) / old[source.inputs[1]]
                for source in sources
                if source and source.input(1) in new
            ]
            scale = old[node.inputs[1]] * np.prod(np.broadcast_arrays(*growth), axis=0)
            new[node.inputs[1]], new[node.inputs[0]] = (
                scale,
                np.clip(np.rint(bias / np.float64(scale)), 1 - 2**31, 2**31 - 1),
            )
        constants = {
            name: np.asarray(new[name]).astype(value.dtype) if name in new else value for name, value in old.items()
        }
        builder = GraphBuilder.like(replace(self.graph, constants=constants))
        for node in self.graph.nodes:
            builder.append(node)
        return builder.build(self.graph.outputs)

    def _spread(self, node: Node, index: int) -> np.ndarray:
        codes, parameter = (self.graph.constants[node.inputs[i]] for i in (0, index))
        return spread(parameter.astype(np.float32), codes.shape, node.op.axis, node.op.block_size)

    def _rounded(self, node: Node, steps: Array, bounds: tuple[Array, Array]) -> Array:
        format = Format.of(self.graph.constants[node.inputs[0]].dtype)
        return snap(steps, 1.0, *bounds, format.dtype if format.is_float else None)

    def _bounds(self, node: Node) -> tuple[np.ndarray, np.ndarray]:
        """Codes keep within what they use now, alone and in pairs, since a kernel may saturate on more."""
        codes, zero_point = self.graph.constants[node.inputs[0]], self._spread(node, 2)
        used = codes.astype(np.float32)
        least, greatest = used.min(), used.max()
        axes = {paired_axis(layer, codes.shape) for layer in self.graph.consumers(node.output)} - {None}
        for axis in axes if codes.dtype == np.int8 else ():
            shifts = window_shifts(used, axis)
            reach = np.abs(used - shifts).max()
            least, greatest = np.maximum(least, shifts - reach), np.minimum(greatest, shifts + reach)
        return least - zero_point, greatest - zero_point

    def _real_bias(self, name: str) -> np.ndarray:
        node = self.graph.producer(name)
        return node.op(*(self.graph.constants[x] for x in node.inputs)) if node else self.graph.constants[name]

    def _bias(self, name: str, shift: Array) -> Array:
        first, after = self._first_biases[name], self.graph.sole_consumer(self.biases[name].output)
        step = self.graph.constants.get(after.input(1)) if after and isinstance(after.op, ops.Quantize) else None
        return first + shift * (
            np.abs(first).mean() / 16 + 1e-6 if step is None or not is_float(step.dtype) else step.mean()
        )
