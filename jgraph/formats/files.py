"""Users' paths, reading that fails with a clear error, and writing that never leaves half a file.

Every function that takes a path from a user passes it through `user_path`, and every file is written by `write_file`
or `replacing`.
"""

import os
import secrets
import signal
import stat
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from jgraph.errors import FileError

PathLike = str | os.PathLike[str]

# What malformed contents make NumPy, protobuf and the readers' own look-ups raise.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, MemoryError)

_LFS_POINTER = b"version https://git-lfs"
_ANY_WRITE_PERMISSION = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def user_path(path: PathLike) -> Path:
    """A path as a user gave it, with `~` expanded. Raises a `FileError` for anything that is no path."""
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"expected a path, not a {type(path).__name__}.")
    text = os.path.expanduser(path)
    if "\0" in text:
        raise FileError(f"the path {text!r} holds a null character.")
    return Path(text)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever goes wrong with a file or its contents into a `FileError`."""
    try:
        if path.exists() and not path.is_file():
            raise FileError(f"cannot read '{path}': it is not a file.")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise FileError(f"'{path}' is only a Git LFS pointer. Fetch the file itself with `git lfs pull`.")
        yield
    except OSError as error:
        raise FileError(f"cannot read '{path}': {error.strerror or error}.") from error
    except MALFORMED as error:
        raise FileError(f"'{path}' is damaged ({type(error).__name__}: {error}).") from error


def check_writable(path: PathLike, source: PathLike | None = None) -> None:
    """Refuses a path that cannot be written, or that is the file `source`. Call it before long work starts."""
    path = user_path(path)
    with _writing(path):
        if path.is_dir():
            raise FileError(f"cannot write '{path}': it is a folder.")
        if source is not None and path.exists() and user_path(source).exists() and path.samefile(user_path(source)):
            raise FileError(f"cannot write '{path}': it is the input. Choose another name.")
        folder = _behind_links(path).parent
        if not folder.is_dir():
            raise FileError(f"cannot write '{path}': the folder '{path.parent}' does not exist.")
        if path.exists() and not is_replaceable(path):
            raise FileError(f"cannot write '{path}': it is read-only.")
        tempfile.TemporaryFile(dir=folder).close()


def is_replaceable(path: Path) -> bool:
    """Whether this is an ordinary file that may be written. One marked read-only may not, even by root."""
    return path.is_file() and os.access(path, os.W_OK) and bool(path.stat().st_mode & _ANY_WRITE_PERMISSION)


def write_file(path: PathLike, contents: str | bytes) -> None:
    """Writes bytes, or text as UTF-8, with all the guarantees of `replacing`."""
    with replacing(path) as temporary:
        temporary.write_bytes(contents.encode() if isinstance(contents, str) else contents)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A temporary path to write to, which becomes `path` only if the block succeeds.

    An earlier file stays whole until then, and passes on its permissions. A read-only one is refused. An error, Ctrl-C
    or SIGTERM leaves nothing behind.
    """
    path = user_path(path)
    check_writable(path)
    target = _behind_links(path)
    temporary = target.with_name(f".jgraph-{secrets.token_hex(8)}.tmp")
    with _writing(path), _cleaning_up_on_sigterm():
        try:
            with creating(temporary, like=target):
                yield temporary
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def creating(path: Path, like: Path) -> Iterator[None]:
    """Creates a file for the block to fill, then flushes it to the disk and gives it the permissions of `like`.

    If `like` exists, the new file is private meanwhile. Raises `FileExistsError` if `path` exists.
    """
    path.touch(mode=0o600 if like.exists() else 0o666, exist_ok=False)
    # Read now, because a library may put a private file of its own in this one's place.
    wanted = (like if like.exists() else path).stat()
    yield
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    if path.stat().st_gid != wanted.st_gid:
        with suppress(PermissionError):
            os.chown(path, -1, wanted.st_gid)
    path.chmod(stat.S_IMODE(wanted.st_mode))


def _behind_links(path: Path) -> Path:
    # `Path.resolve` raises RuntimeError for a loop of links.
    return Path(os.path.realpath(path))


class _Terminated(BaseException):
    """SIGTERM arrived."""


@contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    """Lets `finally` clauses run before SIGTERM ends the process. A program's own handler is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def unwind(number: int, frame: object) -> NoReturn:
        raise _Terminated

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        # The kernel ignores that signal for process 1, which is what a container runs.
        raise SystemExit(128 + signal.SIGTERM) from None
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write '{path}': {error.strerror or error}.") from error
