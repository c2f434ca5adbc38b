"""Reading a model's files with suspicion: what a file is, and whether it is whole."""

import itertools
import json
import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gemmule.codecs.formats import NumberFormat
from gemmule.codecs.tensor import Origin, Tensor
from gemmule.core.errors import ModelFileError, UnsupportedError
from gemmule.core.spec import Shape
from gemmule.core.text import decode_text

MAX_TEXT_FILE_BYTES = 256 << 20
MAP_FROM_BYTES = 1 << 18
CACHE_MAGIC = b"gemmule weights\n"
DOWNLOAD_AGAIN = "Download or convert it again."


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cure = "Check the path and its permissions."
        raise ModelFileError(f"Cannot read {path}: {error.strerror or error}. {cure}") from error


def damaged(path: Path, cause: str) -> ModelFileError:
    return ModelFileError(f"{path} is damaged: {cause}. {DOWNLOAD_AGAIN}")


@dataclass(frozen=True)
class WeightFile:
    path: Path
    size: int

    @staticmethod
    def open(path: Path) -> "WeightFile":
        with reading(path):
            if not path.is_file():
                cause = "is not a regular file" if path.exists() else "is missing"
                raise ModelFileError(f"{path} {cause}. Download it into {path.parent}.")
            return WeightFile(path, path.stat().st_size)

    def read(self, offset: int, count: int) -> NDArray[np.uint8]:
        """Large pieces are mapped, and leave memory with the array."""
        with reading(self.path), self.path.open("rb") as file:
            self.require(offset + count, "the data being read", actual=file.seek(0, 2))
            if count < MAP_FROM_BYTES:
                file.seek(offset)
                return np.frombuffer(file.read(count), np.uint8)
            skip = offset % mmap.ALLOCATIONGRANULARITY
            region = mmap.mmap(file.fileno(), count + skip, access=mmap.ACCESS_READ, offset=offset - skip)
            return np.frombuffer(region, np.uint8)[skip:]

    def head(self, count: int) -> bytes:
        return self.read(0, min(count, self.size)).tobytes()

    def tensor(self, name: str, shape: Shape, number_format: NumberFormat, start: int) -> Tensor:
        origin = Origin(name, shape, number_format.name)
        return Tensor(shape, number_format, lambda offset, count: self.read(start + offset, count), origin=origin)

    def refuse_overlaps(self, extents: Iterable[tuple[int, int, str]]) -> None:
        for (_, stop, first), (start, _, second) in itertools.pairwise(sorted(extents)):
            if start < stop:
                raise damaged(self.path, f"the tensors {first} and {second} overlap")

    def require(self, end: int, what: str, actual: int | None = None) -> None:
        if end > (size := self.size if actual is None else actual):
            raise ModelFileError(
                f"{self.path} is truncated: {what} needs {end:,} bytes, but the file has {size:,}. {DOWNLOAD_AGAIN}"
            )


@dataclass(frozen=True)
class Located:
    """A model's main file, what was found beside it, and how to open the files there."""

    path: Path
    mmproj: Path | None = None
    open: Callable[[Path], WeightFile] = WeightFile.open
    fetch: Callable[[str], object] = lambda name: (
        None
    )  # brings a file of that name beside the main one, if there is one

    @staticmethod
    def within(folder: Path, weights: str, mmproj: str | None) -> "Located":
        return Located(folder / weights, folder / mmproj if mmproj else None)


def identify(file: WeightFile) -> Literal["gguf", "safetensors", "json", "sbs", "cache"]:
    """The content decides, not the suffix."""
    head, path = file.head(64), file.path
    _refuse_placeholders(path, head)
    if litert_format(head):
        raise UnsupportedError(
            f"{path} is for LiteRT, and gemmule does not load it. Run it with litert-lm, or compare it with its "
            "source: gemmule verify FILE --against MODEL."
        )
    if head.startswith(b"GGUF"):
        return "gguf"
    if head.startswith(b"SBS\n"):
        return "sbs"
    if head.startswith(CACHE_MAGIC):
        return "cache"
    if head[8:9] == b"{" and not any(head[5:8]):
        return "safetensors"
    if head.decode(json.detect_encoding(head), errors="ignore").lstrip().startswith("{"):
        return "json"
    if head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04")):
        raise UnsupportedError(
            f"{path} is a zip archive or a PyTorch pickle. gemmule never opens pickles, since they can run code. "
            "Unpack the archive, or save the model as safetensors."
        )
    if head[8:9] == b"{":
        raise damaged(path, f"its header claims an absurd length, {int.from_bytes(head[:8], 'little'):,} bytes")
    raise ModelFileError(
        f"{path} is not a GGUF, safetensors or .sbs file: it starts with {head[:8]!r}. "
        "Name one, a Hugging Face folder or a hub model. gemma.cpp's raw float32 file may need --config."
    )


def litert_format(head: bytes) -> str | None:
    return "litertlm" if head.startswith(b"LITERTLM") else "tflite" if head[4:8] == b"TFL3" else None


def _refuse_placeholders(path: Path, head: bytes) -> None:
    if not head:
        raise ModelFileError(f"{path} is empty. {DOWNLOAD_AGAIN}")
    if head.startswith(b"version https://git-lfs"):
        raise ModelFileError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise ModelFileError(f"{path} is a web page, not the file it links to. Use the page's download link.")


def read_bytes(path: Path) -> bytes:
    """A whole small file: a config, a tokenizer or a template."""
    file = WeightFile.open(path)
    if file.size > MAX_TEXT_FILE_BYTES:
        raise ModelFileError(f"{path} has {file.size:,} bytes; the limit is {MAX_TEXT_FILE_BYTES:,}. Check the path.")
    content = file.head(file.size)
    _refuse_placeholders(path, content[:64])
    return content


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path))


def parse_json_object(path: Path, text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelFileError(f"{path} is not valid JSON: {error}. Correct it, or download it again.") from error
    if not isinstance(value, dict):
        raise damaged(path, "it holds no JSON object")
    return value
