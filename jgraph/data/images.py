"""Turns an image into a model's input."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from jgraph.errors import DataError, FileError
from jgraph.ir import Descriptor, Graph

METADATA_KEY = "jgraph.preprocessing"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

_CHOICES = {
    "interpolation": ("nearest", "bilinear", "bicubic", "lanczos"),
    "color": (None, "rgb", "bgr", "grey"),
    "layout": (None, "NCHW", "NHWC"),
}


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, then `(pixels * scale - mean) / std` on pixels of 0 to 255.

    Attributes:
        size: The crop's side, or its height and width. By default, what the model's input fixes.
        resize: The length of the short side before the crop. By default, the least that covers the crop.
        mean: One value, or one per channel in the model's order. Likewise `std`.
        stretch: Whether to resize straight to `size` and crop nothing, as most detectors want.
        color: "rgb", "bgr" or "grey". By default, grey for a model with one channel and RGB otherwise.
        layout: "NCHW" or "NHWC". By default, that of the model's input.
    """

    size: int | tuple[int, int] | None = None
    resize: int | None = None
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    scale: float = 1 / 255
    interpolation: str = "bicubic"
    stretch: bool = False
    color: str | None = None
    layout: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise DataError(f"{name} must be {' or '.join(filter(None, choices))}, not {getattr(self, name)!r}.")
        for name in ("mean", "std"):
            values = np.ravel(getattr(self, name))
            if values.size not in (1, 3) or values.dtype.kind not in "iuf" or not np.isfinite(values).all():
                raise DataError(f"{name} must be one number or three, not {getattr(self, name)!r}.")
            object.__setattr__(self, name, tuple(map(float, values)))
        if not np.all(self.std) or not self.scale:
            raise DataError("std and scale cannot be 0.")
        if self.size is not None:
            sides = np.ravel(self.size)
            if sides.size not in (1, 2) or sides.dtype.kind not in "iu" or sides.min() < 1:
                raise DataError(f"size must be a side, or a height and a width, in pixels, not {self.size!r}.")
            object.__setattr__(self, "size", (int(sides[0]), int(sides[-1])))
            if self.resize is not None and self.resize < sides.min():
                raise DataError(f"resize={self.resize} is smaller than the crop of {sides[0]} × {sides[-1]}.")
        if self.stretch and self.resize is not None:
            raise DataError("stretch resizes straight to the model's size, so it takes no resize.")

    @classmethod
    def imagenet(cls, **options: Any) -> "Preprocessing":
        """With ImageNet's mean and standard deviation."""
        return cls(mean=IMAGENET_MEAN, std=IMAGENET_STD, **options)

    @classmethod
    def of(cls, graph: Graph) -> "Preprocessing | None":
        """What a graph's metadata says it needs, if anything."""
        if METADATA_KEY not in graph.metadata:
            return None
        try:
            return cls(**json.loads(graph.metadata[METADATA_KEY]))
        except (TypeError, ValueError) as error:
            raise DataError(f"the model's {METADATA_KEY!r} metadata is damaged: {error}.") from error

    def to_metadata(self) -> dict[str, str]:
        """The entry in a graph's metadata that lets a bare folder serve as its data."""
        return {METADATA_KEY: json.dumps(asdict(self), sort_keys=True)}

    def fitted(self, descriptor: Descriptor) -> "Preprocessing":
        """With the size, colour and layout that were left open taken from a model's input."""
        dims = descriptor.dims
        layouts = [name for name, axis in (("NCHW", 1), ("NHWC", 3)) if len(dims) == 4 and dims[axis] in (1, 3)]
        if len(dims) != 4 or not (self.layout or layouts):
            raise DataError(f"the model takes {descriptor}, which is not a batch of images with 1 or 3 channels.")
        layout = self.layout or layouts[0]
        channels, height, width = dims[1:] if layout == "NCHW" else (dims[3], dims[1], dims[2])
        size = self.size
        if size is None:
            if isinstance(height, str) or isinstance(width, str):
                raise DataError(f"the model takes {descriptor}, of any size. Choose one with size= or --size.")
            size = (height, width)
        return replace(self, size=size, layout=layout, color=self.color or ("grey" if channels == 1 else "rgb"))

    def __call__(self, image: Image.Image | str | os.PathLike) -> np.ndarray:
        """One image as float32, with no batch axis. Channels come first unless the layout is "NHWC"."""
        return self.normalize(self.crop(image)[None])[0]

    def crop(self, image: Image.Image | str | os.PathLike) -> np.ndarray:
        """The image's resized centre, as uint8[height, width, channels]."""
        if not isinstance(self.size, tuple):
            raise DataError("this Preprocessing has no size, and no model to take one from. Give it size=.")
        height, width = self.size
        image = _upright_8_bit(image) if isinstance(image, Image.Image) else _decode(image)
        image = image.convert("L" if self.color == "grey" else "RGB")
        # Sizes round down and offsets to the nearest even, as in torchvision, so that crops match to the pixel.
        wanted, have = max(
            (self.resize or 0, min(image.size)), (width, image.width), (height, image.height), key=_ratio
        )
        scaled = (width, height) if self.stretch else (image.width * wanted // have, image.height * wanted // have)
        left, top = round((scaled[0] - width) / 2), round((scaled[1] - height) / 2)
        image = image.resize(scaled, Image.Resampling[self.interpolation.upper()])
        pixels = np.atleast_3d(np.asarray(image.crop((left, top, left + width, top + height))))
        return pixels[..., ::-1] if self.color == "bgr" else pixels

    def normalize(self, crops: np.ndarray) -> np.ndarray:
        """A batch of crops as float32 in the layout."""
        mean, std = np.asarray(self.mean, np.float32), np.asarray(self.std, np.float32)
        if max(mean.size, std.size) > crops.shape[-1]:
            raise DataError("the model takes grey images, so mean and std must be one number each.")
        if self.layout != "NHWC":
            crops, mean, std = crops.transpose(0, 3, 1, 2), mean[:, None, None], std[:, None, None]
        values = crops.astype(np.float32, order="C")
        values *= np.float32(self.scale)
        values -= mean
        values /= std
        return values


def _ratio(pair: tuple[int, int]) -> float:
    return pair[0] / pair[1]


def _decode(path: str | os.PathLike) -> Image.Image:
    try:
        with Image.open(path) as image:
            return _upright_8_bit(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "its format is not known" if isinstance(error, Image.UnidentifiedImageError) else error
        raise FileError(f"cannot read the image {str(path)!r}: {reason}. Convert or remove it.") from error


def _upright_8_bit(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise DataError("an image holds floats, whose range is not known. Pass such images as an array.")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16-bit grey at 255.
        return Image.fromarray(np.rint(np.clip(np.asarray(image), 0, 65535) / 257).astype(np.uint8))
    return image.convert("RGBA") if image.mode == "P" else image
