"""The kernels of the output head's screen. `backends/cpu/screen.py` has the bound that they serve."""

from enum import IntEnum

from gemmule.backends.cpu.kernels import maths
from gemmule.backends.cpu.kernels.activations import Place, Record, Rounding
from gemmule.backends.cpu.kernels.kernel import Bytes, Count, Float, Floats, Int, Ints, Worker
from gemmule.backends.cpu.kernels.layouts import BAND, STRIP, Layout
from gemmule.backends.cpu.kernels.matmul import prefetch_ahead
from gemmule.backends.cpu.kernels.packing import ENCODERS, encode_q5_0, store_fields
from gemmule.backends.cpu.lang import F32, I32, Buffer, Var, Vec, const, loop, maximum, minimum

INPUT_ERROR = 0.008  # the usual length of what int8 rounding takes from a vector, as a share of its own
BANDS_PER_TILE = 256


class Square(IntEnum):
    """The squared lengths that are kept for each row."""

    WEIGHTS = 0
    STRETCHED = 1
    ERROR = 2
    SIZE = 3


class Term(IntEnum):
    """The numbers that are kept for each token."""

    CENTRE = 0  # its product with the mean row
    LENGTH = 1
    REACH = 2  # what a row's radius is multiplied by
    SIZE = 3


def _hadamard(values: list[Vec], within_lanes: bool) -> list[Vec]:
    """The Walsh-Hadamard transform, unscaled, across these vectors, and across their lanes too if asked."""
    lanes = values[0].lanes
    for distance in (1 << bit for bit in range(lanes.bit_length() - 1) if within_lanes):
        signs = const([-1 if lane & distance else 1 for lane in range(lanes)], I32).to(F32)
        values = [value.shuffle([lane ^ distance for lane in range(lanes)]) + value * signs for value in values]
    for distance in (1 << bit for bit in range(len(values).bit_length() - 1)):
        values = [
            values[index ^ distance] - value if index & distance else values[index ^ distance] + value
            for index, value in enumerate(values)
        ]
    return values


