"""Arrays in .npy and .npz files, read a few rows at a time."""

import math
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from jgraph.data.rows import FileRows, joined, runs
from jgraph.errors import FileError

_DAMAGE = (ValueError, EOFError, SyntaxError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error)


class StoredArray(FileRows):
    """An array that stays on disk: a .npy file, or a member of a .npz file."""

    def __init__(self, path: Path, member: zipfile.ZipInfo | None = None) -> None:
        self._path = path
        self._member = member
        with self._open() as file:
            available = (member.file_size if member else path.stat().st_size) - file.tell()
            if not self.dtype.hasobject and math.prod(self.shape) * self.dtype.itemsize > available:
                raise EOFError("it is cut short")

    def whole(self) -> np.ndarray:
        with self._open() as file:
            return self._read(file, self.shape)

    def fingerprint(self) -> bytes:
        with self._open() as file:
            return repr((self.shape, self.dtype, self._member and self._member.CRC)).encode() + file.read(2**16)

    def read(self, groups: Sequence[np.ndarray], keep: bool = False) -> Iterator[np.ndarray]:
        with self._open() as file:
            if self._fortran:
                yield from self._read_strided(file, groups)
                return
            origin = file.tell()
            row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
            for numbers in groups:
                parts = []
                for run in runs(numbers):
                    file.seek(origin + run.start * row_bytes)  # Only forwards, which a compressed member can do.
                    parts.append(self._read(file, (run.stop - run.start, *self.shape[1:])))
                yield joined(parts)

    def _read_strided(self, file: IO[bytes], groups: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        # In column order a row is spread over the whole file, and a zip member cannot be mapped.
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            array = np.memmap(copy, self.dtype, "r", shape=self.shape, order="F")
            for numbers in groups:
                yield np.array(array[numbers], order="C")

    def _read(self, file: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
        raw = file.read(math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(raw, self.dtype).reshape(shape, order="F" if self._fortran else "C")

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with (
            _reading(self._path),
            self._path.open("rb") as raw,
            zipfile.ZipFile(raw).open(self._member) if self._member else raw as file,
        ):
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            self.shape, self._fortran, self.dtype = read_header(file)
            if self.dtype.hasobject and not self._member:
                raise ValueError("it holds pickled Python objects. Save plain arrays, or a dict with np.savez")
            yield file


def open_arrays(path: Path) -> StoredArray | tuple[StoredArray, ...] | dict[str, StoredArray]:
    """A .npy file's array, or a .npz file's arrays: by name, or in order if they were saved without names."""
    suffix = path.suffix.lower()
    if not path.exists():
        raise FileError(f"there is no file or folder {str(path)!r}.")
    if suffix == ".npy":
        return StoredArray(path)
    if suffix != ".npz":
        raise FileError(
            f"{str(path)!r} is not a .npy file, a .npz file or a folder of images. If it is text, name its tokenizer "
            "with jg.data.Text."
        )
    with _reading(path), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    arrays = {member.filename.removesuffix(".npy"): StoredArray(path, member) for member in members}
    unnamed = arrays and list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
    return tuple(arrays.values()) if unnamed else arrays


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot read {str(path)!r}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        raise FileError(f"{str(path)!r} is not a readable {path.suffix} file: {error}.") from error
