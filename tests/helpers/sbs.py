"""The .sbs container, read and written apart from gemmule's own code."""

import struct

from helpers import DATA

SBS = DATA / "sbs"


def blobs_in(path):
    data = path.read_bytes()
    (count,), start = struct.unpack_from("<I", data, 4), 16
    if not count:
        (count,) = struct.unpack_from("<I", data, len(data) - 12)
        start = len(data) - 16 - 32 * count
    keys = (data[start + 16 * index :][:16].rstrip(b"\0").decode() for index in range(count))
    extents = struct.iter_unpack("<QQ", data[start + 16 * count :][: 16 * count])
    return {key: data[offset : offset + size] for key, (offset, size) in zip(keys, extents, strict=True)}


def write_blobs(path, blobs):
    """A blob that is a number is a hole of that size."""
    sizes = [blob if isinstance(blob, int) else len(blob) for blob in blobs.values()]
    offsets = [-(-(16 + 32 * len(blobs)) // 256) * 256]
    for size in sizes:
        offsets.append(offsets[-1] + -(-size // 256) * 256)
    with path.open("wb") as file:
        file.write(struct.pack("<4sIQ", b"SBS\n", len(blobs), offsets[-1]))
        file.writelines(key.encode().ljust(16, b"\0") for key in blobs)
        file.writelines(struct.pack("<QQ", *extent) for extent in zip(offsets, sizes, strict=False))
        for offset, blob in zip(offsets, blobs.values(), strict=False):
            if not isinstance(blob, int):
                file.seek(offset)
                file.write(blob)
        file.truncate(offsets[-1])
    return path
