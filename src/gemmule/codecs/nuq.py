"""NUQ, gemma.cpp's clustered format: each group of 256 values has a table of 16 SFP bytes and 4-bit indices.

Today a group's table lies before its indices. Before February 2025 all tables came first, and no file says which.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gemmule.codecs import sfp

GROUP, CLUSTERS = 256, 16
GROUP_BYTES = CLUSTERS + GROUP // 2

Bytes = NDArray[np.uint8]
Read = Callable[[int, int], Bytes]


def _groups(values: int) -> int:
    return -(-values // GROUP)


def _table_bytes(values: int) -> int:
    return -(-_groups(values) * CLUSTERS // 64) * 64


def byte_count(values: int, tables_first: bool = False) -> int:
    return (_table_bytes(values) if tables_first else _groups(values) * CLUSTERS) + -(-values // 2)


def has_tables_first(read: Read, size: int, values: int) -> bool:
    """Tables ascend after their unused zeros, and indices that are read as tables do not."""
    if (size == byte_count(values)) != (size == byte_count(values, True)):
        return size != byte_count(values)
    for group in range(min(_groups(values), 16)):
        table = np.trim_zeros(sfp.decode(read(group * GROUP_BYTES, CLUSTERS)), "f")
        if (np.diff(table) < 0).any():
            return True
    return False


def to_sfp(read: Read, start: int, count: int, values: int, tables_first: bool) -> Bytes:
    """`count` of the `values` from `start` on, as SFP bytes, which hold them exactly."""
    first, groups = start // GROUP, _groups(start + count) - start // GROUP

    def rows(offset: int, width: int) -> Bytes:
        data = read(offset, min(groups * width, byte_count(values, tables_first) - offset))
        return np.pad(data, (0, groups * width - len(data))).reshape(groups, width)

    if tables_first:
        tables, pairs = rows(first * CLUSTERS, CLUSTERS), rows(_table_bytes(values) + first * GROUP // 2, GROUP // 2)
    else:
        tables, pairs = np.hsplit(rows(first * GROUP_BYTES, GROUP_BYTES), [CLUSTERS])
    indices = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(groups, GROUP)
    return np.take_along_axis(tables, indices, axis=1).reshape(-1)[start % GROUP :][:count]


def encode(values: NDArray[np.float32]) -> Bytes:
    parts = []
    for start in range(0, len(values), GROUP):
        centres, indices = _cluster(values[start : start + GROUP])
        indices = np.pad(indices, (0, len(indices) % 2))
        parts += [sfp.encode(centres), indices[::2] | indices[1::2] << 4]
    return np.concatenate(parts)


def _cluster(values: NDArray[np.float32]) -> tuple[NDArray[np.float32], Bytes]:
    """Least squares, by dynamic programming over the sorted values. A short group is filled with its largest."""
    filled = np.pad(values, (0, GROUP - len(values)), constant_values=values.max())
    order = np.argsort(filled, kind="stable")
    sums, squares = (np.append(0, np.cumsum(filled[order].astype(np.float64) ** power)) for power in (1, 2))
    first, stop = np.ogrid[: GROUP + 1, : GROUP + 1]
    spread = squares[stop] - squares[first] - (sums[stop] - sums[first]) ** 2 / np.maximum(stop - first, 1)
    cost = np.where(stop >= first, spread, np.inf)

    best, splits = cost[0], [np.zeros(GROUP + 1, np.intp)]
    for _ in range(1, CLUSTERS):
        totals = best[:, None] + cost
        splits.append((totals <= totals.min(axis=0) + 1e-12).argmax(axis=0))
        best = totals.min(axis=0)

    centres, indices, end = np.zeros(CLUSTERS, np.float32), np.zeros(GROUP, np.uint8), GROUP
    for cluster in reversed(range(CLUSTERS)):
        begin = int(splits[cluster][end])
        if begin < end:
            centres[cluster], indices[order[begin:end]] = (sums[end] - sums[begin]) / (end - begin), cluster
        end = begin
    return centres, indices[: len(values)]
