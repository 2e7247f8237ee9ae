"""Decides which tensors are quantized, and which of them share a scale and zero point.

Convolutions and products with constant weights read codes. A layer between two of them stays in codes if the target
has a kernel for it, and a layer that only moves codes passes them on. All else is float, where it costs little and
quantizing would only add error: norms, softmax, attention, masks, and whatever follows the last weights.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from jgraph import ops
from jgraph.ir import Graph, Node
from jgraph.ir.range_rules import Clamped, NotQuantized, SameAsInput
from jgraph.passes.masks import masked_tensors
from jgraph.quantization.placement.flow import activations, is_mover
from jgraph.quantization.placement.gates import is_gated
from jgraph.quantization.plan import Plan, Site
from jgraph.quantization.ranges import Range
from jgraph.quantization.recipe import Settings
from jgraph.targets import Target

# A join whose widest input is this many times its narrowest would cost that one two bits.
UNLIKE = 4


def place(plan: Plan) -> Plan:
    """The plan with its sites, readers and reasons worked out afresh."""
    placer = _Placer(plan)
    for node in plan.graph.nodes:
        placer.visit(node)
    sites = placer.sites()
    for name, site in sites.items():
        producer = plan.graph.producer(name)
        if producer and site.exclusive and isinstance(producer.op.ranges, Clamped):
            placer.reasons.pop(producer.name, None)  # Its Quantize stands in for it.
    return replace(plan, sites=sites, readers=placer.readers, dynamic=frozenset(placer.dynamic), reasons=placer.reasons)


def has_weight_kernel(graph: Graph, target: Target, node: Node) -> bool:
    """Whether a node is a layer that the target can run on integer weights."""
    kernel = target.kernels.get(node.op.name)
    if kernel is None or not kernel.weighted or node.inputs[0] in graph.constants:
        return False
    if not all(name in graph.constants for name in node.inputs[1:]):
        return False
    bias_is_vector = not node.input(2) or graph.descriptors[node.inputs[2]].ndim == 1
    return bias_is_vector and (isinstance(node.op, ops.Conv) or graph.descriptors[node.inputs[1]].ndim == 2)


def unlike_joins(plan: Plan, ranges: Mapping[str, Range]) -> dict[str, str]:
    """The joins that should stay in float, because one scale cannot serve their inputs and no layer needs one."""
    wanted, joins = _Placer(plan).wanted, {}
    for node in plan.graph.nodes:
        if isinstance(node.op, ops.Concat) and node.output not in wanted:
            spans = [max(high, 0) - min(low, 0) for low, high in (ranges[x] for x in node.inputs if x in ranges)]
            if any(spans) and max(spans) > UNLIKE * min(filter(None, spans)):
                joins[node.name] = "it joins unlike ranges"
    return joins


class _Placer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.graph = plan, plan.graph
        # Any other float type is only that of an input or output, which has a float32 form.
        self.live = {name for name in activations(self.graph) if self.graph.descriptors[name].dtype == "float32"}
        self.masked = masked_tensors(self.graph)
        self.readers: dict[str, tuple[int, ...]] = {}
        self.dynamic: set[str] = set()
        self.reasons: dict[str, str] = {}
        # The settings of each layer that reads or writes a tensor as codes.
        self.wishes: dict[str, list[Settings]] = defaultdict(list)
        self.coded: set[str] = set()
        self.leader: dict[str, str] = {}
        self.absorbed: set[str] = set()
        self.wanted = self._find_wanted()
        if plan.everywhere:
            self._code_inputs()

    def visit(self, node: Node) -> None:
        if node.name in self.absorbed or self.live.isdisjoint(node.outputs):
            return
        settings = self.plan.settings[node.name]
        if reason := self._barred(node):
            self.reasons[node.name] = reason
        elif has_weight_kernel(self.graph, self.plan.target, node) and node.inputs[0] in self.live:
            if settings.dynamic:
                self.dynamic.add(node.name)
                return
            self._read(node, (0,))
            optional = self.plan.target.kernels[node.op.name].float_output
            if not optional or (self.plan.everywhere and node.output not in self.masked):
                self._write(node)
        elif is_mover(self.graph, node):
            self._move(node)
        elif reason := self._why_not_follow(node):
            self.reasons[node.name] = reason
        elif isinstance(node.op, ops.Sigmoid) and node.inputs[0] not in self.coded and self.plan.everywhere:
            # Rounding the logits would cost the scores four times what their own rounding does.
            self.reasons[node.name] = "its input is float"
            self._write(node)
        else:
            self._read(node, self._operands(node))
            self._write(node)

    def sites(self) -> dict[str, Site]:
        self._share_joins()
        wishes: dict[str, list[Settings]] = defaultdict(list)
        for tensor, wished in self.wishes.items():
            wishes[self._group(tensor)] += wished
        chosen = {group: max(wished, key=self._priority) for group, wished in wishes.items()}
        order = [name for name in self.graph.descriptors if name in self.wishes]
        return {name: Site(chosen[self._group(name)], self._group(name), self._is_exclusive(name)) for name in order}

    def _barred(self, node: Node) -> str:
        if node.name in self.plan.excluded:
            return self.plan.excluded[node.name]
        return "" if self.plan.settings[node.name].activation_format else "the recipe keeps its activations in float"

    def _has_kernel(self, node: Node) -> bool:
        kernel = self.plan.target.kernels.get(node.op.name)
        # A softmax's many small outputs do not survive 8 bits.
        return is_gated(node.op) or (
            kernel is not None and not kernel.weighted and not isinstance(node.op, ops.Softmax)
        )

    def _find_wanted(self) -> set[str]:
        """The tensors from which integer kernels alone lead to a layer with integer weights."""
        wanted: set[str] = set()
        for node in reversed(self.graph.nodes):
            if self._barred(node) or self.plan.settings[node.name].dynamic:
                continue
            if has_weight_kernel(self.graph, self.plan.target, node):
                wanted.add(node.inputs[0])
            elif not wanted.isdisjoint(node.outputs) and (
                self._has_kernel(node) or is_mover(self.graph, node) or isinstance(node.op.ranges, Clamped)
            ):
                wanted.update(node.inputs)
        return wanted

    def _code_inputs(self) -> None:
        for name in self.graph.inputs:
            consumers = [node for node in self.graph.consumers(name) if not self._barred(node)]
            node = consumers[0] if consumers else None
            if node is None or name not in self.live or name in self.masked or self.plan.settings[node.name].dynamic:
                continue
            settings = self.plan.settings[node.name]
            while node and isinstance(node.op.ranges, SameAsInput) and len(node.outputs) == 1:
                node = self.graph.sole_consumer(node.output)
            # The parts of a float input can each have their own range.
            if node is None or not isinstance(node.op, ops.Split):
                self.wishes[name].append(settings)
                self.coded.add(name)

    def _operands(self, node: Node) -> tuple[int, ...]:
        if self._has_kernel(node) and not is_gated(node.op):
            return tuple(range(len(node.inputs)))
        return tuple(index for index, name in enumerate(node.inputs) if name in self.live)

    def _why_not_follow(self, node: Node) -> str:
        """Why a layer without integer weights does not compute on codes; nothing if it does."""
        operands = [node.inputs[index] for index in self._operands(node)]
        constants = [self.graph.constants[name] for name in operands if name in self.graph.constants]
        if node.op.subgraphs:
            return "activations inside a subgraph are not measured"
        if not self.masked.isdisjoint([*operands, node.output]):
            return "it may hold an attention mask"
        if self.plan.settings[node.name].dynamic:
            return "dynamic quantization covers only layers with weights"
        if isinstance(node.op, ops.MatMul) and not self.plan.everywhere:
            return "it has no constant weight matrix on its right"
        if isinstance(node.op, ops.Cast):
            return "it only changes the type"
        if not operands or not all(name in self.live or name in self.graph.constants for name in operands):
            return "it computes on indices or shapes"
        if self.plan.everywhere and not isinstance(node.op.ranges, NotQuantized) and len(node.outputs) == 1:
            return ""
        if isinstance(node.op, ops.Softmax):
            return "8 bits would lose its small outputs"
        if not self._has_kernel(node):
            return f"{self.plan.target.name} has no integer kernel for it"
        if node.output not in self.wanted:
            return "no integer layer needs its output"
        if any(value.size > 1 for value in constants):
            return "one scale would not suit its constant"
        largest = max(self.graph.descriptors[name].size for name in operands)
        if not any(name in self.wishes and self.graph.descriptors[name].size == largest for name in operands):
            return "its input is float"
        return ""

    def _read(self, node: Node, indices: tuple[int, ...]) -> None:
        self.readers[node.name] = indices
        for index in indices:
            self.wishes[node.inputs[index]].append(self.plan.settings[node.name])

    def _write(self, node: Node) -> None:
        """Quantizes a node's output, or that of the ReLU or Clip after it, which the quantizer then stands in for."""
        result, after = node.output, self.graph.sole_consumer(node.output)
        if after and isinstance(after.op.ranges, Clamped) and not self._barred(after):
            self.absorbed.add(after.name)
            result = after.output
        self.wishes[result].append(self.plan.settings[node.name])
        self.coded.add(result)

    def _move(self, node: Node) -> None:
        source = node.inputs[0]
        if source not in self.coded or (node.output in self.masked and source not in self.masked):
            return
        self._read(node, (0,))
        for name in self.live.intersection(node.outputs):
            self.wishes[name].append(self.plan.settings[node.name])
            self.coded.add(name)
            if self.plan.given.sources.get(name) != "given":
                self.leader[name] = source

    def _share_joins(self) -> None:
        """A tensor that only feeds a Concat is written in the Concat's range at once, which saves a rounding."""
        for node in self.graph.nodes:
            if isinstance(node.op, ops.Concat) and node.name in self.readers and node.output in self.wishes:
                for name in node.inputs:
                    is_free = name in self.live and name not in self.leader and name not in self.plan.given
                    if is_free and self.graph.sole_consumer(name) is node:
                        self.leader[name] = node.output

    def _group(self, tensor: str) -> str:
        path = []
        while tensor in self.leader:
            path.append(tensor)
            tensor = self.leader[tensor]
        self.leader.update(dict.fromkeys(path, tensor))
        return tensor

    def _priority(self, settings: Settings) -> tuple[bool, int, bool]:
        """A rule wins over the recipe's defaults, and of two rules the wider format wins."""
        recipe, format = self.plan.recipe, settings.activation_format
        other_observer = (settings.observer, settings.percentile) != (recipe.observer, recipe.percentile)
        same_format = (settings.activations, settings.symmetric_activations) == (
            recipe.activations,
            recipe.symmetric_activations,
        )
        return not same_format, format.bits if format else 0, other_observer

    def _is_exclusive(self, tensor: str) -> bool:
        if self.graph.producer(tensor) is None:
            return False
        all_read_codes = all(node.name in self.readers for node in self.graph.consumers(tensor))
        return tensor in self.coded or (all_read_codes and tensor not in self.graph.outputs)
