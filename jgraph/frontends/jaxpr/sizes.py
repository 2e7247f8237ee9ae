"""Sizes that are ints, or JAX's symbolic expressions in the dynamic sizes."""

import ast
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from jax.export import is_symbolic_dim

Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]
Number = TypeVar("Number")

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}
_ON_INTS = {"max": max, "min": min}


def interpret(
    size: Size, leaf: Callable[[int | str], Number], combine: Callable[[str, Number, Number], Number]
) -> Number:
    """A size computed from its ints and symbols by add, sub, mul, floordiv, mod, max and min.

    JAX keeps an expression's structure private, but prints it in the syntax that `symbolic_shape` documents.
    """

    def visit(node: Any) -> Number:
        if isinstance(node, ast.Name | ast.Constant):
            return leaf(node.id if isinstance(node, ast.Name) else ast.literal_eval(node))
        if isinstance(node, ast.UnaryOp):
            return combine("sub", leaf(0), visit(node.operand))
        if isinstance(node, ast.Call):
            return combine(ast.unparse(node.func), *map(visit, node.args))
        if isinstance(node.op, ast.Pow):
            power = base = visit(node.left)
            for _ in range(node.right.value - 1):
                power = combine("mul", power, base)
            return power
        return combine(_OPERATORS[type(node.op)], visit(node.left), visit(node.right))

    if not is_symbolic_dim(size):
        return leaf(int(size))
    return visit(ast.parse(str(size).replace("^", "**").strip(), mode="eval").body)


def concrete(size: Size, symbols: Mapping[str, int]) -> int:
    """A size, given the value of each symbol."""
    return interpret(
        size,
        lambda leaf: symbols[leaf] if isinstance(leaf, str) else leaf,
        lambda name, a, b: (_ON_INTS.get(name) or getattr(operator, name))(a, b),
    )


def is_one(size: Size) -> bool:
    """`size == 1`, without JAX's slow attempt to prove that of a symbol."""
    return not is_symbolic_dim(size) and size == 1


def broadcast(*shapes: Shape) -> Shape:
    """The shape that these shapes, which are known to fit, broadcast to."""
    ndim = max(map(len, shapes))
    columns = zip(*(padded(shape, ndim) for shape in shapes))
    return tuple(next((size for size in column if not is_one(size)), 1) for column in columns)


def padded(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + tuple(shape)


def long_axes(shape: Shape) -> list[int]:
    """The axes whose size is not 1."""
    return [axis for axis, size in enumerate(shape) if not is_one(size)]


def long_sizes(shape: Shape) -> list[Size]:
    return [size for size in shape if not is_one(size)]
