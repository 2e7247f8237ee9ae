"""Images' classes, from a CSV file or from names."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

import numpy as np

from jgraph.errors import DataError, FileError, suggest

_LABEL_HEADER = re.compile(r"(label|class|target|category|y)(e?s)?([ _-]?(id|index|idx))?", re.IGNORECASE)
# "1.000" is left out, since it may mean a thousand.
_NUMBER = re.compile(r"\+?(\d{1,9}([.,]0{1,2})?|\d(\.\d+)?[eE]\+0?\d)")
_NUMBER_LIKE = re.compile(r"[-+(']?[\d.,\s']+([eE][-+]?\d+)?[)%]?|n/?a|#n/a|nan|null|-", re.IGNORECASE)


def read_csv(path: Path, images: Sequence[Path]) -> tuple[list[str], set[str]]:
    """Each image's class as the file writes it, and all the classes in it. It may list other images as well."""
    finder = _Finder(images)
    rows, column = _parse(path, finder)
    first = next(line for line, row in rows.items() if finder.find(row[column : column + 1]) is not None)
    listed = [line for line, row in rows.items() if line >= first or Path(_cell(row, column)).suffix in finder.suffixes]
    header = next((row for line, row in reversed(rows.items()) if line < listed[0]), [])
    label_column = _label_column(path, header, [rows[line] for line in listed], column)
    found: dict[int, str] = {}
    unmatched = ""
    for line in listed:
        index, label = finder.find(rows[line][column : column + 1]), _cell(rows[line], label_column)
        if index is None:
            unmatched = unmatched or f" Line {line} names {_cell(rows[line], column)!r}, which is not in the folder."
            continue
        if not label or (_NUMBER_LIKE.fullmatch(label) and _class_number(label) is None):
            raise DataError(f"{path.name}, line {line}: {label!r} is not a class. Write a name or a plain number.")
        if found.setdefault(index, label) != label:
            raise DataError(f"{path.name}, line {line}: {str(images[index])!r} is {label!r}, but was {found[index]!r}.")
    if missing := [image for index, image in enumerate(images) if index not in found]:
        count = f"{len(missing)} of {len(images)} images"
        raise DataError(f"{path.name} has no label for {str(missing[0])!r} ({count}).{unmatched}")
    others = [rows[line] for line in listed if Path(_cell(rows[line], column)).suffix in finder.suffixes]
    names = [found[index] for index in range(len(images))]
    return names, {*names, *(_cell(row, label_column) for row in others)} - {""}


def number_classes(
    names: Sequence[str], known: set[str], order: Sequence[str] | None
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """A class number for each name, and the sorted names if the numbers are only their places among those."""
    numbers = {name: number for name in known if (number := _class_number(name)) is not None}
    if order is None and len(numbers) == len(known):
        return np.array([numbers[name] for name in names]), None
    if order is None and numbers:
        raise DataError(
            f"the classes mix numbers, such as {min(numbers)!r}, with names, such as {min(known - set(numbers))!r}. "
            "Fix the odd one, or list them in the model's order with classes=."
        )
    classes = tuple(sorted(map(_plain, known)) if order is None else map(_plain, order))
    places = {name: place for place, name in enumerate(classes)}
    for name in names:
        if _plain(name) not in places:
            raise DataError(f"the class {name!r} is not among the given classes. {suggest(name, classes)}")
    return np.array([places[_plain(name)] for name in names]), classes if order is None else None


class _Finder:
    """Finds an image by its path, or by its name or stem where only one image has that."""

    def __init__(self, images: Sequence[Path]) -> None:
        self.suffixes = {image.suffix for image in images}
        self._exact = {_plain(image.as_posix()): index for index, image in enumerate(images)}
        self._loose: dict[str, int | None] = {}
        for index, image in enumerate(images):
            for key in {_plain(key).casefold() for key in (image.as_posix(), image.name, image.stem)}:
                self._loose[key] = None if key in self._loose else index

    def find(self, cells: Sequence[str]) -> int | None:
        for cell in cells:
            parts = cell.replace("\\", "/").split("/")
            for tail in ("/".join(parts[start:]) for start in range(len(parts))):
                if (index := self._exact.get(tail, self._loose.get(tail.casefold()))) is not None:
                    return index
        return None


def _parse(path: Path, finder: _Finder) -> tuple[dict[int, list[str]], int]:
    """The rows that hold something, by line number, and the column that names the images."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in ",;\t| ":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = {line: list(map(_plain, row)) for line, row in enumerate(reader, 1) if "".join(row).strip()}
            wide = [row for row in rows.values() if len(row) > 1]
            # With stems such as "3", the labels can look like images too. Only the images are all different.
            hits = [
                len({finder.find(row[column : column + 1]) for row in wide} - {None})
                for column in range(max(map(len, wide), default=0))
            ]
            if any(hits):
                return rows, hits.index(max(hits))
    except OSError as error:
        raise FileError(f"cannot read {str(path)!r}: {error.strerror}.") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise FileError(f"{str(path)!r} is not CSV text in UTF-8. Save it as 'CSV UTF-8'.") from error
    raise DataError(f"{str(path)!r} names none of the folder's images. It needs a column of files and one of classes.")


def _label_column(path: Path, header: list[str], rows: list[list[str]], file_column: int) -> int:
    named = [column for column, name in enumerate(header) if _LABEL_HEADER.fullmatch(name) and column != file_column]
    filled = sorted({column for row in rows for column, cell in enumerate(row) if cell} - {file_column})
    for candidates in (named, [column for column in named if header[column].lower() == "label"], filled):
        if len(candidates) == 1:
            return candidates[0]
    raise DataError(f"cannot tell which column of {str(path)!r} holds the classes. Head exactly one 'label'.")


def _class_number(text: str) -> int | None:
    if not _NUMBER.fullmatch(text):
        return None
    number = Decimal(text.replace(",", "."))
    # A spreadsheet's 1.21E+03 has lost its last digit.
    return int(number) if number == int(number) and len(number.as_tuple().digits) >= len(str(int(number))) else None


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _plain(text: str) -> str:
    """With spaces and accents each spelled one way: macOS splits accents from their letters."""
    return " ".join(unicodedata.normalize("NFC", text).split())
