"""Runs independent calls side by side, one to a core, which keeps cores busier than XLA's threads within each op."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

Item = TypeVar("Item")
Result = TypeVar("Result")


def core_count() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_streams(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The finished results of a jitted function for each item. The items must not be traced."""
    # These settings belong to the calling thread, and decide the results' types and place.
    wide, device = jax.enable_x64.value, jax.default_device.value

    def run(item: Item) -> Result:
        with jax.enable_x64(wide), jax.default_device(device):
            return jax.block_until_ready(function(item))

    return list(_threads().map(run, items)) if len(items) > 1 else [function(item) for item in items]


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), thread_name_prefix="jgraph")
