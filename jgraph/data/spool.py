"""Keeps what can be read only once, or only slowly, in a temporary file."""

import tempfile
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
    """A temporary file of arrays, which goes when the spool does."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, array: np.ndarray) -> Ticket:
        try:
            offset = self._file.seek(0, 2)
            self._file.write(array.tobytes())
            self._file.flush()
        except OSError as error:
            raise FileError(
                f"cannot keep the data in {tempfile.gettempdir()!r} for a further pass: {error.strerror}. "
                "Use fewer samples, or point TMPDIR at a larger disk."
            ) from error
        return Ticket(offset, array.shape, array.dtype)

    def get(self, ticket: Ticket) -> np.ndarray:
        array = np.empty(ticket.shape, ticket.dtype)
        self._file.seek(ticket.offset)
        self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array
