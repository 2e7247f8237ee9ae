"""Kernels for a CPU with fast gradients of their weights and scales. They have no forward-mode derivative."""

import functools
import operator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from jgraph import ops
from jgraph.backends.xla.convolution import DepthwiseConv
from jgraph.backends.xla.kernels import recast
from jgraph.backends.xla.program import Program
from jgraph.backends.xla.simulation import BoundedFakeQuant
from jgraph.backends.xla.slices import shifted_slices
from jgraph.backends.xla.transposed import spread_back
from jgraph.ir import Graph, Node, Op
from jgraph.numerics.affine import round_to_steps
from jgraph.numerics.arrays import Array


def for_training(program: Program) -> Program:
    """The same function, for `jax.grad` with respect to its weights."""
    code, graph = program.key, program.key.graph
    if code.platform != "cpu":
        return program
    nodes = tuple(replace(node, op=_kernel(graph, node)) for node in graph.nodes)
    return Program(replace(code, graph=replace(graph, nodes=nodes)), program.params)


def _kernel(graph: Graph, node: Node) -> Op:
    op, inputs = node.op, [graph.descriptors[name] for name in node.inputs if name]
    if not inputs or inputs[0].dtype != np.float32:
        return op
    if type(op) is DepthwiseConv and inputs[1].shape[-1] == op.group and set(op.dilations) <= {1}:
        return recast(op, TrainedDepthwise, ops.Conv)
    if type(op) is BoundedFakeQuant and op.float_type is None and not any(found.ndim for found in inputs[1:]):
        return TrainedFakeQuant()
    return op


@dataclass(frozen=True, kw_only=True)
class TrainedDepthwise(DepthwiseConv):
    """Sums all taps' gradients in one loop, where XLA would write out a shifted copy of the input for each."""

    def __call__(self, x: Array, weight: Array, bias: Array = None) -> Array:
        return self.add_bias(_depthwise(self, x, weight), bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _depthwise(kernel: DepthwiseConv, x: Array, weight: Array) -> Array:
    return kernel.accumulate(x, weight)


def _depthwise_backward(kernel: DepthwiseConv, inputs: tuple[Array, Array], slope: Array) -> tuple[Array, Array]:
    x, weight = inputs
    slope = optimization_barrier(slope)
    window = kernel.window(x.shape, weight.shape[:-2])
    terms = [part * slope for part in shifted_slices(x, window)]
    zeros = [np.float32(0)] * len(terms)
    sums = jax.lax.reduce(terms, zeros, lambda a, b: list(map(operator.add, a, b)), range(x.ndim - 1))
    return spread_back(slope, weight, window, x.shape), jnp.stack(sums).reshape(weight.shape)


_depthwise.defvjp(lambda kernel, x, weight: (kernel.accumulate(x, weight), (x, weight)), _depthwise_backward)


@dataclass(frozen=True)
class TrainedFakeQuant(BoundedFakeQuant):
    """Keeps only its input for the backward pass, where XLA would recompute the layer before it for each term."""

    def __call__(self, x: Array, scale: Array, least: Array, greatest: Array) -> Array:
        return _fake_quant(x, scale, least, greatest)


@jax.custom_vjp
def _fake_quant(x: Array, scale: Array, least: Array, greatest: Array) -> Array:
    return round_to_steps(x, scale, least, greatest)


def _fake_quant_forward(x: Array, *grid: Array) -> tuple[Array, tuple[Array, ...]]:
    x = optimization_barrier(x)
    return round_to_steps(x, *grid), (x, *grid)


def _fake_quant_backward(inputs: tuple[Array, ...], slope: Array) -> tuple[Array, ...]:
    x, scale, least, greatest = inputs
    steps = x * (1 / scale)
    clipped = jnp.clip(steps, least, greatest)
    for_scale = slope * (jnp.rint(clipped) - jnp.where(clipped == steps, steps, 0))
    for_x = jnp.where(clipped == steps, slope, 0)
    return optimization_barrier(for_x), optimization_barrier(for_scale).sum(), None, None


_fake_quant.defvjp(_fake_quant_forward, _fake_quant_backward)
