"""A folder of images as an array of samples."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

import numpy as np
from PIL import Image

from jgraph.data.images import Preprocessing
from jgraph.data.labels import number_classes, read_csv
from jgraph.data.rows import FileRows
from jgraph.data.spool import Spool, Ticket
from jgraph.errors import DataError, FileError
from jgraph.formats.files import user_path
from jgraph.ir import Graph

# Pillow reads no HEIC by itself. Listing it makes that an error, where skipping it would lose photos quietly.
SUFFIXES = frozenset(".jpg .jpeg .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .avif .heic".split())  # noqa: SIM905


@dataclass(frozen=True)
class ImageFolder:
    """The images in a folder and below it, in the order of their paths.

    Attributes:
        path: The folder.
        preprocessing: By default, what the model's metadata asks for.
        labels: A CSV file of file names and classes. True takes the folder's labels.csv or else its class subfolders,
            if it has either. False takes none.
        classes: The class names in the model's order. By default, names are numbered in sorted order.

    Example:
        >>> import jgraph as jg
        >>> photos = jg.data.ImageFolder("photos", jg.data.Preprocessing.imagenet(resize=256))
        >>> photos.preprocessing.mean
        (0.485, 0.456, 0.406)
    """

    path: str | os.PathLike
    preprocessing: Preprocessing | None = None
    labels: str | os.PathLike | bool = True
    classes: Sequence[str] | None = None


class ImageRows(FileRows):
    """A folder's images as one model's input. Crops are spooled, so that each image is decoded once."""

    dtype = np.dtype(np.float32)
    labels: np.ndarray | None
    classes: tuple[str, ...] | None

    def __init__(self, folder: ImageFolder, graph: Graph) -> None:
        self._root = root = user_path(folder.path)
        if not root.is_dir():
            raise FileError(f"there is no folder {str(root)!r}.")
        self.files = [path for path in _walk(root) if path.suffix.lower() in SUFFIXES]
        if not self.files:
            raise DataError(f"there are no images in {str(root)!r}.")
        if len(graph.inputs) != 1:
            raise DataError(f"images fill one input, and the model takes {', '.join(map(repr, graph.inputs))}.")
        preprocessing = folder.preprocessing or Preprocessing.of(graph)
        if preprocessing is None:
            raise DataError(
                "the model does not say how its images are normalized. Pass ImageFolder(path, Preprocessing(...)), "
                "with Preprocessing.imagenet() for most classifiers."
            )
        self._preprocessing = preprocessing.fitted(graph.descriptors[graph.inputs[0]])
        self.shape = (len(self.files), *self._preprocessing(Image.new("RGB", (1, 1))).shape)
        names = _class_names(root, self.files, folder.labels)
        self.labels, self.classes = number_classes(*names, folder.classes) if names else (None, None)
        self._spool = Spool()
        self._tickets: dict[int, Ticket] = {}

    def read(self, groups: Sequence[np.ndarray], keep: bool = False) -> Iterator[np.ndarray]:
        with ThreadPoolExecutor() as pool:
            for numbers in groups:
                crops = pool.map(self._crop, numbers.tolist(), repeat(keep))
                yield self._preprocessing.normalize(np.stack(list(crops)))

    def fingerprint(self) -> bytes:
        names = [path.relative_to(self._root).as_posix() for path in self.files]
        return repr((names, self._preprocessing)).encode() + self._crop(0, keep=True).tobytes()

    def _crop(self, number: int, keep: bool) -> np.ndarray:
        if number in self._tickets:
            return self._spool.get(self._tickets[number])
        crop = self._preprocessing.crop(self.files[number])
        if keep:
            self._tickets[number] = self._spool.put(crop)
        return crop


def _entries(folder: Path) -> list[Path]:
    """What a folder holds, without the hidden files that systems and tools leave behind."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "@eaDir")))
    except OSError as error:
        raise FileError(f"cannot read the folder {str(folder)!r}: {error.strerror}.") from error


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) not in above:  # A link may lead back up.
        for path in _entries(folder):
            yield from _walk(path, above | {real}) if path.is_dir() else [path]


def _class_names(root: Path, files: list[Path], source: str | os.PathLike | bool) -> tuple[list[str], set[str]] | None:
    """Each image's class as it is written, and all the classes that are named."""
    if not source:
        return None
    relative = [path.relative_to(root) for path in files]
    entries = _entries(root)
    table = next((path for path in entries if path.name.lower() == "labels.csv"), None) if source is True else source
    if table:
        return read_csv(user_path(table), root, relative)
    subfolders = {path.name for path in entries if path.is_dir()}
    if all(len(path.parts) > 1 for path in relative) and (len(subfolders) > 1 or min(subfolders).isdecimal()):
        return [path.parts[0] for path in relative], subfolders
    return None
