"""Ops from the plain values that a file holds, checked against the types of their fields."""

import functools
import typing
from collections.abc import Mapping
from dataclasses import MISSING, fields
from types import UnionType
from typing import Any, Literal

from jgraph.ir import Op


@functools.cache
def attribute_types(op_type: type[Op]) -> dict[str, Any]:
    """Each attribute's name and annotation."""
    hints = typing.get_type_hints(op_type)
    return {field.name: hints[field.name] for field in fields(op_type)}


def changed_attributes(op: Op) -> dict[str, Any]:
    """The attributes that differ from their defaults."""
    return {f.name: getattr(op, f.name) for f in fields(op) if f.default is MISSING or getattr(op, f.name) != f.default}


def make_op(op_type: type[Op], values: Mapping[str, Any]) -> Op:
    """An op with these attributes. Raises `ValueError` or `TypeError` if one is missing or of the wrong kind."""
    types = attribute_types(op_type)
    if unknown := values.keys() - types.keys():
        raise ValueError(f"{op_type.__name__} has no attribute {min(unknown)!r}")
    return op_type(**{name: _convert(value, types[name], name) for name, value in values.items()})


def _convert(value: Any, kind: Any, name: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union) and len(arguments) == 2 and arguments[1] is type(None):
        return None if value is None else _convert(value, arguments[0], name)
    if origin is Literal and value not in arguments:
        raise ValueError(f"its {name} must be one of {', '.join(map(repr, arguments))}, not {value!r}")
    if isinstance(value, list | tuple) and kind not in (bool, int, float, str):
        item = arguments[0] if origin is tuple and arguments[1:] == (...,) else Any
        return tuple(_convert(each, item, name) for each in value)
    accepted = {bool: (int,), int: (int,), float: (int, float), str: (str,)}.get(kind)
    if origin is tuple or (accepted and not isinstance(value, accepted)):
        raise TypeError(f"its {name} cannot be {value!r}")
    return bool(value) if kind is bool else value
