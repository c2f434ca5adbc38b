"""DoRA, which brings each output's weights to a trained length after adding the low-rank update."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.typing import NDArray

from gemmule.codecs.formats import FORMATS
from gemmule.codecs.tensor import Tensor

Floats = NDArray[np.float32]
_VALUES_AT_ONCE = 1 << 22


def gains(base: Tensor, left: Tensor, right: Tensor, magnitude: Tensor) -> Tensor:
    """The factor for each row of base + left · right."""

    @cache
    def values() -> Floats:
        lengths = np.concatenate([np.linalg.norm(rows, axis=1) for rows in _slabs(base, left, right)])
        return np.asarray(magnitude.values() / lengths, np.float32)

    return Tensor.computed(magnitude.shape, values, magnitude.origin)


def merged_table(base: Tensor, left: Tensor, right: Tensor, magnitude: Tensor) -> Tensor:
    """A table's outputs are its columns. It is merged, since the rows of images pass through its look-up unscaled."""

    @cache
    def factors() -> Floats:
        squares = sum(np.square(rows).sum(axis=0, dtype=np.float64) for rows in _slabs(base, left, right))
        return np.asarray(magnitude.values() / np.sqrt(squares), np.float32)

    return base.with_rows(
        FORMATS["f32"], lambda start, stop: (_sum(base, left, right, start, stop) * factors()).view(np.uint8)
    )


def _slabs(base: Tensor, left: Tensor, right: Tensor) -> Iterator[Floats]:
    step = max(1, _VALUES_AT_ONCE // base.shape[-1])
    for start in range(0, base.rows, step):
        yield _sum(base, left, right, start, min(start + step, base.rows))


def _sum(base: Tensor, left: Tensor, right: Tensor, start: int, stop: int) -> Floats:
    return base.part(start, stop).values() + left.part(start, stop).values() @ right.values()