def copy_coarsely(
    worker: Worker,
    head: Bytes,
    centre: Floats,
    stretch: Floats,
    screen: Bytes,
    squares: Floats,
    bands: Int,
    strips: Int,
    scale: Float,
    *,
    old: Layout,
    new: Layout,
) -> None:
    """screen = (head · scale - centre) · stretch, mixed and rounded. `squares` is [band, Square, row], from zeros."""
    target = worker.target
    encode = encode_q5_0 if new.name == "q5_0" else ENCODERS[new.name]
    lanes = target.lanes
    # Columns wait in scratch memory. Spilled to the stack, they would need a stack probe on Windows.
    exact, coarse = (worker.scratch(F32, STRIP * lanes) for _ in range(2))

    def put(buffer: Buffer, columns: list[Vec]) -> None:
        for index, column in enumerate(columns):
            buffer.store(index * lanes, column)

    def get(buffer: Buffer) -> list[Vec]:
        return [buffer.load(index * lanes, lanes) for index in range(STRIP)]

    with worker.tiles(bands) as band, loop(0, strips) as strip, loop(0, BAND, lanes) as row:
        source = head.at(band * strips * old.strip_bytes)
        copy = screen.at(band * strips * new.strip_bytes)
        sums = squares.at(band * (Square.SIZE * BAND) + row)
        totals = [Var(sums.load(square * BAND, lanes)) for square in range(Square.SIZE)]

        def add_square(square: Square, x: Vec) -> None:
            totals[square].value = target.fma(x, x, totals[square].value)

        prefetch_ahead(old, source, strip, row, lanes)
        put(exact, old.columns(target, source, strip, row))
        with loop(0, STRIP) as index:
            weights = exact.load(index * lanes, lanes) * scale
            add_square(Square.WEIGHTS, weights)
            column = strip * STRIP + index
            exact.store(index * lanes, (weights - centre.load(column)) * stretch.load(column))
        for size, step in ((8, 1), (4, 8)):  # a transform of 32 is one of 8, and then one of 4
            with loop(0, STRIP // size) as group:
                places = [(group * (size if step == 1 else 1) + index * step) * lanes for index in range(size)]
                mixed = _hadamard([exact.load(place, lanes) for place in places], within_lanes=False)
                for place, values in zip(places, mixed, strict=True):
                    exact.store(place, values)
        store_fields(copy.at(strip * new.strip_bytes), row, encode(target, get(exact)))
        put(coarse, new.columns(target, copy, strip, row))
        with loop(0, STRIP * lanes, lanes) as place:
            add_square(Square.STRETCHED, exact.load(place, lanes))
            add_square(Square.ERROR, exact.load(place, lanes) - coarse.load(place, lanes))
        for square, total in enumerate(totals):
            sums.store(square * BAND, total.value)


def shrink_input(
    worker: Worker,
    x: Floats,
    centre: Floats,
    stretch: Floats,
    out: Bytes,
    terms: Floats,
    tokens: Count,
    strips: Int,
    *,
    seen_as: Rounding | None,
    rounding: Record,
) -> None:
    """out = x / stretch, mixed and rounded. x is taken as the head's own matmul sees it."""
    lanes = worker.target.lanes
    with worker.tiles(tokens) as token:
        product, length, kept, lost = (Var(const(0, F32, lanes)) for _ in range(4))
        with loop(0, strips) as strip:
            columns = [strip * STRIP + lane for lane in range(0, STRIP, lanes)]
            values = [x.load(token * strips * STRIP + column, lanes) for column in columns]
            if seen_as:
                values = seen_as.rounded(values)
            shrunk = [value / stretch.load(column, lanes) for value, column in zip(values, columns, strict=True)]
            shrunk = [value / STRIP for value in _hadamard(shrunk, within_lanes=True)]
            rounding.store(out, Place(token, tokens, strip, strips), shrunk)
            for column, value, exact, rounded in zip(columns, values, shrunk, rounding.rounded(shrunk), strict=True):
                product.value += value * centre.load(column, lanes)
                length.value += value * value
                kept.value += rounded * rounded
                lost.value += (exact - rounded) * (exact - rounded)
        own = terms.at(token * Term.SIZE.value)
        own.store(Term.CENTRE.value, product.value.sum())
        own.store(Term.LENGTH.value, length.value.sum().sqrt())
        reach = maximum(kept.value.sum().sqrt(), lost.value.sum().sqrt() / INPUT_ERROR)
        own.store(Term.REACH.value, reach + 1e-12)  # squares of less than this would vanish


def ceilings(
    worker: Worker, estimates: Floats, radii: Floats, terms: Floats, out: Floats, tokens: Count, bands: Int
) -> None:
    """For each token and band, the largest estimate + radius · reach of its rows."""
    lanes = worker.target.lanes
    with worker.tiles((bands + BANDS_PER_TILE - 1) // BANDS_PER_TILE) as tile, loop(0, tokens) as token:
        reach = terms.load(token * Term.SIZE.value + Term.REACH.value)
        with loop(tile * BANDS_PER_TILE, minimum(tile * BANDS_PER_TILE + BANDS_PER_TILE, bands)) as band:
            first, *others = (
                estimates.load((token * bands + band) * BAND + row, lanes)
                + radii.load(band * BAND + row, lanes) * reach
                for row in range(0, BAND, lanes)
            )
            for other in others:
                first = maximum(first, other)
            out.store(token * bands + band, first.reduce(maximum))


def soft_cap_picked(
    worker: Worker, x: Floats, picks: Ints, pick_count: Count, tokens: Count, bands: Int, cap: Float
) -> None:
    """In place."""
    lanes = worker.target.lanes
    with worker.tiles((pick_count + BANDS_PER_TILE - 1) // BANDS_PER_TILE) as tile, loop(0, tokens) as token:
        with loop(tile * BANDS_PER_TILE, minimum(tile * BANDS_PER_TILE + BANDS_PER_TILE, pick_count)) as pick:
            band = x.at((token * bands + picks.index(pick)) * BAND)
            with loop(0, BAND, lanes) as row:
                band.store(row, maths.soft_cap(worker.target, band.load(row, lanes), cap))
