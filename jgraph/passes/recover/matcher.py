"""Looks backwards from a node, a bounded number of steps, to see what it computes."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from enum import IntEnum
from typing import Any

import ml_dtypes
import numpy as np

from jgraph import ops
from jgraph.ir import Graph, GraphBuilder, Node, Op
from jgraph.ir.builder import Operand
from jgraph.numerics.arrays import is_float

# How far back a search goes. It keeps the whole pass linear.
DEPTH = 6
RESHAPES = (ops.Reshape, ops.Unsqueeze, ops.Squeeze, ops.Flatten)
COMMUTATIVE = (ops.Add, ops.Mul, ops.Max, ops.Min)

# (op class, *patterns of its inputs), a number, or a name that stands for the same tensor wherever it appears.
Pattern = tuple[Any, ...] | float | str
Bindings = dict[str, str]


class Origin(IntEnum):
    """The most changeable thing that a tensor's values depend on."""

    FIXED = 0
    WEIGHT = 1
    INPUT = 2


def close(value: float, ideal: float) -> bool:
    """Whether a constant is the ideal one, as people type it or as half precision holds it."""
    nearest = (ideal, float(np.float16(ideal)), float(ml_dtypes.bfloat16(ideal)))
    return math.isclose(value, ideal, rel_tol=5e-5, abs_tol=0 if ideal else 1e-7) or value in nearest


