"""I8, gemma.cpp's integer format: each group of 128 values is a bf16 step, a bf16 zero point and signed bytes."""

import numpy as np
from numpy.typing import NDArray

from gemmule.codecs import bf16
from gemmule.codecs.nuq import Bytes, Read

GROUP, HEAD_BYTES = 128, 4
GROUP_BYTES = HEAD_BYTES + GROUP


def byte_count(values: int) -> int:
    return -(-values // GROUP) * HEAD_BYTES + values


def decode(read: Read, start: int, count: int) -> NDArray[np.float32]:
    offset = start // GROUP * GROUP_BYTES
    data = read(offset, byte_count(start + count) - offset)
    groups = np.pad(data, (0, -len(data) % GROUP_BYTES)).reshape(-1, GROUP_BYTES)
    step, zero = bf16.decode(groups[:, :HEAD_BYTES].copy().view(np.uint16)).T[:, :, None]
    return np.asarray(step * (groups[:, HEAD_BYTES:].view(np.int8) - zero)).reshape(-1)[start % GROUP :][:count]


def encode(values: NDArray[np.float32]) -> Bytes:
    groups = np.pad(values, (0, -len(values) % GROUP), mode="edge").reshape(-1, GROUP)
    lowest, extent = groups.min(axis=1, keepdims=True), np.ptp(groups, axis=1, keepdims=True)
    factor = np.float32(255) / np.where(extent == 0, np.float32(1), extent)
    step, zero = bf16.encode(1 / factor), bf16.encode(np.trunc(-factor * lowest - 128))
    exact = bf16.decode(bf16.encode(factor)).astype(np.float64) * groups + bf16.decode(zero)
    codes = np.clip(np.rint(exact.astype(np.float32)), -128, 127).astype(np.int8)
    return np.hstack([part.view(np.uint8) for part in (step, zero, codes)]).reshape(-1)[: byte_count(len(values))]
