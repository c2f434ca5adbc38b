"""Chosen frames of a video file, upright. One pass lists its packets, and a second decodes those that are needed."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmule.core.errors import VideoError
from gemmule.core.turns import keep, pausing
from gemmule.media.containers import MAX_FRAME_PIXELS, Recording, open_container

MAX_BYTES = 8 << 30
MAX_SECONDS = 3 * 3600
MAX_FILE_FRAMES = 1_000_000
LENGTH_SLACK = 0.5  # seconds
DECODER_BYTES = 16  # for each pixel of a frame: the frames that others are built on, and one in RGB
PACKET_BYTES = 200  # of its entry in the list
_TIMED = ("mov", "matroska")  # the formats that store when each frame is shown

VIDEO = Recording(
    "video",
    VideoError,
    'A video must be a path, bytes, a list of images or {"frames": …, "fps": …}',
    "MP4, MOV, WebM, MKV, AVI or GIF",
    MAX_BYTES,
)


class _Packet(NamedTuple):
    time: int | None
    is_key: bool
    is_shown: bool  # an edit list may hide frames that later ones are built on


@dataclass(frozen=True)
class VideoFile:
    file: BinaryIO
    name: str
    fps: float | None
    packets: Sequence[_Packet]  # in the order of decoding
    is_timed: bool
    decoding_bytes: int

    @staticmethod
    def scan(file: BinaryIO, name: str) -> "VideoFile":
        with open_container(file, VIDEO, name) as container:
            stream = _video_stream(container, name)
            packets = _listed(container, stream, name)
            times = {packet.time for packet in packets} - {None}
            is_timed = container.format.name.startswith(_TIMED) and len(times) == len(packets)
            fps = stream.average_rate or stream.guessed_rate
            video = VideoFile(
                file, name, float(fps) if fps else None, packets, is_timed, DECODER_BYTES * stream.width * stream.height
            )
        if not video.frame_count:
            raise VideoError(f"{name} is empty: it has no frames.")
        return video

    @property
    def frame_count(self) -> int:
        return sum(packet.is_shown for packet in self.packets)

    def frames(self, indices: Sequence[int]) -> Iterator[NDArray[np.uint8]]:
        """[y, x, channel], for indices that rise. Only one is held at a time."""
        with open_container(self.file, VIDEO, self.name) as container:
            stream = _video_stream(container, self.name)
            stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
            decoded = (
                self._by_time(container, stream, indices) if self.is_timed else enumerate(container.decode(stream))
            )
            for index in indices:
                frame = next((frame for number, frame in pausing(decoded) if number == index), None)
                if frame is None or frame.is_corrupt:
                    raise VIDEO.damaged(self.name, f"frame {index} cannot be decoded")
                yield _upright(frame)

    def _by_time(self, container: Any, stream: Any, indices: Sequence[int]) -> Iterator[tuple[int | None, Any]]:
        """Frames with their indices. What lies between a wanted frame and the next one's key frame is skipped."""
        shown = sorted((packet.time or 0, place) for place, packet in enumerate(self.packets) if packet.is_shown)
        index_at = {shown[index][0]: index for index in indices}
        needed = self._places_for([shown[index] for index in indices])
        codec = stream.codec_context
        for place, packet in enumerate(filter(_has_data, container.demux(stream))):
            if place not in needed:
                continue
            frames = codec.decode(packet)
            if place + 1 not in needed:
                frames += codec.decode(None)
                codec.flush_buffers()
            yield from ((index_at.get(frame.pts), frame) for frame in frames)

    def _places_for(self, wanted: Sequence[tuple[int, int]]) -> set[int]:
        """Of the packets that frames with these times and places are decoded from."""
        keys = sorted((packet.time or 0, place) for place, packet in enumerate(self.packets) if packet.is_key)
        places: set[int] = set()
        for time, place in wanted:
            earlier = bisect.bisect_right(keys, (time, place))
            places.update(range(keys[earlier - 1][1] if earlier else 0, place + 1))
        return places


def _video_stream(container: Any, name: str) -> Any:
    """The cover of an album is no video."""
    moving = (each for each in container.streams.video if not each.disposition & each.disposition.attached_pic)
    stream = next(moving, None)
    if stream is None:
        raise VideoError(f"{name} has no video track.")
    if stream.codec_context is None:
        raise VideoError(f"{name} has a codec that gemmule cannot read. Use H.264, HEVC, VP9 or AV1.")
    if stream.width * stream.height > MAX_FRAME_PIXELS:
        raise VideoError(f"{name} has frames of more than {MAX_FRAME_PIXELS:,} pixels, the limit. Scale it down.")
    return stream


def _listed(container: Any, stream: Any, name: str) -> list[_Packet]:
    stated = (container.duration or 0) / 1e6
    if stated > MAX_SECONDS:
        raise VideoError(f"{name} lasts {stated:.0f} seconds, and the limit is {MAX_SECONDS}. Cut it into parts.")
    is_timed = container.format.name.startswith(_TIMED)
    packets = []
    end = 0.0  # of any track
    for packet in pausing(filter(_has_data, container.demux())):
        if packet.is_corrupt and is_timed:
            raise VIDEO.damaged(name, "a part of it is missing")
        end = max(end, float(((packet.pts or 0) + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            keep(PACKET_BYTES)
            packets.append(_Packet(packet.pts, packet.is_keyframe, not packet.is_discard))
        if len(packets) > MAX_FILE_FRAMES:
            raise VideoError(f"{name} has over {MAX_FILE_FRAMES:,} frames, the limit. Cut it into parts.")
    if container.format.name == "avi" and stream.average_rate:  # FFmpeg shortens its duration to fit a cut file
        stated = float(stream.frames / stream.average_rate)
    elif not is_timed or 0 < stream.frames == len(packets):
        return packets
    if end < stated - LENGTH_SLACK - 1 / (stream.average_rate or 1):
        raise VIDEO.cut_short(name, end, stated)
    return packets


def _has_data(packet: Any) -> bool:
    return bool(packet.size)


def _upright(frame: Any) -> NDArray[np.uint8]:
    """The display matrix moves the pixel (x, y) to (ax + cy, bx + dy), which turns or mirrors the frame."""
    pixels: NDArray[np.uint8] = frame.to_ndarray(format="rgb24")
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
    if abs(b) > abs(a):
        pixels = pixels.transpose(1, 0, 2)
        a, d = c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
