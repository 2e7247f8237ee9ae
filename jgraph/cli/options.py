"""Options that several commands share, and what they stand for."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, BadParameter, Option

import jgraph as jg
from jgraph.errors import DataError, FileError
from jgraph.progress import bar

if TYPE_CHECKING:
    from jgraph.data import Batches, Preprocessing
    from jgraph.ir import Graph

ZOO_PREFIX = "zoo:"

Model = Annotated[str, Argument(metavar="MODEL", help="An .onnx or .safetensors file, or zoo:NAME.")]
Data = Annotated[Path, Option(metavar="PATH", help="Samples: a .npy or .npz file, or a folder of images.")]
RecipeName = Annotated[str, Option(metavar="NAME|TOML", help="A preset's name, or a recipe file.")]
ReportPath = Annotated[Path | None, Option(metavar="HTML", help="Also write a self-contained HTML report.")]
Device = Annotated[str | None, Option(metavar="NAME", help="Where to run, such as cpu or gpu:1.")]


@dataclass(frozen=True)
class ModelOptions:
    """How to read a model."""

    shape: Annotated[
        list[str] | None, Option(metavar="INPUT=1,3,224,224", help="An input's example shape. May be repeated.")
    ] = None
    cut_at: Annotated[
        list[str] | None, Option(metavar="TENSOR", help="End the model at this tensor. May be repeated.")
    ] = None

    def load(self, model: str) -> "Graph":
        with bar(f"Loading {model}"):
            if not model.startswith(ZOO_PREFIX):
                return jg.load(model, shapes=dict(map(_shape, self.shape or ())) or None, outputs=self.cut_at or None)
            if self.shape or self.cut_at:
                raise BadParameter("--shape and --cut-at are for files, not for the zoo's models.")
            return jg.zoo.load(model.removeprefix(ZOO_PREFIX))


@dataclass(frozen=True)
class DataOptions:
    """How to read samples."""

    batch_size: Annotated[int | None, Option(metavar="N", help="Samples per batch; 16, or fewer if large.")] = None
    normalize: Annotated[
        Literal["imagenet", "0..1", "-1..1", "0..255"] | None,
        Option(metavar="KIND", help="Images: the pixel values that the model wants: imagenet, 0..1, -1..1 or 0..255."),
    ] = None
    mean: Annotated[str | None, Option(metavar="R,G,B", help="Images: subtracted after --scale.")] = None
    std: Annotated[str | None, Option(metavar="R,G,B", help="Images: divided by after --mean.")] = None
    scale: Annotated[float | None, Option(metavar="X", help="Images: multiplies 0..255 pixels; 1/255 by default.")] = (
        None
    )
    size: Annotated[str | None, Option(metavar="H[,W]", help="Images: the crop; the model's by default.")] = None
    resize: Annotated[int | None, Option(metavar="N", help="Images: the short side before the crop.")] = None
    stretch: Annotated[bool | None, Option("--stretch", help="Images: resize to the size, and crop nothing.")] = None
    interpolation: Annotated[
        str | None, Option(metavar="KIND", help="Images: nearest, bilinear, bicubic (default) or lanczos.")
    ] = None
    color: Annotated[str | None, Option(metavar="KIND", help="Images: rgb (default), bgr or grey.")] = None

    def preprocessing(self, *graphs: "Graph") -> "Preprocessing":
        """What the first model that says so asks for, with these options over it."""
        preprocessing = jg.data.Preprocessing
        stored = next(filter(None, map(preprocessing.of, graphs)), None)
        if stored is None and (self.normalize, self.mean, self.std, self.scale) == (None,) * 4:
            raise DataError(
                "the model does not say how its images are normalized, and a wrong guess would spoil the result. "
                "Add --normalize imagenet (most classifiers), 0..1, -1..1 or 0..255, or give --mean and --std."
            )
        given = {name: getattr(self, name) for name in ("scale", "resize", "stretch", "interpolation", "color")}
        given |= {name: _numbers(name, getattr(self, name), float) for name in ("mean", "std")}
        given["size"] = _numbers("size", self.size, int)
        changes: dict[str, Any] = {"resize": None, "stretch": False} if self.stretch or self.resize else {}
        if self.normalize:
            preset = {
                "imagenet": preprocessing.imagenet(),
                "0..1": preprocessing(),
                "-1..1": preprocessing(mean=0.5, std=0.5),
                "0..255": preprocessing(scale=1),
            }[self.normalize]
            changes |= {"mean": preset.mean, "std": preset.std, "scale": preset.scale}
        changes |= {name: value for name, value in given.items() if value is not None}
        result = replace(stored or preprocessing(), **changes)
        if self.scale is None and result.scale < 1 < max(*result.mean, *result.std) / 2:  # type: ignore[misc]
            raise DataError("that --mean or --std is for pixels of 0..255, so add --scale 1.")
        return result

    def open(self, path: Path, *graphs: "Graph", labels: Path | bool = False, classes: Path | None = None) -> "Batches":
        """The samples for the first graph. `labels=True` takes any that come with a folder."""
        given = labels if isinstance(labels, Path) else None
        data: Any = path
        if path.is_dir():
            names = _lines(classes) if classes else None
            data = jg.data.ImageFolder(path, self.preprocessing(*graphs), labels is True, names)
        elif path.exists() and (unused := [each.name for each in fields(self)[1:] if getattr(self, each.name)]):
            raise DataError(f"--{unused[0]} is for a folder of images. The arrays in {str(path)!r} go in as they are.")
        return jg.data.batches(graphs[0], data, labels=given, batch_size=self.batch_size)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Turns each parameter that is a group of options into those options, and gathers them again for the call."""
    parameters = inspect.signature(command).parameters
    groups = {
        name: each.annotation for name, each in parameters.items() if each.annotation in (ModelOptions, DataOptions)
    }

    @functools.wraps(command)
    def gathered(**values: Any) -> None:
        made = {name: group(*(values.pop(each.name) for each in fields(group))) for name, group in groups.items()}
        command(**values, **made)

    spread = [each for name, each in parameters.items() if name not in groups]
    spread += [each for group in groups.values() for each in inspect.signature(group).parameters.values()]
    gathered.__signature__ = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in spread])  # type: ignore[attr-defined]
    gathered.__annotations__ = {each.name: each.annotation for each in spread}
    return gathered


def _numbers(option: str, text: str | None, kind: type) -> tuple[Any, ...] | None:
    try:
        return None if text is None else tuple(map(kind, text.strip("()[] ").replace("x", ",").split(",")))
    except ValueError as error:
        raise BadParameter(f"--{option} takes numbers with commas between them, not {text!r}.") from error


def _shape(text: str) -> tuple[str, Any]:
    name, _, sizes = text.rpartition("=")
    if not name:
        raise BadParameter(f"--shape takes an input's name and sizes, as in image=1,3,224,224, not {text!r}.")
    return name, _numbers("shape", sizes, int)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").strip().splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise FileError(f"cannot read the class names in {str(path)!r} as UTF-8 text: {error}.") from error
