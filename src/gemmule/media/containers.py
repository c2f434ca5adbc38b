"""A file of sound or video, opened through PyAV. FFmpeg reads the one file that it is handed, and no other."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from gemmule.core.errors import PromptError, missing_extra
from gemmule.media.sources import Medium

# FFmpeg's names for formats that hold their own data. Playlists and scripts name other files, and are left out.
FORMATS = "wav,w64,aiff,caf,flac,mp3,aac,ogg,mov,matroska,avi,mpegts,mpeg,gif"
MAX_FRAME_PIXELS = 40_000_000  # 8K fits


@dataclass(frozen=True)
class Recording(Medium):
    kinds: str  # the formats that a message suggests
    most_bytes: int

    def damaged(self, name: str, cause: str) -> PromptError:
        return self.error(f"{name} is damaged: {cause}. Save or download it again.")

    def cut_short(self, name: str, found: float, stated: float) -> PromptError:
        return self.damaged(name, f"it holds {found:.1f} seconds, and its header says {stated:.1f}")


def pyav(what: str) -> Any:
    try:
        import av
    except ImportError as error:
        raise missing_extra(what, "media", "av") from error
    return av


@contextlib.contextmanager
def open_file(source: Any, medium: Recording) -> Iterator[BinaryIO]:
    """One that can seek, and whose size is within the limit."""
    name = medium.name(source)
    with contextlib.ExitStack() as stack:
        try:
            file = _seekable(source, medium, stack)
        except PromptError:
            raise
        except OSError as error:
            raise medium.error(f"Cannot read {name}: {error.strerror or error}. Check the path.") from error
        except (TypeError, ValueError) as error:  # a file that is closed or gives text, or a path with a NUL
            raise medium.error(f"Cannot read {name}: {error}. Give a path, or an open binary file.") from error
        size = file.seek(0, io.SEEK_END)
        if size == 0:
            raise medium.error(f"{name} is empty. Save or download it again.")
        if size > medium.most_bytes:
            raise medium.error(f"{name} has over {medium.most_bytes:,} bytes, the limit. Shorten or compress it.")
        yield file


def _seekable(source: Any, medium: Recording, stack: contextlib.ExitStack) -> BinaryIO:
    place = medium.file(source, medium.most_bytes + 1)
    if not isinstance(place, Path):
        return place
    file = stack.enter_context(place.open("rb"))
    return file if place.is_file() else _seekable(file, medium, stack)


@contextlib.contextmanager
def open_container(file: BinaryIO, medium: Recording, name: str) -> Iterator[Any]:
    """FFmpeg's errors within the block become the medium's own."""
    av = pyav(f"Reading a {medium.noun} file")
    options = {"format_whitelist": FORMATS, "protocol_whitelist": "none"}
    file.seek(0)
    try:
        container = av.open(
            _Nameless(file),
            "r",
            container_options=options,
            options={"max_pixels": str(MAX_FRAME_PIXELS)},
            metadata_errors="ignore",
        )
    except (av.FFmpegError, OSError, ValueError) as error:
        raise medium.error(
            f"{name} is damaged, or is not a {medium.noun} that gemmule can read. Use {medium.kinds}."
        ) from error
    with container:
        try:
            yield container
        except av.FFmpegError as error:
            raise medium.damaged(name, str(error.strerror).lower()) from error


class _Nameless:
    """So that the content alone decides the format. A seek that cannot be done fails as it would in C."""

    def __init__(self, file: BinaryIO) -> None:
        self.read = file.read
        self.tell = file.tell
        self._file = file

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):
            return -1
