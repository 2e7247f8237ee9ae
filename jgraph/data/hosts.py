"""Files read by several hosts together: each reads and decodes its share of the samples, and passes it to the others.

Every host still ends up with whole batches, so nothing after the reading needs to know. All hosts must read the same
batches in the same order, as they do when they run one program.
"""

import math
import zlib
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jgraph.backends.devices import BATCH_AXIS, to_host
from jgraph.data.rows import FileRows, Rows
from jgraph.errors import DataError, Error

# Each host's share starts with this many bytes of text, which say why it could not be read.
MESSAGE_BYTES = 1024


class SharedRows(Rows):
    """Rows of which each host reads every n-th. A row always has the same host, which so decodes it only once."""

    def __init__(self, rows: FileRows, mesh: Mesh) -> None:
        self.shape = rows.shape
        self._rows = rows
        by_host = {device.process_index: device for device in mesh.devices.flat}
        self._hosts = sorted(by_host)
        self._mesh = Mesh(np.array([by_host[host] for host in self._hosts]), (BATCH_AXIS,))
        fingerprints = self._exchange(np.array([zlib.crc32(rows.fingerprint())], np.uint32).view(np.uint8))
        if (fingerprints != fingerprints[0]).any():
            raise DataError("the hosts passed different data. Every host of a mesh must name the same samples.")

    def read(self, groups: Sequence[np.ndarray], keep: bool = False) -> Iterator[np.ndarray]:
        hosts = len(self._hosts)
        own = self._hosts.index(jax.process_index())
        dtype = self._rows.dtype
        row_bytes = math.prod(self.shape[1:]) * dtype.itemsize
        shares = [numbers[numbers % hosts == own] for numbers in groups]
        own_rows = self._rows.read([share for share in shares if share.size], keep)
        for numbers, share in zip(groups, shares):
            owners = numbers % hosts
            sent = np.zeros(MESSAGE_BYTES + np.bincount(owners).max() * row_bytes, np.uint8)
            try:
                if share.size:
                    sent[MESSAGE_BYTES:][: share.size * row_bytes] = next(own_rows).ravel().view(np.uint8)
            except Error as error:  # Raising it here alone would leave the other hosts waiting.
                message = np.frombuffer(str(error).encode(errors="replace")[:MESSAGE_BYTES], np.uint8)
                sent[: message.size] = message
            rows = np.empty((len(numbers), row_bytes), np.uint8)
            for host, received in enumerate(self._exchange(sent)):
                if text := received[:MESSAGE_BYTES].tobytes().rstrip(b"\0").decode(errors="replace"):
                    raise DataError(f"on host {self._hosts[host]}, {text}")
                count = np.count_nonzero(owners == host)
                rows[owners == host] = received[MESSAGE_BYTES:][: count * row_bytes].reshape(count, row_bytes)
            yield rows.view(dtype).reshape(len(numbers), *self.shape[1:])

    def _exchange(self, sent: np.ndarray) -> np.ndarray:
        """Every host's bytes, a row for each."""
        sharding = NamedSharding(self._mesh, PartitionSpec(BATCH_AXIS))
        return to_host(jax.make_array_from_callback((len(self._hosts), sent.size), sharding, lambda _: sent[None]))
