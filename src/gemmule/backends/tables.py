"""A table that is too large to load, and of which a step needs only its tokens' rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmule.codecs.tensor import Tensor
from gemmule.spec import LAYER_TABLE


def loaded_names(tensors: Mapping[str, Tensor]) -> list[str]:
    """Of the tensors that take memory: all but the table on disk, and one with two names under its first."""
    names = {id(tensor): name for name, tensor in reversed(list(tensors.items()))}
    return [name for name in names.values() if name != LAYER_TABLE]


class StoredTable:
    def __init__(self, tensor: Tensor, default_row: int) -> None:
        self.tensor = tensor
        self._default, self._pick = default_row, tensor.row_picker()
        self.width = tensor.shape[-1]

    def stored_rows(self, ids: Sequence[int]) -> NDArray[np.uint8]:
        """An id that has no row, as an image's slot has none, gets the default one."""
        rows = self.tensor.rows
        return self._pick([token if 0 <= token < rows else self._default for token in ids])

    def rows(self, ids: Sequence[int]) -> NDArray[Any]:
        """As a step takes them: here, in float32."""
        return self.tensor.format.decode(self.stored_rows(ids)) * np.float32(self.tensor.scale)
