"""Kernels that only image encoders need."""

from gemmule.backends.cpu.kernels.kernel import Count, Float, Floats, Int, Worker
from gemmule.backends.cpu.kernels.layouts import STRIP
from gemmule.backends.cpu.kernels.rows import centre, inverse_rms
from gemmule.backends.cpu.lang import F32, const, loop


def layer_norm(
    worker: Worker,
    x: Floats,
    weight: Floats,
    bias: Floats,
    out: Floats,
    rows: Count,
    stride: Int,
    width: Int,
    epsilon: Float,
) -> None:
    target, lanes = worker.target, worker.target.lanes
    with worker.tiles(rows) as row:
        source, result = x.at(row * stride), out.at(row * stride)
        centre(target, source, result, stride, width)
        factor = inverse_rms(target, result, stride, width, epsilon, lanes, STRIP)
        with loop(0, stride, lanes) as index:
            scaled = result.load(index, lanes) * factor
            result.store(index, target.fma(scaled, weight.load(index, lanes), bias.load(index, lanes)))


def standardise(
    worker: Worker, x: Floats, middle: Floats, spread: Floats, out: Floats, rows: Count, stride: Int
) -> None:
    lanes = worker.target.lanes
    with worker.tiles(rows) as row, loop(0, stride, lanes) as index:
        centred = x.load(row * stride + index, lanes) - middle.load(index, lanes)
        out.store(row * stride + index, centred * spread.load(index, lanes))


def merge_patches(
    worker: Worker, x: Floats, out: Floats, squares: Int, across: Int, side: Int, width: Int, *, average: bool
) -> None:
    """`across` squares lie along the top of the image, with `side` patches along each of theirs."""
    stride, out_stride = (
        (size + STRIP - 1) // STRIP * STRIP for size in (width, width if average else width * side * side)
    )
    with worker.tiles(squares) as square:
        result = out.at(square * out_stride)
        with loop(0, out_stride) as index:
            result.store(index, const(0, F32))
        with loop(0, side * side) as part:
            y, x_ = square // across * side + part // side, square % across * side + part % side
            patch = x.at((y * across * side + x_) * stride)
            with loop(0, width) as index:
                if average:
                    result.store(index, result.load(index) + patch.load(index) / (side * side).to(F32))
                else:
                    result.store(part * width + index, patch.load(index))
