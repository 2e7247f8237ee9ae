"""Images' classes, from a CSV file or from names."""

import csv
import io
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jgraph.errors import DataError, FileError, suggest

_LABEL_HEADER = re.compile(r"(label|class|target|category|y)(e?s)?([ _-]?(id|index|idx))?", re.IGNORECASE)
_FILE_HEADER = re.compile(r"file|path|image|img|photo|picture", re.IGNORECASE)
# "1.000" is left out, since it may mean a thousand.
_NUMBER = re.compile(r"\+?(\d{1,9}([.,]0{1,2})?|\d(\.\d+)?[eE]\+0?\d)")
_NUMBER_LIKE = re.compile(r"[-+(']?[\d.,\s']+([eE][-+]?\d+)?[)%]?|n/?a|#n/a|nan|null|-", re.IGNORECASE)
_SPLIT_FOLDER = re.compile(r"(train(ing)?|val(id(ation)?)?|test(ing)?|dev|calib(ration)?)[\d_]*", re.IGNORECASE)

Lines = dict[int, list[str]]  # A file's rows by line number.


def read_csv(path: Path, root: Path, images: Sequence[Path]) -> tuple[list[str], set[str]]:
    """Each image's class as the file writes it, and all the classes in it. It may list other images as well.

    Args:
        path: The CSV file.
        root: The folder of images.
        images: Their paths within it.
    """
    finder = _Finder(root, images)
    rows, column = _parse(path, finder)
    first = next(line for line, row in rows.items() if finder.find(_cell(row, column)))
    listed = {line: row for line, row in rows.items() if line >= first or finder.has_suffix(_cell(row, column))}
    header = _header([row for line, row in rows.items() if line < next(iter(listed))])
    label_column = _label_column(path, header, list(listed.values()), column)
    matches = finder.match_all({line: _cell(row, column) for line, row in listed.items()}, path.parent)
    found: dict[int, str] = {}
    for line, index in matches.items():
        label = _cell(rows[line], label_column)
        if not label or (_NUMBER_LIKE.fullmatch(label) and _class_number(label) is None):
            raise DataError(f"{path.name}, line {line}: {label!r} is not a class. Write a name or a plain number.")
        if _caseless(found.setdefault(index, label)) != _caseless(label):
            raise DataError(f"{path.name}, line {line}: {str(images[index])!r} is {label!r}, but was {found[index]!r}.")
    if missing := [image for index, image in enumerate(images) if index not in found]:
        stray = next((line for line in listed if line not in matches), None)
        hint = f" Line {stray} names {_cell(rows[stray], column)!r}, which is not in the folder." if stray else ""
        count = f"{len(missing)} of {len(images)} images"
        raise DataError(f"{path.name} has no label for {str(missing[0])!r} ({count}).{hint}")
    names = [found[index] for index in range(len(images))]
    others = [_cell(row, label_column) for row in listed.values() if finder.has_suffix(_cell(row, column))]
    return names, {*names, *others} - {""}


def number_classes(
    names: Sequence[str], known: set[str], order: Sequence[str] | None
) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """A class number for each name, and the list of classes that the numbers refer to, if there is one.

    Args:
        names: Each sample's class as it is written.
        known: All the classes that the data names, also those with no sample here.
        order: The model's classes, if the user lists them.
    """
    numbers = {name: number for name in known if (number := _class_number(name)) is not None}
    classes = None if order is None else tuple(_plain(str(name)) for name in order)
    if len(numbers) == len(known) and (classes is None or known.isdisjoint(classes)):
        return np.array([numbers[name] for name in names]), classes
    if classes is None:
        if numbers:
            raise DataError(
                f"the classes mix numbers, such as {min(numbers)!r}, with names, such as "
                f"{min(known - set(numbers))!r}. Fix the odd one, or list them in the model's order with classes=."
            )
        classes = _sorted_classes({_plain(name) for name in known})
    places = defaultdict(list)
    for place, name in enumerate(classes):
        places[_caseless(name)].append(place)
    number_of = {name: _place(_plain(name), places[_caseless(_plain(name))], classes) for name in dict.fromkeys(names)}
    return np.array([number_of[name] for name in names]), classes


def _sorted_classes(names: set[str]) -> tuple[str, ...]:
    """In torchvision's order. Where the data is careless about capitals, those cannot decide the order."""
    caseless = {_caseless(name) for name in names}
    return tuple(sorted(names if len(caseless) == len(names) else caseless))


def _place(name: str, candidates: list[int], classes: tuple[str, ...]) -> int:
    candidates = [place for place in candidates if classes[place] == name] or candidates
    if not candidates:
        raise DataError(f"the class {name!r} is not among the given classes. {suggest(name, classes)}")
    if len(candidates) > 1:
        raise DataError(f"the given classes list {name!r} more than once. Give each class a name of its own.")
    return candidates[0]


class _Match(NamedTuple):
    """An image with the name in a cell. `elsewhere` holds the cell's folders if they are not the image's."""

    image: int
    names_folder: bool
    elsewhere: tuple[str, ...]


