"""Runs independent calls side by side, one to a core, which keeps cores busier than XLA's threads within each op."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from itertools import islice
from typing import TypeVar

import jax
from jax.sharding import Mesh
from threadpoolctl import ThreadpoolController

from jgraph.backends.devices import DeviceLike, find_device

Item = TypeVar("Item")
Result = TypeVar("Result")

# More would take memory and gain little, since Python runs one thread at a time between NumPy's calls.
MOST_NUMPY_ITEMS = 8

_in_stream = ContextVar("in_stream", default=False)


def core_count() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_cores() -> int:
    """How many streams the caller may start. A stream starts no others, since it could wait for them forever."""
    return 1 if _in_stream.get() else core_count()


def in_streams(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """The finished results of a jitted function for each item. The items must not be traced."""
    return list(_streamed(function, items)) if len(items) > 1 else [function(item) for item in items]


def map_jitted(
    function: Callable[[Item], Result], items: Iterable[Item], device: DeviceLike, mesh: Mesh | None
) -> Iterator[Result]:
    """A jitted function's result for each item, in order. On a CPU, each core takes an item of its own."""
    if mesh is not None or find_device(device).platform != "cpu":
        yield from map(function, items)
        return
    remaining = iter(items)
    # The first call runs alone, so that it alone compiles.
    yield from (_as_stream(function, item) for item in islice(remaining, 1))
    yield from _streamed(function, remaining)


def map_numpy(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """A NumPy function's result for each item, in order. Each core takes an item of its own."""
    # Between small products, NumPy's and SciPy's own threads would spin and hold each other up.
    with _libraries().limit(limits=1, user_api="blas"):
        yield from _streamed(function, items, MOST_NUMPY_ITEMS)


def _streamed(function: Callable[[Item], Result], items: Iterable[Item], at_once: int = 0) -> Iterator[Result]:
    """The results one by one. The cores work a few items ahead, also while the caller is busy with a result."""
    # These settings belong to the calling thread, and decide the results' types and place.
    wide, device = jax.enable_x64.value, jax.default_device.value

    def run(item: Item) -> Result:
        with jax.enable_x64(wide), jax.default_device(device):
            return _as_stream(function, item)

    ahead: deque[Future[Result]] = deque()
    for item in items:
        ahead.append(_threads().submit(run, item))
        if len(ahead) > (at_once or core_count()):
            yield ahead.popleft().result()
    while ahead:
        yield ahead.popleft().result()


def _as_stream(function: Callable[[Item], Result], item: Item) -> Result:
    token = _in_stream.set(True)
    try:
        return jax.block_until_ready(function(item))
    finally:
        _in_stream.reset(token)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count(), thread_name_prefix="jgraph")


@functools.cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()
