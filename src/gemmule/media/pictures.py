"""An image in any of its forms, as the RGB pixels that a viewer would show."""

import contextlib
import io
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from gemmule.core.errors import GemmuleError, ImageError
from gemmule.media.sources import Medium

MAX_PIXELS = 128_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "PPM", "AVIF")  # some others would start helper programs
_KINDS = "JPEG, PNG, WebP, GIF, TIFF, BMP, PPM or AVIF"
_IMAGE = Medium("image", ImageError, "An image must be a path, bytes, a PIL image or an array")
_ARRAY_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def open_picture(source: Any) -> Image.Image:
    """A path, a data URL, bytes, a binary file, a PIL image or an array."""
    name = _IMAGE.name(source)
    try:
        with warnings.catch_warnings(), contextlib.ExitStack() as opened:
            warnings.simplefilter("ignore")  # Pillow's own pixel limit, and its remarks on odd metadata
            if isinstance(source, Image.Image):
                image = source
            elif hasattr(source, "__array__"):
                image = _from_array(np.asarray(source))
            else:
                image = opened.enter_context(Image.open(_IMAGE.file(source), formats=FORMATS))
            _check_size(name, *image.size)
            return _as_shown(image)
    except GemmuleError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"{name} has more than {MAX_PIXELS:,} pixels, the limit. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise ImageError(f"{name} is not an image that gemmule can read. Use {_KINDS}.") from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        if isinstance(error, OSError) and error.strerror:
            raise ImageError(f"Cannot read {name}: {error.strerror}. Check the path.") from error
        raise ImageError(f"{name} is damaged: {error}. Save or download it again.") from error


def _check_size(name: str, width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ImageError(f"{name} is {width} by {height} pixels, and must have from 1 to {MAX_PIXELS:,}. Resize it.")


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] not in _ARRAY_MODES and array.shape[0] in _ARRAY_MODES:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.dtype.kind not in "buif" or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _ARRAY_MODES)):
        raise ImageError(
            f"An image array must hold numbers as [height, width] or [height, width, 1 to 4 channels], "
            f"not {array.dtype} as {list(array.shape)}."
        )
    _check_size("The image", array.shape[1], array.shape[0])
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


def _as_shown(image: Image.Image) -> Image.Image:
    """Upright, in sRGB, and over white."""
    image.load()
    with contextlib.suppress(Exception):  # viewers ignore damaged metadata too
        image = ImageOps.exif_transpose(image)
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
    shown.paste(image.convert("RGB"), mask=alpha)
    return shown
