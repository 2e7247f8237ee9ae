"""Keeps what can be read only once, or only slowly, in a temporary file."""

import math
import os
import tempfile
import threading
import weakref
from typing import NamedTuple

import numpy as np

from jgraph.errors import FileError


class Ticket(NamedTuple):
    """Where an array lies in a spool."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


class Spool:
    """A temporary file of arrays, which is deleted with the spool. Threads may share one."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()  # The file has one position.
        weakref.finalize(self, self._file.close)

    def put(self, array: np.ndarray) -> Ticket:
        """Stores a copy of an array."""
        try:
            with self._lock:
                offset = self._file.seek(0, os.SEEK_END)
                self._file.write(np.ravel(array).view(np.uint8).data)
                self._file.flush()
        except OSError as error:
            raise FileError(
                f"cannot keep the data in {tempfile.gettempdir()!r} for a further pass: {error.strerror or error}. "
                "Use fewer samples, or point TMPDIR at a larger disk."
            ) from error
        return Ticket(offset, array.shape, array.dtype)

    def get(self, ticket: Ticket) -> np.ndarray:
        """The array that `put` stored."""
        raw = np.empty(math.prod(ticket.shape) * ticket.dtype.itemsize, np.uint8)
        with self._lock:
            self._file.seek(ticket.offset)
            self._file.readinto(raw.data)
        return raw.view(ticket.dtype).reshape(ticket.shape)
