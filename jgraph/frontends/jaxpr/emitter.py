"""Adds nodes for values whose shapes may be symbolic."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.export import is_symbolic_dim

from jgraph import ops
from jgraph.frontends.jaxpr import sizes
from jgraph.frontends.jaxpr.sizes import Shape, Size, long_axes, long_sizes, padded
from jgraph.ir import Descriptor, Graph, GraphBuilder, Op
from jgraph.ir.builder import Operand
from jgraph.ir.evaluator import evaluate, fold
from jgraph.ir.inference import LARGEST_TRACKED_VALUE
from jgraph.numerics.arrays import is_float
from jgraph.ops.movement import NO_END
from jgraph.passes.recover.matcher import Matcher, Origin

_SIZE_OPS = {"add": ops.Add(), "sub": ops.Sub(), "mul": ops.Mul(), "mod": ops.Mod(), "max": ops.Max(), "min": ops.Min()}


class NoOpError(Exception):
    """The op set cannot express this use of a primitive."""


@dataclass(frozen=True)
class Value:
    """An array of some `shape`, held by a tensor whose `stored` shape broadcasts to it.

    JAX spells every broadcast out, and ops broadcast by themselves, so a value is expanded only when an op needs that.
    """

    name: str
    shape: Shape
    stored: Shape

    @classmethod
    def of(cls, name: str, shape: Sequence[Size]) -> "Value":
        return cls(name, tuple(shape), tuple(shape))

    @property
    def ndim(self) -> int:
        return len(self.shape)


def declared(dtype: Any) -> np.dtype:
    """Half precision is widened, since a graph is quantized from float32 and runtimes lack most bfloat16 kernels."""
    return np.dtype(np.float32) if is_float(dtype) and np.dtype(dtype).itemsize == 2 else np.dtype(dtype)


class Emitter:
    """A builder that computes nothing twice, and folds what depends on neither inputs nor weights.

    Attributes:
        weights: The constants that hold the model's weights. They stay as they are, so that they can be replaced.
        symbols: Each dynamic size's example value, and the input, axis and multiple at which it is found.
        scopes: The path of the module that made each node.
        meanings: What some tensors are known to be, by (kind, tensor), so that later primitives can see through them.
        baked: The weights whose present values went into codes or scales, so that they can no longer be replaced.
        inlined: The graphs whose nodes were taken over, and `given_names` the names that those nodes are to keep.
    """

    def __init__(self, name: str) -> None:
        self.builder = GraphBuilder(name)
        self.weights: set[str] = set()
        self.matcher = Matcher(self.builder, self.weights)
        self.symbols: dict[str, tuple[int, str, int, int]] = {}
        self.scope = ""
        self.scopes: dict[str, str] = {}
        self.meanings: dict[tuple[str, str], Any] = {}
        self.baked: set[str] = set()
        self.inlined: list[Graph] = []
        self.given_names: dict[str, str] = {}
        self._values: dict[str, np.ndarray] = {}
        self._from_shapes: set[str] = set()
        self._made: dict[Any, tuple[str, ...]] = {}

    def dtype(self, value: Value) -> np.dtype:
        return self.builder.descriptors[value.name].dtype

    def is_boolean(self, value: Value) -> bool:
        return self.dtype(value).kind == "b"

    def is_constant(self, value: Value) -> bool:
        return self.matcher.is_constant(value.name)

    def is_static(self, name: str) -> bool:
        """Whether a tensor follows from shapes alone, and so may decide a shape."""
        return name in self._from_shapes or self.matcher.origin(name) == Origin.FIXED

    def number(self, value: Value) -> float | None:
        """The one number that a value always holds, if there is one."""
        return self.matcher.scalar(value.name)

    def peek(self, name: str) -> np.ndarray:
        """The present values of a tensor that depends on no input."""
        if name in self.builder.constants:
            return self.builder.constants[name]
        if name not in self._values:
            node = self.builder.producer(name)
            assert node is not None
            self._values.update(zip(node.outputs, fold(node.op, [self.peek(x) if x else None for x in node.inputs])))
        return self._values[name]

    def bake(self, name: str) -> np.ndarray:
        """As `peek`, for values that the graph is going to hold in place of the weights behind them."""
        self.baked |= self.weights_behind(name)
        return self.peek(name)

    def bake_with_xla(self, name: str) -> np.ndarray:
        """As `bake`, but compiled as the model itself would be.

        XLA divides otherwise than NumPy in the last bit, and that decides a rounding's ties. Qwix puts each channel's
        largest weight right on one.
        """
        weights = {weight: self.bake(weight) for weight in self.weights_behind(name)}
        part = self.builder.build([name])
        return np.asarray(jax.jit(lambda weights: evaluate(part, weights)[name])(weights))

    def weights_behind(self, name: str) -> set[str]:
        """The weights that a tensor which depends on no input is computed from."""
        seen, pending = {name}, [name]
        while pending:
            if node := self.builder.producer(pending.pop()):
                pending += set(node.inputs) - seen
                seen.update(node.inputs)
        return seen & self.weights

    def descriptor(self, shape: Shape, dtype: Any) -> Descriptor:
        examples = {symbol: found[0] for symbol, found in self.symbols.items()}
        names = tuple(str(size) if is_symbolic_dim(size) else None for size in shape)
        return Descriptor(tuple(sizes.concrete(size, examples) for size in shape), declared(dtype), names)

    def constant(self, values: Any, dtype: Any = None) -> Value:
        array = np.asarray(values, dtype)
        array = array.astype(declared(array.dtype), copy=False)
        if array.size > LARGEST_TRACKED_VALUE:
            return Value.of(self.builder.constant(array), array.shape)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._made:
            self._made[key] = (self.builder.constant(array),)
        return Value.of(self._made[key][0], array.shape)

    def emit_all(self, op: Op, *operands: Operand) -> tuple[str, ...]:
        inputs = [x if x is None or isinstance(x, str) else self.constant(x).name for x in operands]
        key = op, *inputs
        if key in self._made:
            return self._made[key]
        names = [name for name in inputs if name]
        fixed = all(name in self.builder.constants and name not in self.weights for name in names)
        if fixed and not op.subgraphs:
            results = fold(op, [self.builder.constants[name] if name else None for name in inputs])
            self._made[key] = tuple(self.constant(result).name for result in results)
        else:
            node = self.builder.add_node(op, *inputs)
            self.scopes[node.name], self._made[key] = self.scope, node.outputs
            if not op.reads_values or all(map(self.is_static, names)):
                self._from_shapes.update(node.outputs)
        return self._made[key]

    def emit(self, op: Op, *operands: Operand) -> str:
        return self.emit_all(op, *operands)[0]

    def apply(self, op: Op, *operands: Value | float) -> Value:
        """An element-wise op. Numbers take the dtype of the last value."""
        dtype = self.dtype(next(x for x in reversed(operands) if isinstance(x, Value)))
        values = [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]
        shape, stored = sizes.broadcast(*(x.shape for x in values)), sizes.broadcast(*(x.stored for x in values))
        return Value(self.emit(op, *(x.name for x in values)), shape, stored)

    def vector(self, entries: Sequence[Size]) -> str:
        """An int64 tensor of these sizes."""
        if not any(map(is_symbolic_dim, entries)):
            return self.constant(entries, np.int64).name
        parts = [sizes.interpret(size, self._size_leaf, self._size_op) for size in entries]
        return parts[0] if len(parts) == 1 else self.emit(ops.Concat(0), *parts)

    def scalar(self, size: Size, dtype: Any = np.int64) -> Value:
        value = self.reshape(Value.of(self.vector([size]), (1,)), ())
        self.meanings["size", value.name] = size
        return self.cast(value, dtype)

    def full(self, value: Value) -> str:
        """A tensor that has the value's whole shape."""
        if value.stored == value.shape:
            return value.name
        if padded(value.stored, value.ndim) == value.shape:
            return self._reshape_tensor(value.name, value.stored, value.shape)
        wanted = [1 if own == size else size for own, size in zip(padded(value.stored, value.ndim), value.shape)]
        return self.emit(ops.Expand(), value.name, self.vector(wanted))

    def cast(self, value: Value, dtype: Any) -> Value:
        if self.dtype(value) == declared(dtype):
            return value
        result = self.apply(ops.Cast(declared(dtype).name), value)
        if ("size", value.name) in self.meanings:
            self.meanings["size", result.name] = self.meanings["size", value.name]
        return result

    def broadcast(self, value: Value, shape: Sequence[Size], axes: Sequence[int]) -> Value:
        """The value in a larger shape, with its own axes at `axes`, in order."""
        stored = [1] * len(shape)
        for axis, size in zip(axes, padded(value.stored, value.ndim)):
            stored[axis] = size
        return self._restore(value, tuple(shape), tuple(stored))

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        shape = tuple(shape)
        if long_sizes(shape) != long_sizes(value.shape):
            return Value.of(self._reshape_tensor(self.full(value), value.shape, shape), shape)
        stored, before = [1] * len(shape), padded(value.stored, value.ndim)
        for old, new in zip(long_axes(value.shape), long_axes(shape)):
            stored[new] = before[old]
        return self._restore(value, shape, tuple(stored))

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        before, absent = padded(value.stored, value.ndim), value.ndim - len(value.stored)
        shape, stored = (tuple(each[axis] for axis in order) for each in (value.shape, before))
        tensor, order = Value.of(value.name, value.stored), [int(axis) - absent for axis in order if axis >= absent]
        if earlier := self.meanings.get(("transposed", tensor.name)):
            tensor, order = earlier[0], [earlier[1][axis] for axis in order]
        moved = [axis for axis in order if not sizes.is_one(tensor.shape[axis])]
        if moved != sorted(moved):
            name = self.emit(ops.Transpose(tuple(order)), tensor.name)
            if name not in self.builder.constants:
                self.meanings["transposed", name] = tensor, order
            tensor = Value.of(name, [tensor.shape[axis] for axis in order])
        return self._restore(tensor, shape, stored)

    def slice(self, value: Value, ranges: dict[int, tuple[Size, Size, int]]) -> Value:
        """`start:end:step` along some axes. Steps are positive, and bounds lie inside the axis."""
        ranges = {axis: bounds for axis, bounds in ranges.items() if bounds != (0, value.shape[axis], 1)}
        if not ranges:
            return value
        shape = list(value.shape)
        for axis, (start, end, step) in ranges.items():
            shape[axis] = (end - start + step - 1) // step
        starts, ends, steps = zip(*ranges.values())
        ends = tuple(NO_END if end == value.shape[axis] else end for axis, end in zip(ranges, ends))
        bounds = map(self.vector, (starts, ends, list(ranges), steps))
        return Value.of(self.emit(ops.Slice(), self.full(value), *bounds), shape)

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        if len(values) == 1:
            return values[0]
        shape = list(values[0].shape)
        shape[axis] = sum(value.shape[axis] for value in values)
        result = Value.of(self.emit(ops.Concat(int(axis)), *map(self.full, values)), shape)
        self.meanings["parts", result.name] = axis % result.ndim, values
        return result

    def arange(self, size: Size, dtype: Any) -> Value:
        bounds = (self.scalar(bound).name for bound in (0, size, 1))
        return self.cast(Value.of(self.emit(ops.Range(), *bounds), (size,)), dtype)

    def _restore(self, value: Value, shape: Shape, stored: Shape) -> Value:
        """The same values under another shape, which needs no node if only leading ones are added."""
        itself = value.name, value.stored
        for name, own in (self.meanings.get(("reshaped", value.name), itself), itself):
            if padded(own, len(shape)) == stored:
                return Value(name, shape, own)
        # Ones in front of a dynamic batch are left out too, so that it stays the first axis.
        leading = long_axes(stored)[:1]
        stored = stored[leading[0] :] if leading and is_symbolic_dim(stored[leading[0]]) else stored
        return Value(self._reshape_tensor(value.name, value.stored, stored), shape, stored)

    def _reshape_tensor(self, name: str, before: Shape, after: Shape) -> str:
        if before == after:
            return name
        name, before = self.meanings.get(("reshaped", name), (name, before))
        if before == after:
            return name
        # 0 copies a size and -1 takes the rest, which spares most shapes any arithmetic.
        entries = [
            0 if is_symbolic_dim(size) and before[axis : axis + 1] == (size,) else size
            for axis, size in enumerate(after)
        ]
        empty = any(size == 0 for size in after)
        if sum(map(is_symbolic_dim, entries)) == 1 and not empty:
            entries = [-1 if is_symbolic_dim(size) else size for size in entries]
        result = self.emit(ops.Reshape(allowzero=empty), name, self.vector(after if empty else entries))
        if result not in self.builder.constants:
            self.meanings["reshaped", result] = name, before
        return result

    def _size_leaf(self, leaf: int | str) -> str:
        if isinstance(leaf, int):
            return self.vector([leaf])
        _, tensor, axis, multiple = self.symbols[leaf]
        size = self.emit(ops.Shape(axis, axis + 1), tensor)
        return size if multiple == 1 else self.emit(ops.Div(), size, self.vector([multiple]))

    def _size_op(self, name: str, a: str, b: str) -> str:
        if name == "floordiv":  # Div rounds toward zero.
            return self.emit(ops.Div(), self.emit(ops.Sub(), a, self.emit(ops.Mod(), a, b)), b)
        return self.emit(_SIZE_OPS[name], a, b)
