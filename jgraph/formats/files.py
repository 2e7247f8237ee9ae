"""Reading that fails with a clear error, and writing that never leaves half a file."""

import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jgraph.errors import FileError

# What malformed contents make NumPy, protobuf and the readers' own look-ups raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, MemoryError)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong with a file or its contents into a `FileError`."""
    try:
        if path.exists() and not path.is_file():
            raise FileError(f"cannot read '{path}': it is not a file.")
        yield
    except OSError as error:
        raise FileError(f"cannot read '{path}': {error.strerror or error}.") from error
    except MALFORMED as error:
        raise FileError(f"'{path}' is damaged ({type(error).__name__}: {error}).") from error


def check_writable(path: Path, source: Path | None = None) -> None:
    """Refuses a path that cannot be written, or that is `source`."""
    with _writing(path):
        if path.is_dir():
            raise FileError(f"cannot write '{path}': it is a folder.")
        if source is not None and source.exists() and path.exists() and path.samefile(source):
            raise FileError(f"cannot write '{path}': it is the input. Choose another name.")
        if not path.resolve().parent.is_dir():
            raise FileError(f"cannot write '{path}': the folder '{path.parent}' does not exist.")
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise FileError(f"cannot write '{path}': it is read-only.")
        tempfile.TemporaryFile(dir=path.resolve().parent).close()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path to write to, which becomes `path` only if the block succeeds."""
    target = path.resolve()
    temporary = target.with_name(f".jgraph-{secrets.token_hex(8)}.tmp")
    with _writing(path):
        try:
            temporary.touch(exist_ok=False)
            # A library may put a private file of its own in the temporary one's place.
            mode = (target if target.exists() else temporary).stat().st_mode
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            temporary.chmod(stat.S_IMODE(mode))
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write '{path}': {error.strerror or error}.") from error
