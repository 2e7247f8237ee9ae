"""Finds what a result needs, among a graph's nodes or a file's operators."""

from collections.abc import Collection, Hashable, Iterable, Sequence, Set
from typing import Protocol, TypeVar


class Wired(Protocol):
    """Anything that reads some tensors and writes others."""

    @property
    def inputs(self) -> Collection[Hashable]: ...

    @property
    def outputs(self) -> Collection[Hashable]: ...


Step = TypeVar("Step", bound=Wired)


def leading_to(steps: Sequence[Step], results: Iterable[Hashable], given: Set[Hashable] = frozenset()) -> list[Step]:
    """The steps that these tensors depend on, if some others are `given`, and those that work only by side effect.

    The steps must be in the order in which they run, and stay so.
    """
    needed = set(results) - given
    kept = []
    for step in reversed(steps):
        if not step.outputs or not needed.isdisjoint(step.outputs):
            needed.update(name for name in step.inputs if name not in given)
            kept.append(step)
    return kept[::-1]
