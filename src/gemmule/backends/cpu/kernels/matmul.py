"""Matrix multiplication: out[token] = x[token] · matrixᵀ · scale + bias.

A tile is one band of the matrix against one batch of tokens. Every output adds up its strips from left to right, so it
does not depend on the other tokens or on the threads.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gemmule.backends.cpu.kernels.activations import BATCH_TOKENS, SCALE_FIELD, SUM_FIELDS, Record
from gemmule.backends.cpu.kernels.float_tile import accumulate
from gemmule.backends.cpu.kernels.kernel import CACHE_LINE, Bytes, Count, Float, Floats, Int, Worker
from gemmule.backends.cpu.kernels.layouts import BAND, STRIP, FloatLayout, Group, IntegerLayout, Layout, Panel
from gemmule.backends.cpu.lang import F32, I32, Buffer, Index, Vec, const, either, loop, minimum
from gemmule.backends.cpu.targets import Target
from gemmule.backends.cpu.targets.generic import ByteDot

SIGN_BITS = -0x7F7F7F80  # of four bytes
PREFETCH_BYTES = 4096
FLOAT_STRIPS = 8  # the piece of a band that all tokens use while it is in cache


@dataclass(frozen=True)
class _Tile:
    band: Buffer
    first_token: Vec
    tokens: Vec
    sums: Buffer  # [token, 32]


@contextmanager
def _tiles(
    worker: Worker, matrix: Buffer, bias: Buffer, out: Buffer, tokens: Vec, bands: Vec, band_bytes: Vec, scale: Vec
) -> Iterator[_Tile]:
    """Clear each tile's sums, and write them out, scaled and with the bias, when the body has added the products."""
    lanes = worker.target.lanes
    sums = worker.scratch(F32, BATCH_TOKENS * BAND)
    with worker.tiles((tokens + BATCH_TOKENS - 1) // BATCH_TOKENS * bands) as tile:
        band, first = tile % bands, tile // bands * BATCH_TOKENS
        count = minimum(tokens - first, BATCH_TOKENS)
        with loop(0, count) as token:
            for row in range(0, BAND, lanes):
                sums.store(token * BAND + row, const(0, F32, lanes))
        yield _Tile(matrix.at(band * band_bytes), first, count, sums)
        with loop(0, count) as token:
            for row in range(0, BAND, lanes):
                total = sums.load(token * BAND + row, lanes) * scale + bias.load(band * BAND + row, lanes)
                out.store(((first + token) * bands + band) * BAND + row, total)


def integer_matmul(
    worker: Worker,
    records: Bytes,
    matrix: Bytes,
    bias: Floats,
    out: Floats,
    tokens: Count,
    bands: Int,
    strips: Int,
    scale: Float,
    *,
    layout: IntegerLayout,
) -> None:
    """A strip is unpacked into registers once, and every token of the batch then runs past it."""
    target, record_size = worker.target, Record.of(worker.target, layout).size
    panels = target.registers // 16  # a panel's codes take eight registers
    together = 4 if target.wide_byte_dot else 1  # tokens interleaved, to hide the latency of a chain of dot products

    with _tiles(worker, matrix, bias, out, tokens, bands, strips * layout.strip_bytes, scale) as tile:
        batch = records.at(tile.first_token * strips * record_size)

        def unpack(strip: Vec, row: Index) -> list[list[Group]]:
            return [layout.groups(target, tile.band, strip, row + panel * target.lanes) for panel in range(panels)]

        with either(tile.tokens.equals(1)) as (one_token, many_tokens):
            with one_token, loop(0, strips) as strip:
                with loop(0, BAND, panels * target.lanes) as row:
                    _prefetch_ahead(target, layout, tile.band, strip, row, panels)
                    record = batch.at(strip * record_size)
                    _add_strip(target, layout, unpack(strip, row), [record], [tile.sums.at(row)])
            with many_tokens, loop(0, strips) as strip:
                strip_records = batch.at(strip * tile.tokens * record_size)
                with loop(0, BAND, panels * target.lanes) as row:
                    _prefetch_ahead(target, layout, tile.band, strip, row, panels)
                    unpacked = unpack(strip, row)
                    start = const(0)
                    for count in sorted({together, 1}, reverse=True):
                        stop = tile.tokens // count * count
                        with loop(start, stop, count) as token:
                            some_records = [strip_records.at((token + i) * record_size) for i in range(count)]
                            some_sums = [tile.sums.at((token + i) * BAND + row) for i in range(count)]
                            _add_strip(target, layout, unpacked, some_records, some_sums)
                        start = stop


def _prefetch_ahead(target: Target, layout: Layout, band: Buffer, strip: Vec, row: Vec, panels: int) -> None:
    """Ask for as many bytes as these panels consume, further along the band."""
    row_bytes = layout.strip_bytes / BAND
    start = band.at(strip * layout.strip_bytes + row * layout.strip_bytes // BAND)
    ahead = PREFETCH_BYTES + (layout.strips - 1) * layout.strip_bytes
    for offset in range(0, int(row_bytes * panels * target.lanes), CACHE_LINE):
        start.prefetch(ahead + offset)


def _add_strip(
    target: Target, layout: IntegerLayout, panels: list[list[Group]], records: list[Buffer], sums: list[Buffer]
) -> None:
    """For each token's record and sums, add one strip of some neighbouring panels."""
    lanes, zero = target.lanes, Record.of(target, layout).zero
    pairs = [(token, panel) for token in range(len(records)) for panel in range(len(panels))]
    totals = {(token, panel): sums[token].load(panel * lanes, lanes) for token, panel in pairs}
    for index, groups in enumerate(zip(*panels, strict=True)):
        words = len(groups[0].codes)
        starts = [const(record.view(I32).load(SUM_FIELDS[index]) if zero else 0, I32, lanes) for record in records]
        dots = {pair: ByteDot(target, starts[pair[0]], layout.largest_code, layout.signed) for pair in pairs}
        for word in range(words):
            for token, record in enumerate(records):
                x = record.view(I32).load(index * words + word).splat(lanes)
                for panel, group in enumerate(groups):
                    codes = group.codes[word] ^ SIGN_BITS if layout.signed and zero else group.codes[word]
                    dots[token, panel].add(codes, x)
        for token, panel in pairs:
            group, fields, total = groups[panel], records[token].view(F32), totals[token, panel]
            if group.offset is not None:
                total = target.fma(group.offset, fields.load(SUM_FIELDS[index]), total)
            scale = group.scale * fields.load(SCALE_FIELD)
            totals[token, panel] = target.fma(dots[token, panel].total().to(F32), scale, total)
    for (token, panel), total in totals.items():
        sums[token].store(panel * lanes, total)


def float_matmul(
    worker: Worker,
    x: Floats,
    matrix: Bytes,
    bias: Floats,
    out: Floats,
    tokens: Count,
    bands: Int,
    strips: Int,
    scale: Float,
    *,
    layout: Layout,
) -> None:
    """Weights that take work to unpack are first expanded, a few strips at a time, for all tokens to share."""
    target = worker.target
    expanded = worker.scratch(F32, FLOAT_STRIPS * STRIP * BAND)
    with _tiles(worker, matrix, bias, out, tokens, bands, strips * layout.strip_bytes, scale) as tile:
        with loop(0, strips, FLOAT_STRIPS) as first:
            columns, piece = minimum(strips - first, FLOAT_STRIPS) * STRIP, tile.band.at(first * layout.strip_bytes)
            inputs = x.at((tile.first_token * strips + first) * STRIP)

            def multiply(weights: Callable[[Vec, int], Vec], rows: Index) -> None:
                def prefetch(column: Vec) -> None:
                    column_bytes = layout.strip_bytes // STRIP
                    for offset in range(0, column_bytes, CACHE_LINE):
                        piece.prefetch(column * column_bytes + PREFETCH_BYTES + offset)

                accumulate(target, tile.sums, BAND, inputs, strips * STRIP, const(rows), columns, weights, prefetch)

            def in_place(column: Vec, row: int) -> Vec:
                assert isinstance(layout, FloatLayout)
                return layout.column(Panel(target, piece, row), column)

            def from_expanded(column: Vec, row: int) -> Vec:
                return expanded.load(column * BAND + row, target.lanes)

            if isinstance(layout, IntegerLayout):
                with loop(0, columns // STRIP) as strip, loop(0, BAND, target.lanes) as row:
                    for index, values in enumerate(layout.columns(target, piece, strip, row)):
                        expanded.store((strip * STRIP + index) * BAND + row, values)
                multiply(from_expanded, tile.tokens)
            elif layout.name != "sfp":
                multiply(in_place, tile.tokens)
            else:
                with either(tile.tokens.equals(1)) as (one_token, many_tokens):
                    with one_token:
                        multiply(in_place, 1)
                    with many_tokens:
                        with loop(0, columns) as column:
                            for lane in range(0, BAND, target.lanes):
                                expanded.store(column * BAND + lane, in_place(column, lane))
                        multiply(from_expanded, tile.tokens)
