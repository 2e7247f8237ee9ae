"""Labels on JAX calls, by which `jg.trace` knows them for what they are and need not translate their arithmetic.

A label is the name of a jitted function, because that is all that a jaxpr keeps of it.
"""

import json
from collections.abc import Callable
from typing import Any

import jax

PREFIX = "jgraph:"


def marked(function: Callable[..., Any], **label: Any) -> Callable[..., Any]:
    """The function, jitted, under a label of JSON values."""

    def call(*operands: Any) -> Any:
        return function(*operands)

    call.__name__ = PREFIX + json.dumps(label)
    return jax.jit(call)


def read_label(name: str) -> dict[str, Any]:
    """The label in a jitted function's name; empty if it has none."""
    return json.loads(name.removeprefix(PREFIX)) if name.startswith(PREFIX) else {}
