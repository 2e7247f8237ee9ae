"""The base of all ops."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from jgraph.ir.range_rules import RangeRule
from jgraph.numerics import Quantization
from jgraph.numerics.arrays import Array

if TYPE_CHECKING:
    from jgraph.ir.graph import Graph

REGISTRY: dict[str, type["Op"]] = {}


@dataclass(frozen=True)
class Op(ABC):  # noqa: B024 (its abstract methods are hidden from type checkers)
    """An operation: a frozen dataclass whose fields are its attributes.

    A subclass states `ranges` and defines `__call__`, which is at once its JAX lowering, its constant folder and,
    through `jax.eval_shape`, its shape rule. It raises `ValueError` or `TypeError` for inputs that it cannot take.
    """

    if TYPE_CHECKING:
        # Typed loosely, because every op has its own arguments and may make `ranges` a property.
        ranges: ClassVar[Any]
        __call__: ClassVar[Any]
    else:

        @property
        @abstractmethod
        def ranges(self) -> RangeRule:
            """How ranges pass through: one of `jgraph.ir.range_rules`."""

        @abstractmethod
        def __call__(self, *inputs: Array) -> Array | tuple[Array, ...]:
            """Computes the outputs. An input that was left out is None."""

    def __init_subclass__(cls) -> None:
        # Only jgraph's own op set has bare names, so that a user's `Conv` never replaces it.
        builtin = cls.__module__.startswith("jgraph.ops.")
        REGISTRY[cls.__name__ if builtin else f"{cls.__module__}.{cls.__qualname__}"] = cls

    @property
    def name(self) -> str:
        """The op's type, as recipes and reports spell it."""
        return type(self).__name__

    @property
    def static_inputs(self) -> tuple[int, ...]:
        """The inputs that decide the output's shape. They reach `__call__` as NumPy arrays."""
        return ()

    @property
    def reads_values(self) -> bool:
        """False for an op that looks only at its input's shape."""
        return True

    @property
    def subgraphs(self) -> tuple["Graph", ...]:
        """The graphs that this op runs. All that they use from outside is among the node's inputs."""
        return ()

    def with_subgraphs(self, graphs: Sequence["Graph"]) -> Self:
        """The same op with other `subgraphs`, which have the same inputs and outputs."""
        names = [f.name for f in fields(self) if any(getattr(self, f.name) is graph for graph in self.subgraphs)]
        return replace(self, **dict(zip(names, graphs, strict=True)))

    def keeps_apart(self, index: int, axis: int, inputs: Sequence[Array]) -> bool:
        """Whether the slices of input `index` along `axis` (not negative) go through alone and in order.

        A batch is split only where every op says so. `inputs` have a shape and a dtype, and static ones have values.
        """
        return False

    def weight_axis(self, index: int, ndim: int) -> int | None:
        """If a constant at input `index` is a weight, the axis of its output channels."""
        return None

    def quantization(self, inputs: Sequence[Array]) -> Quantization | None:
        """What the codes that this op writes or reads stand for. `inputs` holds constants, and None for the rest."""
        return None
