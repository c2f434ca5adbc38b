"""The product of a packed matrix with a few tokens, without tensor cores. Decoding spends most of its time here."""

import torch
import triton
import triton.language as tl

from gemmule.backends.torch.cuda import OPTIONS
from gemmule.backends.torch.cuda.unpacking import SUM_UNIT, by_lane, described, lane_fields
from gemmule.backends.torch.packed import PackedMatrix

TILE_ROWS = 4
MANY_ROWS = 8192  # with so many, one warp for each tile keeps a large GPU busy, and its sums need no shared memory


def _tile(rows: int, columns: int) -> tuple[int, int]:
    """A program's rows, and its threads."""
    if rows >= MANY_ROWS:
        return 2 * TILE_ROWS, 32
    return min(TILE_ROWS, 1 << rows.bit_length() - 1), 128 if columns >= 4096 else 64 if columns > 512 else 32


@triton.jit
def _taken(integers: tl.tensor, index: tl.constexpr) -> tl.tensor:
    """integers[:, :, index]. While one thread has all of that axis, it compiles to nothing."""
    return tl.sum(tl.where(tl.arange(0, integers.shape[2])[None, None, :] == index, integers, 0), 2)


@triton.jit
def _add_code(
    sums: tl.tensor, words: tl.tensor, first_bit: tl.constexpr, bits: tl.constexpr, x: tl.tensor
) -> tl.tensor:
    """Adds x · code · SUM_UNIT."""
    shift: tl.constexpr = 8 if first_bit % 32 >= 24 else 0
    place: tl.constexpr = first_bit % 32 - shift
    code = (words >> first_bit // 32 * 32).to(tl.uint32) >> shift & (1 << bits) - 1 << place
    return tl.fma(code.to(tl.float32, bitcast=True), x * (SUM_UNIT * 2.0 ** (149 - place)), sums)


@triton.jit
def _words(plane: tl.tensor, at: tl.tensor, is_inside: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """The plane, read as words of so many bits."""
    word: tl.constexpr = tl.uint8 if bits == 8 else tl.uint16 if bits == 16 else tl.uint32 if bits == 32 else tl.uint64
    return tl.load(plane.to(tl.pointer_type(word)) + at, is_inside, 0)


@triton.jit(do_not_specialize=["tokens", "rows"])
def _vector_product(
    x: tl.tensor,
    owners: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    planes: tl.tuple,
    table: tl.tensor,
    columns: tl.constexpr,
    block: tl.constexpr,
    group: tl.constexpr,
    zero: tl.constexpr,
    tile_rows: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """In each step, a thread takes one or two octets of each of the tile's rows, which share a scale.

    Neighbouring programs take the same rows for different tokens, so all but one find them in the cache.
    """
    token = (tl.program_id(1) * tokens + tl.program_id(0) % tokens).to(tl.int64)
    # The last tile moves back to end with the matrix, so that a thread's rows lie at fixed distances.
    first = tl.minimum(tl.program_id(0) // tokens * tile_rows, rows - tile_rows)
    stored = first.to(tl.int64)
    if owners is not None:
        stored += tl.load(owners + tl.program_id(1)) * rows

    bits: tl.constexpr = planes.low.dtype.element_ty.primitive_bitwidth // 8
    high_bits: tl.constexpr = 0 if planes.high is None else planes.high.dtype.element_ty.primitive_bitwidth // 8
    span: tl.constexpr = 2 if bits <= 4 else 1
    steps: tl.constexpr = (columns // (8 * span) + lanes - 1) // lanes
    unroll: tl.constexpr = 3 if steps > 3 else steps  # in Triton 3.4, min gives no constant
    piece: tl.constexpr = 128 // x.dtype.element_ty.primitive_bitwidth  # of the inputs, in one load
    row, sums = stored + tl.arange(0, tile_rows), tl.full([tile_rows, lanes], 0.0, tl.float32)
    # Unrolling keeps many loads under way at once. Unrolled in full, a long row would need too many registers.
    for start in tl.range(0, columns // (8 * span), lanes, loop_unroll_factor=unroll):
        lane = start + tl.arange(0, lanes)
        is_inside, at = (lane < columns // (8 * span))[None, :], by_lane(row, columns // (8 * span), lane)
        low = _words(planes.low, at, is_inside, 8 * span * bits)
        if planes.high is not None:
            high = _words(planes.high, at, is_inside, 8 * span * high_bits)
        scales, offsets = lane_fields(planes, row, lane * span, columns, block, group)
        products, total = tl.full([tile_rows, lanes], 0.0, tl.float32), tl.full([1, lanes], 0.0, tl.float32)
        for column in tl.static_range(8 * span):
            if column % piece == 0:
                at_input = token * columns + lane[None, :, None] * (8 * span) + column + tl.arange(0, piece)
                inputs = tl.load(x + at_input, is_inside[:, :, None], 0.0).to(tl.float32).to(tl.int32, bitcast=True)
            own = _taken(inputs, column % piece).to(tl.float32, bitcast=True)
            total += own
            if table is not None:
                products = tl.fma(tl.load(table + (low >> 4 * column & 15).to(tl.int32)), own * SUM_UNIT, products)
            else:
                products = _add_code(products, low, column * bits, bits, own)
            if planes.high is not None:
                products = _add_code(products, high, column * high_bits, high_bits, own * (1 << bits))
        total *= SUM_UNIT
        sums += (products - zero * total if zero else products) * scales
        if planes.offsets is not None:
            sums += total * offsets
    tl.store(out + token * rows + first + tl.arange(0, tile_rows), tl.sum(sums, 1) * (1 / SUM_UNIT))


def products(x: torch.Tensor, matrix: PackedMatrix, rows: int, owners: torch.Tensor | None) -> torch.Tensor:
    """From [batch, token, column] to [batch, token, row]. `owners` picks each batch's run of `rows` rows."""
    batch, tokens, columns = x.shape
    out, (tile_rows, lanes) = x.new_empty((batch, tokens, rows), dtype=torch.float32), _tile(rows, columns)
    _vector_product[triton.cdiv(rows, tile_rows) * tokens, batch](
        *(x.contiguous(), owners, out, tokens, rows, *described(matrix), tile_rows, lanes),
        num_warps=lanes // 32,
        **OPTIONS,
    )
    return out
