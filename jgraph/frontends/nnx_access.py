"""Flax's NNX, which jgraph imports only when it is used, because some releases of JAX break that import."""

import sys
from typing import Any


def is_nnx(value: Any, *classes: str) -> bool:
    """Whether a value is an instance of one of NNX's classes. Nothing can be before NNX is imported."""
    return nnx() is not None and isinstance(value, tuple(getattr(nnx(), name) for name in classes))


def nnx() -> Any:
    """The module `flax.nnx`, or None if nobody has imported it."""
    return sys.modules.get("flax.nnx")
