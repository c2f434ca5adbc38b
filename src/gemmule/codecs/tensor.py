"""A tensor that stays in its file until someone asks for its rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gemmule.codecs.formats import NumberFormat
from gemmule.spec import Shape

SLAB_BYTES = 32 << 20


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    format: NumberFormat
    read: Callable[[int, int], NDArray[np.uint8]]  # (offset, count) -> stored bytes
    shift: float = 0.0  # a vector's values are the stored numbers plus this

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        return self.format.byte_count(self.shape[-1])

    @property
    def byte_count(self) -> int:
        return self.rows * self.row_bytes

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.read(start * self.row_bytes, (stop - start) * self.row_bytes).reshape(-1, self.row_bytes)

    def slabs(self, row_multiple: int = 1) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """The stored rows in pieces of bounded size, each with the index of its first row."""
        step = max(1, SLAB_BYTES // (self.row_bytes * row_multiple)) * row_multiple
        for start in range(0, self.rows, step):
            yield start, self.read_rows(start, min(start + step, self.rows))

    def values(self) -> NDArray[np.float32]:
        return self.format.decode(self.read_rows(0, self.rows)).reshape(self.shape) + np.float32(self.shift)

    def reordered(self, order: NDArray[np.intp]) -> "Tensor":
        """The tensor whose entry i along the first axis is this one's entry order[i]."""

        def read(offset: int, count: int) -> NDArray[np.uint8]:
            entries = self.read(0, self.byte_count).reshape(len(order), -1)
            size = entries.shape[1]
            first, skip = divmod(offset, size)
            return entries[order[first : -(-(offset + count) // size)]].reshape(-1)[skip : skip + count]

        return replace(self, read=read)
