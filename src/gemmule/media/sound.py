"""A sound in any of its forms, as one channel of float32 samples at a model's rate."""

import io
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from gemmule.core.errors import AudioError
from gemmule.core.turns import keep, pause
from gemmule.media.containers import Recording, open_container, open_file, pyav

MAX_BYTES = 2 << 30
MAX_SECONDS = 2 * 3600
MAX_RATE = 3_072_000
MAX_CHANNELS = 64
MAX_MAGNITUDE = 2.0**31  # floats may still have the scale of the integers that they came from
CODEC_PADDING = 4096  # samples that a header may count and a decoder drop
UNKNOWN_WAV_SIZE = 0x7FFF0000  # a program that writes to a pipe states a size from here up
OGG_PAGE_BYTES = 27 + 255 + 255 * 255  # at most

SOUND = Recording(
    "sound",
    AudioError,
    'A sound must be a path, bytes, an array or {"array": …, "sampling_rate": …}',
    "WAV, FLAC, MP3, Ogg or M4A",
    MAX_BYTES,
)

Samples = NDArray[np.float32]
Stretch = tuple[int, Samples]  # with its rate


@dataclass(frozen=True, eq=False)
class Sound:
    samples: Samples = field(repr=False)  # full scale is 1
    rate: int
    start: float = 0.0  # seconds into the sound that it was cut from

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate


@dataclass(frozen=True)
class Limit:
    seconds: float = MAX_SECONDS
    cure: str = "Cut it into parts."

    def check(self, name: str, seconds: float, is_whole: bool = True) -> None:
        if seconds > self.seconds:
            length = f"{seconds:.6g}" if is_whole else f"more than {self.seconds:g}"
            raise AudioError(f"{name} lasts {length} seconds, and the limit is {self.seconds:g}. {self.cure}")


def open_sound(source: Any, rate: int, limit: Limit = Limit()) -> Sound:
    """A path, a data URL, bytes, a binary file, an array at this rate, or {"array", "sampling_rate"}."""
    name = SOUND.name(source)
    start = 0.0
    if isinstance(source, Sound):
        start = source.start
        source = {"array": source.samples, "sampling_rate": source.rate}
    elif hasattr(source, "__array__"):
        source = {"array": source, "sampling_rate": rate}
    if isinstance(source, Mapping):
        samples = _at_rate([_from_array(source, limit)], rate)
    else:
        with open_file(source, SOUND) as file:
            _check_ending(file, name)
            with open_container(file, SOUND, name) as container:
                samples = _at_rate(_decoded(container, name, limit), rate)
    if not len(samples):
        raise AudioError(f"{name} is empty: it has no samples.")
    limit.check(name, len(samples) / rate)
    return Sound(samples, rate, start)


def _from_array(source: Mapping[Any, Any], limit: Limit) -> Stretch:
    if "array" not in source or "sampling_rate" not in source:
        raise AudioError(f"{SOUND.forms}, not a mapping of {', '.join(map(repr, source))[:200] or 'nothing'}.")
    rate = source["sampling_rate"]
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 1 <= float(rate) <= MAX_RATE or rate % 1:
        raise AudioError(f"sampling_rate must be a whole number from 1 to {MAX_RATE:,}, not {rate!r:.50}.")
    try:
        array = np.asarray(source["array"])
    except (TypeError, ValueError, RuntimeError) as error:
        raise AudioError(f"The sound is no array of numbers: {error}") from error
    is_pcm = array.dtype.kind in "iu" and array.itemsize <= 4
    has_channels = array.ndim == 2 and min(array.shape) <= MAX_CHANNELS
    if not (array.dtype.kind == "f" or is_pcm) or not (array.ndim == 1 or has_channels):
        raise AudioError(
            "A sound's array must hold floats, or integers of up to 32 bits, as [samples], [samples, channels] or "
            f"[channels, samples], not {array.dtype} as {list(array.shape)}."
        )
    if not array.size:
        raise AudioError("The sound is empty: it has no samples.")
    channels = np.atleast_2d(array)
    channels = channels.T if channels.shape[0] > channels.shape[1] else channels
    limit.check("The sound", channels.shape[1] / float(rate))
    return int(float(rate)), _mono(channels, "The sound")


def _mono(channels: NDArray[Any], name: str) -> Samples:
    """The mean of [channel, sample]."""
    with np.errstate(all="ignore"):
        samples: Samples = channels.mean(axis=0, dtype=np.float32)
    if channels.dtype.kind != "f":
        full_scale = np.float32(2.0 ** (8 * channels.itemsize - 1))
        return samples / full_scale - np.float32(channels.dtype.kind == "u")
    if not np.abs(samples).max(initial=0) <= MAX_MAGNITUDE:
        raise AudioError(f"{name} has samples that are NaN, infinite or huge. They should run from -1 to 1.")
    return samples


