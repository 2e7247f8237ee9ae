"""Turns a plan into a quantized graph."""

from dataclasses import replace

import numpy as np

from jgraph import numerics, ops
from jgraph.ir import Graph, GraphBuilder, Node, Op, QuantizedWeight
from jgraph.ir.range_rules import Clamped
from jgraph.numerics import Format, scale_and_zero_point
from jgraph.ops.base import Layout
from jgraph.quantization.emission.reporting import report
from jgraph.quantization.placement.gates import Rescaled, is_gated, plain
from jgraph.quantization.plan import Plan, Slot

Parameters = tuple[np.ndarray, np.ndarray]

# Beyond this, a sigmoid rounds to the first or last of 256 codes.
GATE_REACH = 6.5
GATE_WEIGHT = 63


def to_graph(plan: Plan) -> Graph:
    """The graph that a finished plan describes, with its report."""
    return replace(_Emitter(plan).run(), report=report(plan))


class _Emitter:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.graph = plan, plan.graph
        self.builder = GraphBuilder.like(plan.graph)
        # What the nodes that read codes get in place of each tensor.
        self.dequantized: dict[str, str] = {}
        self.parameters: dict[str, tuple[str, str]] = {}
        self.weights: dict[tuple[str, bytes, int, int], str] = {}
        self.dynamic: dict[str, str] = {}
        layers = [plan.graph.node(slot.node) for slot in plan.weights if slot.input == 1]
        self.biased = {plan.bias_slot(layer): layer for layer in layers if plan.bias(layer) is not None}

    def run(self) -> Graph:
        for name in (*self.graph.inputs, *self.graph.constants):
            if name in self.plan.sites:
                self._quantize_site(name, name)
        for node in self.graph.nodes:
            self._emit(node)
        return self.builder.build(self.graph.outputs)

    def _emit(self, node: Node) -> None:
        plan, sites = self.plan, self.plan.sites
        is_clamp = isinstance(node.op.ranges, Clamped) and node.output in sites and sites[node.output].exclusive
        if is_clamp and node.name not in plan.readers and self._absorb(node):
            return
        inputs = list(node.inputs)
        for index in plan.readers.get(node.name, ()):
            inputs[index] = self.dequantized[inputs[index]]
        if node.name in plan.dynamic:
            inputs[0] = self._quantize_at_run_time(inputs[0])
        if is_clamp and node.name not in plan.readers and self._follows_kernel(node):
            # The kernel needs a Quantize of its own. With the same parameters, the second one changes nothing.
            inputs[0] = self._round_trip(inputs[0], inputs[0], self._site_parameters(node.output))
        for index in range(len(inputs)):
            if weight := plan.weights.get(Slot(node.name, index)):
                inputs[index] = self._weight(node, index, weight)
        for index in range(3):
            if layer := self.biased.get(Slot(node.name, index)):
                inputs[index : index + 1] = [self._bias(layer)]
        outputs = [self.builder.fresh(f"{x}/float") if x in sites and sites[x].exclusive else x for x in node.outputs]
        emitted = replace(node, inputs=tuple(inputs), outputs=tuple(outputs))
        if is_gated(node.op) and self._gate_fits_kernels(node):
            self.builder.append(replace(emitted, op=ops.Mul(), inputs=(inputs[0], self._gate(node, inputs[0]))))
        elif isinstance(node.op, Rescaled):
            x = self._add(ops.Mul(), f"{node.name}/restore", *inputs)
            y = self.builder.add(
                node.op.activation, x, name=node.name, output=self.builder.fresh(f"{node.name}/restored")
            )
            self._add(ops.Div(), f"{node.name}/equalize", y, inputs[1], output=outputs[0])
        else:
            self.builder.append(emitted)
        for name, made in zip(node.outputs, outputs):
            if name in sites:
                self._quantize_site(name, made)

    def _add(self, op: Op, name: str, *inputs: str, output: str | None = None) -> str:
        return self.builder.add(op, *inputs, name=self.builder.fresh(name), output=output)

    def _constant(self, name: str, value: np.ndarray) -> str:
        return self.builder.constant(value, self.builder.fresh(name))

    def _store(self, name: str, parameters: Parameters) -> tuple[str, str]:
        return self._constant(f"{name}/scale", parameters[0]), self._constant(f"{name}/zero_point", parameters[1])

    def _site_parameters(self, tensor: str) -> tuple[str, str]:
        group = self.plan.sites[tensor].group
        if group not in self.parameters:
            self.parameters[group] = self._store(group, self.plan.parameters(tensor))
        return self.parameters[group]

    def _round_trip(self, name: str, source: str, parameters: tuple[str, str], output: str | None = None) -> str:
        if source in self.graph.constants:
            value, scale, zero_point = (self.builder.constants[x] for x in (source, *parameters))
            codes = self._constant(f"{name}/codes", numerics.quantize(value, scale, zero_point))
        else:
            codes = self._add(
                ops.Quantize(), f"{name}/quantize", source, *parameters, output=self.builder.fresh(f"{name}/codes")
            )
        output = output or self.builder.fresh(f"{name}/dequantized")
        return self._add(ops.Dequantize(), f"{name}/dequantize", codes, *parameters, output=output)

    def _quantize_site(self, name: str, source: str) -> None:
        output = name if self.plan.sites[name].exclusive else None
        self.dequantized[name] = self._round_trip(name, source, self._site_parameters(name), output)

    def _quantize_at_run_time(self, name: str) -> str:
        if name not in self.dynamic:
            outputs = [self.builder.fresh(f"{name}/{part}") for part in ("codes", "scale", "zero_point")]
            self.builder.add_node(
                ops.DynamicQuantize(), name, name=self.builder.fresh(f"{name}/quantize"), outputs=outputs
            )
            self.dynamic[name] = self._add(ops.Dequantize(), f"{name}/dequantized", *outputs)
        return self.dynamic[name]

    def _absorb(self, clamp: Node) -> bool:
        """Leaves a ReLU or Clip out if the Quantize after it saturates within its bounds."""
        scale, zero_point = self.plan.parameters(clamp.output)
        low, high = (np.array(self.plan.sites[clamp.output].format.bounds) - float(zero_point)) * float(scale)
        rule, slack = clamp.op.ranges, 1e-6 * (high - low)
        if low < rule.low - slack or high > rule.high + slack:
            return False
        self._quantize_site(clamp.output, clamp.inputs[0])
        return True

    def _follows_kernel(self, clamp: Node) -> bool:
        producer = self.graph.producer(clamp.inputs[0])
        has_kernels = self.plan.sites[clamp.output].format.dtype in self.plan.target.code_types
        if not has_kernels or producer is None or producer.name not in self.plan.readers:
            return False
        return clamp.inputs[0] not in self.plan.sites

    def _weight(self, layer: Node, index: int, weight: QuantizedWeight) -> str:
        source = layer.inputs[index]
        key = (source, weight.scale.tobytes() + weight.zero_point.dtype.name.encode(), weight.axis, weight.block_size)
        if key not in self.weights:
            is_only = not any(Slot(layer.name, other) in self.plan.weights for other in range(index))
            self.weights[key] = self._dequantize(f"{layer.name}/weight{'' if is_only else index}", weight)
        return self.weights[key]

    def _dequantize(self, name: str, weight: QuantizedWeight) -> str:
        inputs = self._constant(f"{name}/codes", weight.codes), *self._store(name, (weight.scale, weight.zero_point))
        return self._add(ops.Dequantize(weight.axis, weight.block_size), f"{name}/dequantized", *inputs)

    def _bias(self, layer: Node) -> str:
        weight, input_scale = self.plan.weights[Slot(layer.name, 1)], self.plan.input_scale(layer)
        bias = np.asarray(self.plan.bias(layer))
        # A grouped transposed convolution has fewer scales than outputs.
        fits_scales = weight.scale.size in (1, bias.size) and not weight.block_size and weight.codes.itemsize == 1
        if input_scale is None or not fits_scales or isinstance(layer.op, ops.MatMul):
            return self._constant(f"{layer.name}/bias", bias)
        return self._int32_bias(layer.name, bias, input_scale * weight.scale)

    def _int32_bias(self, layer: str, bias: np.ndarray, scale: np.ndarray) -> str:
        limit = np.iinfo(np.int32).max
        codes = np.clip(np.rint(bias.astype(np.float64) / scale), -limit, limit).astype(np.int32)
        scale = np.asarray(scale)
        return self._dequantize(f"{layer}/bias", QuantizedWeight(codes, scale, np.zeros(scale.shape, np.int32), 0, 0))

    def _gate_fits_kernels(self, node: Node) -> bool:
        if node.name not in self.plan.readers:
            return False
        format = self.plan.sites[node.inputs[0]].format
        is_plain_silu = isinstance(node.op, ops.Silu)
        return (
            format.dtype in self.plan.target.code_types
            and not format.symmetric
            and (is_plain_silu or self._layout(node) is not None)
        )

    def _layout(self, node: Node) -> Layout | None:
        """The layout of the convolution whose output an activation reads."""
        producer = self.graph.producer(node.inputs[0])
        if producer is None or not isinstance(producer.op, ops.Conv):
            return None
        return producer.op.layout

    def _gate(self, node: Node, x: str) -> str:
        """The gate of a SiLU or hard-swish, computed by integer kernels."""
        name, format = f"{node.name}/gate", self.plan.sites[node.inputs[0]].format
        if isinstance(plain(node.op), ops.HardSwish):
            gate = self._scale_channels(node, x, 1 / 6, 1 / 2)
        else:
            if isinstance(node.op, Rescaled):
                x = self._fixed_range(
                    f"{name}/input", self._scale_channels(node, x, 1, 0), -GATE_REACH, GATE_REACH, format
                )
            gate = self._add(ops.Sigmoid(), f"{name}/sigmoid", x)
        # For a hard-swish, this Quantize is also the clip.
        return self._fixed_range(name, gate, 0, 1, format)

    def _fixed_range(self, name: str, source: str, low: float, high: float, format: Format) -> str:
        return self._round_trip(name, source, self._store(name, scale_and_zero_point(low, high, format)))

    def _scale_channels(self, node: Node, x: str, slope: float, shift: float) -> str:
        """`x` with its equalization undone, times `slope` plus `shift`, as a depthwise 1×1 convolution.

        Unlike a Mul's constant, its factors lose nothing to quantization, and its kernel is faster.
        """
        descriptor, name = self.builder.descriptors[x], f"{node.name}/gate/scaling"
        conv = ops.Conv(layout=self._layout(node) or "channels_first")
        channels = descriptor.shape[conv.channel_axis]
        factors = self.graph.constants[node.inputs[1]].ravel() if isinstance(node.op, Rescaled) else np.ones(channels)
        scale, axis = (factors * slope / GATE_WEIGHT).astype(np.float32), conv.weight_order(descriptor.ndim)[0]
        codes = np.full([channels if other == axis else 1 for other in range(descriptor.ndim)], GATE_WEIGHT, np.int8)
        weight = self._dequantize(f"{name}/weight", QuantizedWeight(codes, scale, np.zeros(channels, np.int8), axis, 0))
        bias = self._int32_bias(name, np.full(channels, shift), self.plan.parameters(node.inputs[0])[0] * scale)
        return self._add(replace(conv, group=channels), name, x, weight, bias)
