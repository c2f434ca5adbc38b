"""How much an error in each column of a matrix matters: the mean square of the input that it meets.

A few columns get inputs many times as large as the rest, whatever the tokens are. So random tokens find them.
"""

from collections.abc import Sequence

import numpy as np

from gemmule.quantization.feedback import Floats
from gemmule.quantization.ops import Reading, TextOps

_FLOOR = 0.5  # of the median, since so few tokens leave columns idle that others use


def column_importances(reading: Reading) -> dict[str, Floats]:
    """The experts in a tensor share theirs. Tables have none, even as a tied head: all columns are looked up."""
    ops = _MeasuringOps(reading)
    with np.errstate(all="ignore"):  # the writer names the weight that is to blame
        ops.run()
    floored = {name: squares + _FLOOR * np.median(squares) for name, squares in ops.squares.items()}
    return {name: each / each.mean() for name, each in floored.items() if 0 < each.mean() < np.inf}


class _MeasuringOps(TextOps):
    def __init__(self, reading: Reading) -> None:
        super().__init__(reading)
        self.squares: dict[str, Floats] = {}

    def multiply(self, x: Floats, matrices: Sequence[str], expert: int | None = None) -> list[Floats]:
        for matrix in matrices:
            self._measure(x, matrix)
        return super().multiply(x, matrices, expert)

    def logits(self, x: Floats, head: str, cap: float | None) -> Floats:
        if not self._spec.tied_head:
            self._measure(x, head)
        return x

    def _measure(self, x: Floats, matrix: str) -> None:
        self.squares[matrix] = self.squares.get(matrix, 0) + np.einsum("ij,ij->j", x, x)
