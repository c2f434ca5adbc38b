"""A tensor that stays in its file until someone asks for its rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gemmule.codecs.formats import FORMATS, NumberFormat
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

    @staticmethod
    def computed(shape: Shape, values: Callable[[], NDArray[np.float32]]) -> "Tensor":
        """A small float32 tensor that is worked out whenever it is read."""

        def read(offset: int, count: int) -> NDArray[np.uint8]:
            return np.ascontiguousarray(values(), np.float32).reshape(-1).view(np.uint8)[offset : offset + count]

        return Tensor(shape, FORMATS["f32"], read)

    def flattened(self) -> "Tensor":
        """A convolution's kernel as a matrix."""
        return replace(self, shape=(self.shape[0], math.prod(self.shape[1:]))) if len(self.shape) > 2 else self

    def transposed(self) -> "Tensor":
        """Float formats keep their type."""
        if self.format.block_values > 1 or len(self.shape) != 2:
            return Tensor.computed(self.shape[::-1], lambda: self.values().T)

        def read(offset: int, count: int) -> NDArray[np.uint8]:
            items = self.read_rows(0, self.rows).view(f"u{self.format.block_bytes}")
            return np.ascontiguousarray(items.T).reshape(-1).view(np.uint8)[offset : offset + count]

        return replace(self, shape=self.shape[::-1], read=read)

    def reordered(self, order: NDArray[np.intp]) -> "Tensor":
        """The tensor whose entry i along the first axis is this one's entry order[i]."""

        def read(offset: int, count: int) -> NDArray[np.uint8]:
            entries = self.read(0, self.byte_count).reshape(len(order), -1)
            size = entries.shape[1]
            first, skip = divmod(offset, size)
            return entries[order[first : -(-(offset + count) // size)]].reshape(-1)[skip : skip + count]

        return replace(self, read=read)
