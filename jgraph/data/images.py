"""Turns an image into a model's input."""

import json
import os
import struct
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from typing import Any, Literal

import numpy as np
from PIL import ExifTags, Image

from jgraph.errors import DataError, FileError
from jgraph.formats.files import user_path
from jgraph.ir import Descriptor, Graph

METADATA_KEY = "jgraph.preprocessing"
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

_CHOICES = {
    "interpolation": ("nearest", "bilinear", "bicubic", "lanczos"),
    "color": (None, "rgb", "bgr", "grey"),
    "layout": (None, "NCHW", "NHWC"),
}
# How to turn an image upright, by its EXIF orientation.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DAMAGE = (OSError, ValueError, SyntaxError, TypeError, EOFError, struct.error, Image.DecompressionBombError)
# An image is resized whole, as torchvision does it, unless that would take this many times the crop's pixels.
_MOST_CROPS = 16
# Ink that is nowhere darker than this grey would vanish on white.
_LIGHT_INK = 200


@dataclass(frozen=True)
class Preprocessing:
    """Resize, crop the centre, then `(pixels * scale - mean) / std` on pixels of 0 to 255.

    Attributes:
        size: The crop's side, or its height and width. By default, what the model's input fixes.
        resize: The length of the short side before the crop. By default, the least that covers the crop.
        mean: One value, or one per channel in the model's order. Likewise `std`.
        scale: What the pixels are multiplied by first.
        interpolation: How to resize.
        stretch: Whether to resize straight to `size` and crop nothing, as many detectors want.
        color: "rgb", "bgr" or "grey". By default, grey for a model with one channel and RGB otherwise.
        layout: "NCHW" or "NHWC". By default, that of the model's input.
        letterbox: Whether to fit the whole image inside `size` with its proportions kept, as YOLO models want.
        fill: The pixel value around a letterboxed image.
        top_left: Whether a letterboxed image lies in the top left corner, as YOLOX wants, and not in the centre.

    Raises:
        DataError: A setting is invalid, or contradicts another.

    Example:
        >>> from PIL import Image
        >>> import jgraph as jg
        >>> jg.data.Preprocessing.imagenet(size=224, resize=256)(Image.new("RGB", (640, 480))).shape
        (3, 224, 224)
    """

    size: int | tuple[int, int] | None = None
    resize: int | None = None
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    scale: float = 1 / 255
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bicubic"
    stretch: bool = False
    color: Literal["rgb", "bgr", "grey"] | None = None
    layout: Literal["NCHW", "NHWC"] | None = None
    letterbox: bool = False
    fill: int = 114
    top_left: bool = False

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
        if [self.stretch, self.letterbox, self.resize is not None].count(True) > 1:
            raise DataError("resize, stretch and letterbox are three ways to reach the model's size. Choose one.")
        if self.top_left and not self.letterbox:
            raise DataError("only a letterboxed image can lie at the top left, so ask for letterbox too.")
        if self.fill not in range(256):
            raise DataError(f"fill must be a pixel value from 0 to 255, not {self.fill!r}.")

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
        channel_axes: dict[Literal["NCHW", "NHWC"], int] = {"NCHW": 1, "NHWC": 3}
        layouts = [name for name, axis in channel_axes.items() if len(dims) == 4 and dims[axis] in (1, 3)]
        if len(dims) != 4 or not (self.layout or layouts):
            raise DataError(f"the model takes {descriptor}, which is not a batch of images with 1 or 3 channels.")
        layout = self.layout or layouts[0]
        channels, height, width = dims[1:] if layout == "NCHW" else (dims[3], dims[1], dims[2])
        size = self.size
        if size is None:
            if isinstance(height, str) or isinstance(width, str):
                raise DataError(f"the model takes {descriptor}, of any size. Choose one with size=.")
            size = (height, width)
        return replace(self, size=size, layout=layout, color=self.color or ("grey" if channels == 1 else "rgb"))

    def __call__(self, image: Image.Image | str | os.PathLike) -> np.ndarray:
        """One image as float32, with no batch axis. Channels come first unless the layout is "NHWC"."""
        return self.normalize(self.crop(image)[None])[0]

    def crop(self, image: Image.Image | str | os.PathLike) -> np.ndarray:
        """The image at the model's size, as uint8[height, width, channels]."""
        if not isinstance(self.size, tuple):
            raise DataError("this Preprocessing has no size, and no model to take one from. Give it size=.")
        image = _decode(image, "L" if self.color == "grey" else "RGB")
        resample = Image.Resampling[self.interpolation.upper()]
        height, width = self.size
        if self.stretch:
            image = image.resize((width, height), resample)
        elif self.letterbox:
            image = self._letterboxed(image, width, height, resample)
        else:
            image = self._centre(image, width, height, resample)
        pixels = np.atleast_3d(np.asarray(image))
        return pixels[..., ::-1] if self.color == "bgr" else pixels

    def _centre(self, image: Image.Image, width: int, height: int, resample: Image.Resampling) -> Image.Image:
        zoom = max(
            Fraction(self.resize or 0, min(image.size)), Fraction(width, image.width), Fraction(height, image.height)
        )
        # Sizes round down and offsets to the nearest even, as in torchvision, so that crops match to the pixel.
        scaled = int(image.width * zoom), int(image.height * zoom)
        left = round((scaled[0] - width) / 2)
        top = round((scaled[1] - height) / 2)
        if scaled[0] * scaled[1] <= _MOST_CROPS * width * height:
            return image.resize(scaled, resample).crop((left, top, left + width, top + height))
        x0, x1 = (x * image.width / scaled[0] for x in (left, left + width))
        y0, y1 = (y * image.height / scaled[1] for y in (top, top + height))
        return image.resize((width, height), resample, box=(x0, y0, x1, y1))

    def _letterboxed(self, image: Image.Image, width: int, height: int, resample: Image.Resampling) -> Image.Image:
        zoom = min(Fraction(width, image.width), Fraction(height, image.height))
        image = image.resize((max(round(image.width * zoom), 1), max(round(image.height * zoom), 1)), resample)
        canvas = Image.new("L", (width, height), int(self.fill)).convert(image.mode)
        canvas.paste(image, (0, 0) if self.top_left else ((width - image.width) // 2, (height - image.height) // 2))
        return canvas

    def normalize(self, crops: np.ndarray) -> np.ndarray:
        """A batch of crops as float32 in the layout."""
        mean = np.asarray(self.mean, np.float32)
        std = np.asarray(self.std, np.float32)
        if max(mean.size, std.size) > crops.shape[-1]:
            raise DataError("the model takes grey images, so mean and std must be one number each.")
        if self.layout != "NHWC":
            crops = crops.transpose(0, 3, 1, 2)
            mean, std = mean[:, None, None], std[:, None, None]
        values = crops.astype(np.float32, order="C")
        values *= np.float32(self.scale)
        values -= mean
        values /= std
        return values


def _decode(source: Image.Image | str | os.PathLike, mode: str) -> Image.Image:
    """An image as a viewer shows it: upright, opaque and with 8 bits, in Pillow's mode "L" or "RGB"."""
    is_file = not isinstance(source, Image.Image)
    try:
        with nullcontext(source) if isinstance(source, Image.Image) else Image.open(user_path(source)) as image:
            image.load()  # Pillow turns a TIFF file upright as it loads, and drops the tag.
            turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            plain = _opaque(_eight_bits(image))
            plain = (plain.convert("RGB") if plain.mode == "LAB" else plain).convert(mode)
            return plain if turn is None else plain.transpose(turn)
    except _DAMAGE as error:
        reason = "its format is not known" if isinstance(error, Image.UnidentifiedImageError) else error
        name = f" {str(source)!r}" if is_file else ""
        raise FileError(f"cannot read the image{name}: {reason}. Convert or remove it.") from error


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deeper images at 255."""
    if image.mode == "F":
        raise ValueError("it holds floats, whose range is not known")
    if not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode == "I" and image.format != "PPM":  # Pillow widens a 16-bit PPM file to this mode too.
        if values.min() < 0 or values.max() > 255:
            raise ValueError("it holds 32-bit numbers beyond 0 to 255, whose range is not known")
        return Image.fromarray(values.astype(np.uint8))
    if 0 < values.max() <= 255:
        raise ValueError("it has 16 bits but no value above 255, so it would turn black")
    return Image.fromarray(np.rint(values / 257).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """On white, or on black if all that is visible is light. The colour under a transparent pixel means nothing."""
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    visible = np.asarray(image.convert("L"))[np.asarray(image.getchannel("A")) > 0]
    background = "black" if visible.size and visible.min() > _LIGHT_INK else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image)
