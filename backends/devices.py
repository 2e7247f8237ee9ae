"""Devices, meshes, and `jax.jit` with the options that suit each."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jgraph.errors import DataError, UnsupportedError
from jgraph.machine import COMPILER_OPTIONS, is_tracing, jit_with_options
from jgraph.numerics.arrays import Array

# A `jax.Device`, a platform such as "cpu" or "gpu", one of its devices such as "gpu:1", or None for JAX's default.
DeviceLike: TypeAlias = jax.Device | str | None

BATCH_AXIS = "batch"


def find_device(device: DeviceLike = None, mesh: Mesh | None = None) -> Any:
    """The device that is meant; for a mesh, this process's first."""
    if mesh is not None:
        if device is not None:
            raise UnsupportedError("pass device= or mesh=, not both.")
        return batch_mesh(mesh).local_devices[0]
    device = jax.default_device.value if device is None else device
    if device is None or isinstance(device, jax.Device):
        return device or jax.local_devices()[0]
    platform, _, index = str(device).partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError) as error:
        known = ", ".join(f"{found.platform}:{index}" for index, found in enumerate(jax.local_devices()))
        raise UnsupportedError(f"JAX has no device {device!r} here. It has {known}.") from error


def batch_mesh(mesh: Mesh) -> Mesh:
    """All of a mesh's devices along one axis, which splits batches."""
    if not isinstance(mesh, Mesh):
        raise UnsupportedError(f"mesh= takes a jax.sharding.Mesh, not a {type(mesh).__name__}.")
    return Mesh(mesh.devices.reshape(-1), (BATCH_AXIS,))


def jit(
    function: Callable[..., Any], device: DeviceLike = None, *, mesh: Mesh | None = None, **options: Any
) -> Callable[..., Any]:
    """`jax.jit` with the compiler options that are fastest on the device. With a mesh, every host gets all results.

    Under another transformation it takes no options, because JAX allows them only on the outermost `jit`.
    """
    if mesh is not None:
        options["out_shardings"] = NamedSharding(batch_mesh(mesh), PartitionSpec())
    found = find_device(device, mesh)
    compiler_options = COMPILER_OPTIONS[found.platform] | options.pop("compiler_options", {})
    nested = jax.jit(function, **options)
    outermost = jit_with_options(function, compiler_options, **options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if device is None else jax.default_device(found):
            return (nested if is_tracing() else outermost)(*args, **kwargs)

    return call


def place(inputs: Any, device: DeviceLike = None, mesh: Mesh | None = None) -> Any:
    """A batch on the device, or split across the mesh. Every host passes the whole batch.

    An array whose first axis does not divide among the devices goes whole to each. Either way a jitted function gives
    the results that it would on one device. An array that is already spread over several hosts is only resharded.

    Raises:
        DataError: The hosts of the mesh passed different batches.
    """
    if mesh is not None and batch_mesh(mesh).is_multi_process:
        _check_hosts_agree([value for value in jax.tree.leaves(inputs) if _is_local(value)], batch_mesh(mesh))
    return _put(inputs, device, mesh, split=True)


def replicate(values: Any, device: DeviceLike = None, mesh: Mesh | None = None) -> Any:
    """Parameters on the device, or a whole copy on each of the mesh's."""
    return _put(values, device, mesh, split=False)


def to_host(value: Array) -> np.ndarray:
    """An array's values. If it is split among several hosts, all of them must call this."""
    if _is_local(value) or value.is_fully_replicated:
        return np.asarray(value)
    return np.asarray(_gather(value.sharding.mesh)(value))


def _put(values: Any, device: DeviceLike, mesh: Mesh | None, split: bool) -> Any:
    found = find_device(device, mesh)
    if mesh is None:
        return jax.device_put(values, None if device is None else found)
    devices = batch_mesh(mesh)

    def put(value: Array) -> Array:
        divides = split and np.ndim(value) > 0 and len(value) % devices.size == 0
        sharding = NamedSharding(devices, PartitionSpec(BATCH_AXIS) if divides else PartitionSpec())
        if not _is_local(value):
            return jax.device_put(value, sharding)
        # As in `device_put`, a 64-bit array keeps its width only if it is JAX's.
        with jax.enable_x64(jax.enable_x64.value or isinstance(value, jax.Array)):
            value = np.asarray(value)
            return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)

    return jax.tree.map(put, values)


def _is_local(value: Array) -> bool:
    """Whether this host holds all of an array's values."""
    return not isinstance(value, jax.core.Tracer) and getattr(value, "is_fully_addressable", True)


def _check_hosts_agree(arrays: list[Array], mesh: Mesh) -> None:
    """Compares checksums across the hosts. Each takes its devices' rows from its own copy, so the copies must match."""
    if not arrays or is_tracing():
        return
    checksum = zlib.crc32(repr([np.shape(array) for array in arrays]).encode())
    for array in arrays:
        checksum = zlib.crc32(np.asarray(array).tobytes(), checksum)
    by_device = _put(np.full(mesh.size, checksum, np.uint32), None, mesh, split=True)
    checksums = to_host(by_device)
    if (checksums != checksums[0]).any():
        other = mesh.devices[np.argmax(checksums != checksums[0])].process_index
        raise DataError(
            f"hosts {mesh.devices[0].process_index} and {other} passed different data. Every host of a mesh must pass "
            "the same samples in the same order, so give any shuffling or augmentation the same seed on each."
        )


@functools.lru_cache(maxsize=8)
def _gather(mesh: Mesh) -> Callable[[Array], Array]:
    return jit(lambda x: x, mesh=mesh)
