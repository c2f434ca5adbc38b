"""The float32 register tile under the float matmul and both halves of attention."""

from collections.abc import Callable

from gemmule.backends.cpu.kernels.layouts import BAND
from gemmule.backends.cpu.lang import F32, Buffer, Index, Var, Vec, const, loop, repeat_while
from gemmule.backends.cpu.targets import Target


def accumulate(
    target: Target,
    sums: Buffer,
    sums_stride: Index,
    x: Buffer,
    x_stride: Index,
    rows: Vec,
    depth: Index,
    weights: Callable[[Vec, int], Vec],
    prefetch: Callable[[Vec], None] = lambda _: None,
) -> None:
    """sums[row, :32] += Σ x[row, k] · weights(k, :32), for k below `depth`.

    `weights(k, lane)` gives one register, starting at that lane. Each sum takes its terms in the order of k, whatever
    the size of the tile that its row falls in. The terms are added up before they join the sum, so that a long row,
    given in pieces, loses less to rounding.
    """
    lanes = range(0, BAND, target.lanes)
    done = Var(const(0))
    for height in _tile_heights(target):
        with repeat_while(lambda height=height: done.value + height <= rows):  # type: ignore[misc]
            tile_sums = [sums.at((done.value + row) * sums_stride) for row in range(height)]
            tile_x = [x.at((done.value + row) * x_stride) for row in range(height)]
            totals = [{lane: Var(const(0, F32, target.lanes)) for lane in lanes} for _ in tile_sums]
            with loop(0, depth) as k:
                prefetch(k)
                factors = [row.load(k).splat(target.lanes) for row in tile_x]
                for lane in lanes:
                    column = weights(k, lane)
                    for factor, total in zip(factors, totals, strict=True):
                        total[lane].value = target.fma(column, factor, total[lane].value)
            for row, total in zip(tile_sums, totals, strict=True):
                for lane in lanes:
                    row.store(lane, row.load(lane, target.lanes) + total[lane].value)
            done.value += height


def _tile_heights(target: Target) -> list[int]:
    """The tallest tile whose sums and factors fit the registers beside one column, then smaller ones for the rest."""
    tallest = min(8, (target.registers - 1) // (BAND // target.lanes + 1))
    return [tallest, *(height for height in (4, 2, 1) if height < tallest)]
