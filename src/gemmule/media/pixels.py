"""Pixels of any depth and colour space, as the RGB that a viewer would show."""

import contextlib
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from gemmule.core.errors import ImageError

MAX_PIXELS = 128_000_000
SIDEWAYS = (5, 6, 7, 8)  # EXIF's orientations that swap the width and the height

_ARRAY_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_size(name: str, width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ImageError(f"{name} is {width} by {height} pixels, and must have from 1 to {MAX_PIXELS:,}. Resize it.")


def from_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] not in _ARRAY_MODES and array.shape[0] in _ARRAY_MODES:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.dtype.kind not in "buif" or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _ARRAY_MODES)):
        raise ImageError(
            f"An image array must hold numbers as [height, width] or [height, width, 1 to 4 channels], "
            f"not {array.dtype} as {list(array.shape)}."
        )
    check_size("The image", array.shape[1], array.shape[0])
    return Image.fromarray(_eight_bits(array))


def _eight_bits(samples: NDArray[Any]) -> NDArray[np.uint8]:
    """Types that do not say what white is get the smallest usual value that covers their samples."""
    if samples.dtype == np.uint8:
        return np.ascontiguousarray(samples)
    lowest, highest = float(samples.min()), float(samples.max())
    if not (lowest > -0.01 and highest < np.inf):
        raise ImageError(f"The image's values run from {lowest:g} to {highest:g}. Give 0 to 1, or 0 to 255.")
    if samples.dtype.kind == "u" and samples.itemsize == 2:
        white = 65535.0
    else:
        usual = (1.0, 255.0, 65535.0) if samples.dtype.kind in "bf" else (255.0, 65535.0)
        white = next((value for value in usual if highest <= value * 1.01), highest)
    return np.clip(samples.astype(np.float32) * (255 / white) + 0.5, 0, 255).astype(np.uint8)


def as_shown(image: Image.Image, orientation: int) -> Image.Image:
    """A copy with no metadata: upright, in sRGB, and over white."""
    shown = _over_white(image)
    return shown.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else shown


def _over_white(image: Image.Image) -> Image.Image:
    image.load()
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_eight_bits(np.asarray(image)))
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("La", "LA") else "RGBA")
        alpha = image.getchannel("A")
    if image.mode not in ("L", "CMYK", "RGB"):
        image = image.convert("L" if image.mode == "LA" else "RGB")
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError, OSError):
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "srgb" not in ImageCms.getProfileDescription(source).lower():
                image = (
                    ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
                )
    shown = Image.new("RGB", image.size, "white")
    shown.paste(image if image.mode == "RGB" else image.convert("RGB"), mask=alpha)
    return shown
