"""Converts an image to the array that a model's input expects."""

import os
from collections.abc import Sequence
from enum import StrEnum, auto

import numpy as np
from PIL import ExifTags, Image, ImageColor, ImageOps

from mnnjax.frontend.errors import InputError
from mnnjax.frontend.graph import TensorSpec
from mnnjax.frontend.schema import Layout

Numbers = float | Sequence[float] | np.ndarray

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by channel count
_WHITE_IS_ZERO = 0  # a value of TIFF's PhotometricInterpretation


class Resize(StrEnum):
    STRETCH = auto()
    CROP = auto()
    PAD = auto()


def prepare_image(
    image: str | os.PathLike[str] | Image.Image | np.ndarray,
    spec: TensorSpec | Sequence[int | None],
    *,
    mean: Numbers = 0,
    std: Numbers = 1,
    white: float | None = None,
    bgr: bool = False,
    resize: str = "stretch",
    background: str | None = None,
) -> np.ndarray:
    """Return `image` resized and normalized, as `(pixel - mean) / std`, for the input that `spec` describes.

    Args:
        image: A path, a Pillow image or a uint8 array.
        spec: An entry of `model.inputs`, or a shape.
        mean, std: One number, or one per channel.
        white: A white pixel's value before normalization; by default 1, or 255 if a mean or std is above 1.
        bgr: Reverse the order of the color channels.
        resize: "stretch", "crop" or "pad".
        background: The color that transparent pixels show; by default white.

    Raises:
        InputError: The image can't be read, `spec` is not an image's, or an option is invalid.
    """
    if not isinstance(spec, TensorSpec):
        spec = TensorSpec(tuple(spec), np.dtype(np.float32), Layout.NCHW)
    if resize not in list(Resize):
        raise InputError(f"resize must be one of {tuple(map(str, Resize))}, got {resize!r}")
    axis, shape = _find_channel_axis(spec), list(spec.shape or ())[-3:]
    channel_count = shape.pop(axis) or 3
    try:
        decoded = _decode(image)
    except (OSError, ValueError, TypeError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{getattr(error, 'strerror', None) or error}; expected an image") from None
    decoded = decoded if channel_count == 4 else _flatten(decoded, background).convert(_MODES[channel_count])
    size = (shape[1] or decoded.width, shape[0] or decoded.height)
    fit = {"stretch": Image.Image.resize, "crop": ImageOps.fit, "pad": ImageOps.pad}[resize]
    pixels = np.atleast_3d(fit(decoded, size, Image.Resampling.BILINEAR))  # type: ignore[operator]
    if bgr and channel_count > 1:
        pixels = pixels[..., [2, 1, 0, 3][:channel_count]]
    values = np.moveaxis(_normalize(pixels, spec.dtype, np.ravel(mean), np.ravel(std), white), -1, axis)
    return values[None] if len(spec.shape or ()) == 4 else values


def select_white(mean: Numbers, std: Numbers, white: float | None) -> float:
    """Return `white`, or by default 255 if a mean or std is above 1, and otherwise 1."""
    return white or (255 if max(*np.ravel(mean), *np.ravel(std)) > 1 else 1)


def _normalize(
    pixels: np.ndarray, dtype: np.dtype, mean: np.ndarray, std: np.ndarray, white: float | None
) -> np.ndarray:
    channel_count = pixels.shape[-1]
    if dtype.kind != "f":
        if mean.any() or (std != 1).any() or white not in (None, 255):
            raise InputError(f"the input takes {dtype} pixels unscaled; omit mean, std and white")
        return pixels
    if not {len(mean), len(std)} <= {1, channel_count} or not std.all():
        raise InputError(f"mean and std take 1 or {channel_count} numbers each, and no std may be 0")
    return ((pixels * (select_white(mean, std, white) / 255) - mean) / std).astype(np.float32)


def _find_channel_axis(spec: TensorSpec) -> int:
    """Return -3 or -1. Sizes take precedence over the layout, which is NCHW for every ONNX model."""
    shape, axes = spec.shape or (), (-1, -3) if spec.layout == Layout.NHWC else (-3, -1)
    if len(shape) in (3, 4):
        for counts in (_MODES, [None]):
            for axis in axes:
                if shape[axis] in counts:
                    return axis
    raise InputError(f"the input is {spec}, which is not an image with 1, 3 or 4 channels; pass an array")


def _decode(source: str | os.PathLike[str] | Image.Image | np.ndarray) -> Image.Image:
    """Return an upright 8-bit RGBA image."""
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8:
            raise InputError(f"expected an array of uint8 pixels, got {source.dtype}")
        return Image.fromarray(source).convert("RGBA")
    if not isinstance(source, Image.Image):
        with Image.open(source) as stored:
            return _decode(stored)
    image = ImageOps.exif_transpose(source)
    if image.mode == "F" or (image.mode, source.format) == ("I", "TIFF"):
        raise InputError("an image of 32-bit values has no standard range; pass an array")
    if image.mode.startswith("I"):  # 16-bit grayscale, which `convert` would clip
        values, tags = np.asarray(image), getattr(source, "tag_v2", {})
        bit_count = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
        gray = np.rint(values / ((2**bit_count - 1) / 255)).clip(0, 255)
        if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            gray = 255 - gray
        alpha = np.where(values == image.info.get("transparency", -1), 0, 255)
        image = Image.fromarray(np.dstack([gray, alpha]).astype(np.uint8))
    return image.convert("RGBA")


def _flatten(image: Image.Image, background: str | None) -> Image.Image:
    """Composite an RGBA image over `background`."""
    try:
        color = ImageColor.getrgb(background or "white")
    except ValueError:
        raise InputError(f"background must be a color such as '#808080', got {background!r}") from None
    flat = Image.alpha_composite(Image.new("RGBA", image.size, color), image)
    if not background and np.ptp(np.asarray(image)[..., 3]) and np.asarray(flat).min() == 255:
        raise InputError("the image is white on a transparent background; set background to another color")
    return flat
