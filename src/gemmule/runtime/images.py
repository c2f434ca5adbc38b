"""From a caller's images to their features, each encoded once."""

from __future__ import annotations

import copy
import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from gemmule.core.errors import ImageError, OptionError, UnsupportedError
from gemmule.core.options.loading import checked_option
from gemmule.core.spec import ImageSetup, ModelSpec
from gemmule.engine.engine import Engine
from gemmule.families import registry
from gemmule.media.views import Grid, grid_of, views_of, within_budget

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGES = 256
MAX_TOTAL_PIXELS = 512_000_000
CACHE_BYTES = 256 << 20


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    """An encoded image. It goes wherever an image goes, and `np.asarray` gives its embeddings."""

    embeddings: NDArray[np.float32] = field(repr=False)  # [tokens, hidden size], as they enter the decoder
    size: tuple[int, int]  # the image's width and height
    _grid: Grid = field(repr=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.embeddings, dtype=dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.embeddings)


def open_image(source: Any) -> Image:
    """A path, bytes, a PIL image or an array, as the RGB image that a viewer would show and a model sees."""
    from gemmule.media.pictures import open_picture  # text does without Pillow's import time

    return open_picture(source)


def with_budget(setup: ImageSetup | None, tokens: int) -> ImageSetup:
    checked_option("image_tokens", tokens)
    if setup is None or setup.token_budget is None:
        takers = registry.takers_of("image_tokens")
        raise OptionError(f"image_tokens is for {takers}'s images, which this model does not take. Leave it out.")
    return replace(setup, token_budget=int(tokens))


class ImageEncoder:
    def __init__(self, engine: Engine, spec: ModelSpec, setup: ImageSetup | None, no_encoder: str) -> None:
        self.setup = setup
        self._engine = engine
        self._spec = spec
        self._no_encoder = no_encoder
        self._cache: OrderedDict[bytes, ImageFeatures] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def within(self, tokens: int | None) -> ImageEncoder:
        """With another budget, and the same cache."""
        if tokens is None:
            return self
        other = copy.copy(self)
        other.setup = with_budget(self.setup, tokens)
        return other

    def open(self, sources: Sequence[Any]) -> list[Image | ImageFeatures]:
        """Everything but the encoder's work, so that a request can be refused quickly."""
        if sources and self._spec.vision is None:
            raise UnsupportedError(self._no_encoder)
        if len(sources) > MAX_IMAGES:
            raise ImageError(f"The prompt has {len(sources)} images, and the limit is {MAX_IMAGES}. Give fewer.")
        images: list[Image | ImageFeatures] = []
        pixels = 0
        for source in sources:
            if isinstance(source, ImageFeatures):
                images.append(self._checked(source))
                continue
            image = open_image(source)
            self._check_places(image)
            images.append(image)
            pixels += image.width * image.height
            if pixels > MAX_TOTAL_PIXELS:
                raise ImageError(
                    f"The images have over {MAX_TOTAL_PIXELS:,} pixels together, the limit. Scale them down."
                )
        return images

    def _check_places(self, image: Image) -> None:
        setup = self.setup
        vision = self._spec.vision
        if setup and setup.token_budget and vision:
            most = max(within_budget(image.size, setup.token_budget, setup.token_pixels)) * setup.token_pixels
            if most // vision.patch_side > vision.positions:
                raise ImageError(
                    f"The image would be {most // vision.patch_side} patches long, and the encoder has positions for "
                    f"{vision.positions}. Crop it, or use fewer image_tokens."
                )

    def grid(self, image: Image | ImageFeatures) -> Grid:
        assert self.setup and self._spec.vision
        if isinstance(image, ImageFeatures):
            return image._grid
        return grid_of(image.size, self.setup, self._spec.vision.image_size)

    def encode_all(self, images: Sequence[Image | ImageFeatures]) -> tuple[NDArray[np.float32] | None, float]:
        """The rows of all the images, and the seconds that they took."""
        start = time.perf_counter()
        rows = [self.encode(image).embeddings for image in images]
        return np.concatenate(rows) if rows else None, time.perf_counter() - start

    def encode(self, image: Image | ImageFeatures) -> ImageFeatures:
        if isinstance(image, ImageFeatures):
            return image
        key = hashlib.sha256(repr((image.size, self.setup)).encode() + image.tobytes()).digest()
        backend = self._engine.backend()
        with self._lock:  # a second request for the same image waits for the first
            if key not in self._cache:
                embeddings = backend.encode_views(self.views(image))
                embeddings.flags.writeable = False
                self._cache[key] = ImageFeatures(embeddings, image.size, self.grid(image))
            self._cache.move_to_end(key)
            while len(self._cache) > 1 and sum(each.embeddings.nbytes for each in self._cache.values()) > CACHE_BYTES:
                self._cache.popitem(last=False)
            return self._cache[key]

    def views(self, image: Image) -> Iterator[NDArray[np.float32]]:
        assert self.setup and self._spec.vision
        return views_of(image, self.setup, self._spec.vision.image_size)

    def _checked(self, features: ImageFeatures) -> ImageFeatures:
        assert self._spec.vision
        expected = (features._grid.token_count(self._spec.vision.tokens), self._spec.hidden_size)
        if features.embeddings.shape != expected or features.embeddings.dtype != np.float32:
            raise ImageError(
                f"These image features are {list(features.embeddings.shape)}, but this model needs float32 "
                f"{list(expected)}. Make them with its own encode_image."
            )
        return features
