"""DoRA, which brings each output's weights to a trained length after adding the low-rank update."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from gemmule.codecs.formats import FORMATS
from gemmule.codecs.tensor import Bytes, Tensor

Floats = NDArray[np.float32]


def gains(total: Tensor, magnitude: Tensor) -> Tensor:
    """The factor for each row of `total`, the float32 sum of a matrix and its update."""

    @cache
    def values() -> Floats:
        lengths = np.concatenate([np.linalg.norm(rows, axis=1) for rows in _slabs(total)])
        return np.asarray(magnitude.values() / lengths, np.float32)

    return Tensor.computed(magnitude.shape, values, magnitude.origin)


def merged_table(total: Tensor, magnitude: Tensor) -> Tensor:
    """A table's outputs are its columns. It is merged, since the rows of images pass through its look-up unscaled."""

    @cache
    def factors() -> Floats:
        squares = sum(np.square(rows).sum(axis=0, dtype=np.float64) for rows in _slabs(total))
        return np.asarray(magnitude.values() / np.sqrt(squares), np.float32)

    def rows(start: int, stop: int) -> Bytes:
        return (total.part(start, stop).values() * factors()).view(np.uint8)

    return total.with_rows(FORMATS["f32"], rows)


def _slabs(total: Tensor) -> Iterator[Floats]:
    return (slab.view(np.float32) for _, slab in total.slabs())