class Matcher:
    """Questions about the nodes in a builder. `source` is the graph that the builder is a rewrite of."""

    def __init__(self, builder: GraphBuilder, weights: Collection[str] = (), source: Graph | None = None) -> None:
        self.builder = builder
        self._weights = weights
        self._origins: dict[str, Origin] = {}
        self._aliases: dict[str, str] = {}
        self._seen = 0
        self._declared = source.descriptors if source else {}
        self._uses = Counter(
            [*source.outputs, *(name for node in source.nodes for name in node.inputs)] if source else []
        )

    def shape(self, tensor: str) -> tuple[int, ...]:
        return (self.builder.descriptors.get(tensor) or self._declared[tensor]).shape

    def is_float(self, tensor: str) -> bool:
        return is_float((self.builder.descriptors.get(tensor) or self._declared[tensor]).dtype)

    def origin(self, tensor: str) -> Origin:
        if tensor in self.builder.constants:
            return Origin.WEIGHT if tensor in self._weights else Origin.FIXED
        self._catch_up()
        return self._origins.get(tensor, Origin.INPUT)

    def is_constant(self, tensor: str) -> bool:
        return self.origin(tensor) != Origin.INPUT

    def value(self, tensor: str) -> np.ndarray | None:
        """A tensor's values, if they are at hand and can never change."""
        if not tensor or self.origin(tensor) != Origin.FIXED:
            return None
        example = self.builder.examples[self._aliases.get(tensor, tensor)]
        return example if isinstance(example, np.ndarray) else None

    def scalar(self, tensor: str) -> float | None:
        value = self.value(tensor)
        return float(value.item()) if value is not None and value.size == 1 else None

    def is_filled(self, tensor: str, number: float) -> bool:
        value = self.value(tensor)
        return value is not None and bool((value == number).all())

    def inputs(self, node: Node) -> tuple[str, ...]:
        """A node's inputs, seen through the ops that change nothing."""
        self._catch_up()
        return tuple(self._aliases.get(name, name) for name in node.inputs)

    def producer(self, tensor: str, kinds: Any = Op) -> Any:
        """The node that writes a tensor, if its op is of these classes."""
        node = self.builder.producer(tensor)
        return node if node and isinstance(node.op, kinds) else None

    def private_producer(self, tensor: str, kinds: Any) -> Any:
        """As `producer`, for a tensor that is read just once. Such a node can be replaced without running twice."""
        return self.producer(tensor, kinds) if self._uses[tensor] == 1 else None

    def orders(self, node: Node) -> Iterator[tuple[str, ...]]:
        """A node's inputs, and swapped as well if their order does not matter."""
        inputs = self.inputs(node)
        yield inputs
        if isinstance(node.op, COMMUTATIVE) and len(inputs) == 2:
            yield inputs[::-1]

    def match(self, target: Node | str, pattern: Pattern) -> Bindings | None:
        """The tensors that the pattern's names stand for, if it describes the target."""
        return next(self.matches(target, pattern, {}), None)

    def matches(self, target: Node | str, pattern: Pattern, bound: Bindings) -> Iterator[Bindings]:
        """Every way in which the pattern describes the target, given what is already bound."""
        if isinstance(pattern, tuple):
            node = target if isinstance(target, Node) else self.builder.producer(target)
            if node and isinstance(node.op, pattern[0]) and len(node.inputs) == len(pattern) - 1:
                for inputs in self.orders(node):
                    ways = [bound]
                    for name, part in zip(inputs, pattern[1:]):
                        ways = [more for way in ways for more in self.matches(name, part, way)]
                    yield from ways
        elif isinstance(target, str) and isinstance(pattern, str):
            if bound.get(pattern, target) == target:
                yield {**bound, pattern: target}
        elif isinstance(target, str) and self.scalar(target) == pattern:
            yield bound

    def product(self, target: Node | str, stop: str = "") -> tuple[float, dict[str, float]]:
        """The target as a number times powers of tensors. It does not look inside `stop`."""
        powers: dict[str, float] = defaultdict(float)

        def expand(item: Node | str, power: float, depth: int) -> float:
            name = item.output if isinstance(item, Node) else item
            node = item if isinstance(item, Node) else self.builder.producer(item)
            number = None if node is item else self.scalar(name)
            if number and 1e-20 < abs(number) < 1e20 and abs(power) <= 8 and (number > 0 or power % 1 == 0):
                return number**power
            # A root stays whole, since sqrt(a * b) need not be sqrt(a) * sqrt(b).
            parts = self._factors(node) if node and depth and name != stop and power % 1 == 0 else None
            if node is None or parts is None:
                powers[name] += power
                return 1.0
            sign = -1.0 if isinstance(node.op, ops.Neg) and power % 2 else 1.0
            return math.prod((expand(part, power * own, depth - 1) for part, own in parts), start=sign)

        return expand(target, 1, DEPTH), dict(powers)

    def lines(self, target: Node | str) -> Iterator[tuple[float, str, float]]:
        """Each (a, x, b) for which the target is `a * x + b`, from the nearest x to the farthest."""
        slope, offset = 1.0, 0.0
        if isinstance(target, str):
            yield slope, target, offset
        node = target if isinstance(target, Node) else self.builder.producer(target)
        for _ in range(DEPTH):
            step = self._line(node) if node else None
            if step is None:
                return
            inner_slope, x, inner_offset = step
            offset += slope * inner_offset
            slope *= inner_slope
            yield slope, x, offset
            node = self.builder.producer(x)

    def replace(self, node: Node, op: Op, x: str, *rest: Operand, name: str | None = None) -> bool:
        """Writes the node's output with an op that keeps the shape of `x`, unless broadcasting had changed it."""
        return self.shape(x) == self.shape(node.output) and self.write(node, op, x, *rest, name=name)

    def write(self, node: Node, op: Op, *inputs: Operand, name: str | None = None) -> bool:
        self.builder.add(op, *inputs, name=name or node.name, output=node.output)
        return True

    def step(self, node: Node, op: Op, *inputs: Operand, name: str | None = None) -> str:
        """Adds a node on the way to the replacement of `node`."""
        output = self.builder.step(node.output, op.name)
        return self.builder.add(op, *inputs, name=name or output, output=output)

    def spans(self, tensor: str, shape: tuple[int, ...], axes: Collection[int]) -> bool:
        """Whether a constant has an entry for each position of these axes of the shape, and no more."""
        own = self.shape(tensor)
        wanted = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
        return self.is_constant(tensor) and (1,) * (len(shape) - len(own)) + own == wanted

    def reshaped(self, node: Node, tensor: str, shape: tuple[int, ...]) -> str:
        """A constant in this shape: if it was reshaped from one that has it, that one."""
        for _ in range(DEPTH):
            if self.shape(tensor) == shape:
                return tensor
            if not (source := self.producer(tensor, RESHAPES)):
                break
            tensor = self.inputs(source)[0]
        return self.step(node, ops.Reshape(), tensor, np.array(shape, np.int64))

    def _factors(self, node: Node) -> list[tuple[str, float]] | None:
        """The node as a product: each of its inputs with the power that it is raised to."""
        inputs = self.inputs(node)
        for kind, powers in (
            (ops.Mul, (1, 1)),
            (ops.Div, (1, -1)),
            (ops.Neg, (1,)),
            (ops.Reciprocal, (-1,)),
            (ops.Sqrt, (0.5,)),
        ):
            if isinstance(node.op, kind):
                return list(zip(inputs, powers))
        exponent = self.scalar(inputs[1]) if isinstance(node.op, ops.Pow) else None
        return [(inputs[0], exponent)] if exponent else None

    def _line(self, node: Node) -> tuple[float, str, float] | None:
        """(a, x, b), if the node by itself is `a * x + b`."""
        if isinstance(node.op, ops.Neg):
            return -1, self.inputs(node)[0], 0
        if not isinstance(node.op, ops.Add | ops.Sub | ops.Mul | ops.Div):
            return None
        for x, other in self.orders(node):
            if (number := self.scalar(other)) is None:
                continue
            if isinstance(node.op, ops.Add | ops.Sub):
                return 1, x, number if isinstance(node.op, ops.Add) else -number
            return (number if isinstance(node.op, ops.Mul) else 1 / number, x, 0) if number else None
        first, second = self.inputs(node)
        number = self.scalar(first)
        return (-1, second, number) if isinstance(node.op, ops.Sub) and number is not None else None

    def _catch_up(self) -> None:
        """Records the origins and aliases of the nodes that were added since the last call."""
        nodes = self.builder.nodes[self._seen :]
        self._seen = len(self.builder.nodes)
        for node in nodes:
            # Dequantized weights stay as they are, so that a quantized graph keeps its arithmetic.
            opaque = not node.op.reads_values or isinstance(node.op, ops.Dequantize | ops.FakeQuant)
            origin = max((self.origin(name) for name in node.inputs if name), default=Origin.FIXED)
            self._origins.update(dict.fromkeys(node.outputs, Origin.INPUT if opaque else origin))
            if type(node.op) in (ops.Identity, ops.Cast):
                before, after = (self.builder.descriptors[name] for name in (node.inputs[0], node.output))
                if before.dtype == after.dtype:
                    self._aliases[node.output] = self._aliases.get(node.inputs[0], node.inputs[0])