def _decoded(container: Any, name: str, limit: Limit) -> Iterator[Stretch]:
    if not container.streams.audio:
        raise AudioError(f"{name} has no sound track.")
    stream = container.streams.audio[0]
    if stream.codec_context is None or not stream.rate:
        raise AudioError(f"{name} is damaged, or has a codec that gemmule cannot read. Use {SOUND.kinds}.")
    if stream.codec_context.name == "flac":
        stream.codec_context.options = {"err_detect": "crccheck+explode"}
    slack = CODEC_PADDING / stream.rate
    stated = _stated_seconds(container, stream)
    if stated > limit.seconds + slack:
        limit.check(name, stated)
    seconds = 0.0
    frames: Iterable[Any] = itertools.chain(container.decode(stream), [None])
    for frame, following in itertools.pairwise(frames):
        values = frame.to_ndarray()
        channels = values if frame.format.is_planar else values.reshape(frame.samples, -1).T
        if following is None and stream.codec_context.name == "aac" and stated > seconds:
            channels = channels[:, : max(1, round((stated - seconds) * frame.sample_rate))]  # the rest is padding
        seconds += channels.shape[1] / frame.sample_rate
        limit.check(name, seconds - slack, is_whole=False)
        yield frame.sample_rate, _mono(channels, name)
    if seconds < stated - slack:
        raise SOUND.cut_short(name, seconds, stated)


def _stated_seconds(container: Any, stream: Any) -> float:
    """Zero where FFmpeg only guesses from the bit rate. An MP3 that states its length states a delay too."""
    kind = container.format.name
    if kind in ("aac", "mpeg", "mpegts", "avi") or (kind == "mp3" and not stream.start_time):
        return 0.0
    start = float((stream.start_time or 0) * stream.time_base)
    if stream.duration:
        return float(stream.duration * stream.time_base) - (start if kind == "ogg" else 0)
    return (container.duration or 0) / 1e6 - start if len(container.streams) == 1 else 0.0


def _at_rate(stretches: Iterable[Stretch], rate: int) -> Samples:
    """A stream may change its rate on the way."""
    joined = bytearray()  # it grows in place, where joining a list would hold the sound twice
    for own_rate, alike in itertools.groupby(stretches, lambda stretch: stretch[0]):
        pieces = (samples for _, samples in alike)
        for piece in pieces if own_rate == rate else _resampled(pieces, own_rate, rate):
            pause()
            keep(piece.nbytes)
            joined += np.ascontiguousarray(piece, np.float32).data
    return np.frombuffer(joined, np.float32)


def _resampled(pieces: Iterable[Samples], old: int, new: int) -> Iterator[Samples]:
    av = pyav("Resampling a sound")
    resampler = av.AudioResampler("flt", "mono", new)
    for samples in itertools.chain(pieces, [None]):
        frame = None
        if samples is not None:
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate = old
        try:
            results = resampler.resample(frame)
        except av.FFmpegError as error:
            raise AudioError(f"A sound at {old} Hz cannot be brought to {new} Hz. Resample it first.") from error
        yield from (result.to_ndarray()[0] for result in results)


def _check_ending(file: BinaryIO, name: str) -> None:
    """FFmpeg takes the length of these two formats from what is left of the file, and so would miss a cut."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    head = file.read(12)
    is_wav = head.startswith(b"RIFF") and head.endswith(b"WAVE")
    if (is_wav and _wav_end(file) > size) or (head.startswith(b"OggS") and not _ends_with_page(file, size)):
        raise SOUND.damaged(name, "its end is missing")


def _wav_end(file: BinaryIO) -> int:
    """Where the samples should end, or zero if the file does not say."""
    for _ in range(100):
        header = file.read(8)
        size = int.from_bytes(header[4:], "little")
        if header.startswith(b"data"):
            return file.tell() + size if size < UNKNOWN_WAV_SIZE else 0
        file.seek(size + size % 2, io.SEEK_CUR)
    return 0


def _ends_with_page(file: BinaryIO, size: int) -> bool:
    """A page's header has 27 bytes, of which the last counts the bytes after it, which add up to the page's data."""
    file.seek(max(0, size - OGG_PAGE_BYTES))
    page = b"".join(file.read().rpartition(b"OggS\0")[1:])
    if len(page) < 27:
        return False
    segments = page[26]
    return len(page) >= 27 + segments + sum(page[27 : 27 + segments])
