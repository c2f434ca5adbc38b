"""Finding the grid of weights that were trained for Q4_0, and published in 16 bits.

The usual scale puts a block's largest weight on level -8. Training does not, and any other scale moves every weight.
"""

import operator
from collections.abc import Sequence
from functools import reduce

from gemmule.backends.cpu.kernels.maths import reciprocal
from gemmule.backends.cpu.lang import F32, I32, Var, Vec, loop, minimum, select, when

_TOLERANCE = 0.06  # in levels: bfloat16 moves a weight, and the largest one, by up to 7 / 2^8 each
_QUICK_COLUMNS = 4  # ordinary weights nearly always miss the grid within these


def trained_scale(columns: Sequence[Vec], usual: Vec) -> Vec:
    """The usual scale, unless it misses a grid on which all of the block lies."""
    scale = Var(usual)
    with loop(4, 8) as level:  # the grids of lower levels are part of these
        other = usual * (8.0 / level.to(F32))
        with when(_on_grid(columns[:_QUICK_COLUMNS], other).to(I32).reduce(operator.or_).differs(0)):
            is_better = _on_grid(columns, other) & _on_grid(columns, usual).equals(0)
            scale.value = select(is_better, other, scale.value)
    return scale.value


def _on_grid(columns: Sequence[Vec], scale: Vec) -> Vec:
    inverse = reciprocal(scale)
    codes = (x * inverse + 8.5 for x in columns)
    misses = (abs(code - 0.5 - minimum(code.to(I32), 15).to(F32)) for code in codes)
    return reduce(operator.and_, (miss < _TOLERANCE for miss in misses))
