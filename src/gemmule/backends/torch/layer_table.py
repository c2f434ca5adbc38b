"""The table that stays on disk, for a PyTorch device. Decoding its rows on the host would outlast a GPU's step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray

from gemmule.backends.tables import StoredTable
from gemmule.backends.torch.options import TensorOptions
from gemmule.backends.torch.packed import PackedMatrix
from gemmule.backends.torch.repacking import FLOATS, layout_of, planes_of, table_of
from gemmule.codecs.tensor import Tensor


class LayerTable(StoredTable):
    """Rows travel as they are stored, if the device can decode their format."""

    def __init__(self, tensor: Tensor, default_row: int, options: TensorOptions) -> None:
        super().__init__(tensor, default_row)
        layout = layout_of(tensor)
        self._layout = layout and replace(layout, low_bits=8, high_bits=0)  # the codes are read once, so stay bytes
        self._numbers = table_of(layout, options) if layout else None
        self._float = FLOATS.get(tensor.format.name)

    def rows(self, ids: Sequence[int]) -> NDArray[Any]:
        return self.stored_rows(ids) if self._layout or self._float else super().rows(ids)

    def decoded(self, rows: torch.Tensor) -> torch.Tensor:
        """What `rows` gave, in float32."""
        if self._layout:
            planes = planes_of(self.tensor, self._layout, rows)
            return PackedMatrix(self._layout, planes, self._numbers, torch.float32).values()
        return rows.view(self._float).float() * self.tensor.scale if self._float else rows
