"""Finds what a result needs, among a graph's nodes or a file's operators."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Protocol, TypeVar


class Wired(Protocol):
    """Anything that reads some tensors and writes others."""

    @property
    def inputs(self) -> Collection[Hashable]: ...

    @property
    def outputs(self) -> Collection[Hashable]: ...


Step = TypeVar("Step", bound=Wired)


def leading_to(steps: Sequence[Step], results: Iterable[Hashable]) -> list[Step]:
    """The steps that these tensors depend on. They must be in the order in which they run, and stay so."""
    needed = set(results)
    kept = []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            kept.append(step)
    return kept[::-1]
