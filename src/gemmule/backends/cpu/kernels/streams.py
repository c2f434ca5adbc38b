"""Kernels for decoders that mix several residual streams, or whose MLPs are sparse. Padding stays zero."""

from gemmule.backends.cpu.kernels.kernel import Count, Float, Floats, Int, Worker
from gemmule.backends.cpu.kernels.layouts import STRIP
from gemmule.backends.cpu.kernels.rows import centre, inverse_rms
from gemmule.backends.cpu.lang import F32, const, loop, maximum, minimum

MOST_TERMS = 4


def add_weighted(
    worker: Worker,
    x: Floats,
    first: Floats,
    second: Floats,
    third: Floats,
    fourth: Floats,
    factors: Floats,
    out: Floats,
    rows: Count,
    stride: Int,
    factor_stride: Int,
    start: Int,
    offset: Float,
    *,
    terms: int,
) -> None:
    target = worker.target
    with worker.tiles(rows) as row:
        own = [(factors.load(row * factor_stride + start + term) + offset).splat(target.lanes) for term in range(terms)]
        with loop(row * stride, (row + 1) * stride, target.lanes) as index:
            total = x.load(index, target.lanes)
            for term, factor in zip((first, second, third, fourth), own, strict=False):
                total = target.fma(term.load(index, target.lanes), factor, total)
            out.store(index, total)


def with_magnitude(
    worker: Worker, x: Floats, like: Floats, out: Floats, rows: Count, stride: Int, width: Int, least: Float
) -> None:
    target = worker.target
    with worker.tiles(rows) as row:
        own, wanted = (
            inverse_rms(target, each.at(row * stride), stride, width, const(0, F32), target.lanes, STRIP)
            for each in (x, like)
        )
        factor = minimum(own, 1.0 / least.sqrt()) / wanted
        with loop(row * stride, (row + 1) * stride, target.lanes) as index:
            out.store(index, x.load(index, target.lanes) * factor)


def excess(worker: Worker, x: Floats, out: Floats, rows: Count, stride: Int, width: Int, deviations: Float) -> None:
    target = worker.target
    with worker.tiles(rows) as row:
        result = out.at(row * stride)
        centre(target, x.at(row * stride), result, stride, width)
        cutoff = deviations / inverse_rms(target, result, stride, width, const(0, F32), target.lanes, STRIP)
        with loop(0, stride, target.lanes) as index:
            result.store(index, maximum(result.load(index, target.lanes) - cutoff, 0.0))
        with loop(width, stride) as index:
            result.store(index, const(0, F32))