class _Finder:
    """Finds an image by its path, or by its name or stem where only one image has that."""

    def __init__(self, root: Path, images: Sequence[Path]) -> None:
        self._root = root.absolute()
        self._images = images
        self._suffixes = {image.suffix.lower() for image in images}
        self._exact = {_plain(image.as_posix()): index for index, image in enumerate(images)}
        self._loose: dict[str, int | None] = {}
        for index, image in enumerate(images):
            forms = (image.as_posix(), image.with_suffix("").as_posix(), image.name, image.stem)
            for key in {_plain(form).casefold() for form in forms}:
                self._loose[key] = None if key in self._loose else index

    def has_suffix(self, cell: str) -> bool:
        return f".{cell.rpartition('.')[2].lower()}" in self._suffixes and "." in cell

    def find(self, cell: str) -> _Match | None:
        parts = [part for part in cell.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        for start in range(len(parts)):
            tail = "/".join(parts[start:])
            index = self._exact.get(tail, self._loose.get(tail.casefold()))
            if index is None:
                continue
            if not start:
                return _Match(index, False, ())
            # What is left of the cell's path should end in the folder above the part that matched.
            above = (self._root / self._images[index]).parents[len(parts) - start - 1].name
            agrees = _plain(above).casefold() == parts[start - 1].casefold()
            return _Match(index, agrees, () if agrees else tuple(parts[:start]))
        return None

    def match_all(self, cells: dict[int, str], beside: Path) -> dict[int, int]:
        """The image that each line names. A path through another folder counts only if the images were moved here."""
        matches = {line: match for line, cell in cells.items() if (match := self.find(cell))}
        folders = Counter(image for image, _ in {(match.image, match.elsewhere) for match in matches.values()})
        could_be_moved = max(folders.values()) == 1 and not any(match.names_folder for match in matches.values())
        return {
            line: match.image
            for line, match in matches.items()
            if not match.elsewhere or (could_be_moved and not self._is_another_image(cells[line], match, beside))
        }

    def _is_another_image(self, cell: str, match: _Match, beside: Path) -> bool:
        image = self._root / self._images[match.image]
        for base in (beside, self._root.parent):
            named = base / cell.replace("\\", "/")
            if os.path.isfile(named):
                return not named.samefile(image)
        splits = [
            {part.lower() for part in parts if _SPLIT_FOLDER.fullmatch(part)}
            for parts in (match.elsewhere, image.parts)
        ]
        return all(splits) and splits[0].isdisjoint(splits[1])


def _parse(path: Path, finder: _Finder) -> tuple[Lines, int]:
    """The rows that hold something, and the column that names the images."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        for delimiter in ",;\t| ":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = {line: list(map(_plain, row)) for line, row in enumerate(reader, 1) if "".join(row).strip()}
            column = _file_column([row for row in rows.values() if len(row) > 1], finder)
            if column is not None:
                return rows, column
    except OSError as error:
        raise FileError(f"cannot read {str(path)!r}: {error.strerror}.") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise FileError(f"{str(path)!r} is not CSV text in UTF-8. Save it as 'CSV UTF-8'.") from error
    raise DataError(f"{str(path)!r} names none of the folder's images. It needs a column of files and one of classes.")


def _file_column(rows: list[list[str]], finder: _Finder) -> int | None:
    """The column that names the images. Where they are called 0.png and 1.png, labels and row numbers match too."""
    width = max(map(len, rows), default=0)
    matches = [[finder.find(_cell(row, column)) for row in rows] for column in range(width)]
    first = next((place for place, found in enumerate(zip(*matches)) if any(found)), None)
    if first is None:
        return None
    header = _header(rows[:first])
    evidence = {}
    for column in range(width):
        cells = [_cell(row, column) for row in rows[first:]]
        title = _cell(header, column)
        counts_rows = cells in ([str(n + origin) for n in range(len(cells))] for origin in (0, 1))
        evidence[column] = (
            any(map(finder.has_suffix, cells)) and any(matches[column]),
            not _LABEL_HEADER.fullmatch(title) and any(matches[column]),
            bool(_FILE_HEADER.search(title)),
            width < 3 or not counts_rows or title.lower() == "id",
            len({match.image for match in matches[column] if match}),
        )
    best = max(evidence, key=evidence.__getitem__)
    # Row numbers that happen to match must not stand in for a column of files that names other images.
    has_files = any(finder.has_suffix(cell) for row in rows for cell in row)
    return best if any(matches[best]) and (evidence[best][0] or not has_files) else None


def _header(above: list[list[str]]) -> list[str]:
    """Of the rows above the first image's: a title may come before the header, and units or other images after it."""
    headers = [row for row in above if any(map(_LABEL_HEADER.fullmatch, row))] or above
    return headers[-1] if headers else []


def _label_column(path: Path, header: list[str], rows: list[list[str]], file_column: int) -> int:
    named = [column for column, name in enumerate(header) if _LABEL_HEADER.fullmatch(name) and column != file_column]
    filled = sorted({column for row in rows for column, cell in enumerate(row) if cell} - {file_column})
    # pandas writes its row numbers under an empty header.
    headed = [column for column in filled if _cell(header, column)] if _cell(header, file_column) else []
    for candidates in (named, [column for column in named if header[column].lower() == "label"], filled, headed):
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
    """With spaces and accents each written one way: macOS splits accents from their letters."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _caseless(name: str) -> str:
    """`Cat`, `cat` and `cat.` are one class. `A` and `a` are two, as in handwriting."""
    return name if len(name) == 1 else unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
