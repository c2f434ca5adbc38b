"""The product of a packed matrix with many tokens, on tensor cores."""

import torch
import triton
import triton.language as tl

from gemmule.backends.torch.cuda import OPTIONS
from gemmule.backends.torch.cuda.unpacking import SUM_UNIT, described, fields, small_weights
from gemmule.backends.torch.packed import OCTET, PackedMatrix

TILE_ROWS = 64
STEP_BYTES = 256  # of a token's inputs. That keeps a tile within the shared memory of consumer cards
BUSY_PROGRAMS = 512  # with fewer, some of a large GPU would idle


@triton.jit
def _repeated(x: tl.tensor, count: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.broadcast_to(x[:, :, None], [x.shape[0], x.shape[1], count]), [x.shape[0], x.shape[1] * count])


@triton.jit(do_not_specialize=["tokens", "share"])
def _tiled_product(
    x: tl.tensor,
    owners: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    share: tl.tensor,
    planes: tl.tuple,
    table: tl.tensor,
    columns: tl.constexpr,
    block: tl.constexpr,
    group: tl.constexpr,
    zero: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_rows: tl.constexpr,
    octets: tl.constexpr,
) -> None:
    """`out` has a part for each `share` of steps along the columns."""
    batch, part, across = tl.program_id(2).to(tl.int64), tl.program_id(1), tl.cdiv(tokens, tile_tokens)
    tile, first = tl.program_id(0) % across, tl.program_id(0) // across * tile_rows
    row, token = first + tl.arange(0, tile_rows), tile * tile_tokens + tl.arange(0, tile_tokens)
    stored = tl.minimum(row, rows - 1).to(tl.int64)
    if owners is not None:
        stored += tl.load(owners + batch) * rows
    steps: tl.constexpr = (columns // 8 + octets - 1) // octets
    run: tl.constexpr = group // 8 if group < 8 * octets else octets  # the octets of a step that share a scale
    x += (batch * tokens + tl.minimum(token, tokens - 1))[None, :] * columns
    # Triton unpacks in the registers that tensor cores read, but only if all operands come from loads or constants.
    # So the pairs' numbers pass through a load that reads nothing.
    pair = tl.arange(0, 4)[None, None, :]
    pair = tl.load(out.to(tl.pointer_type(tl.int32)) + pair, pair + rows < 0, pair)
    sums = tl.full([tile_rows, tile_tokens], 0.0, tl.float32)
    for step in range(part * share, tl.minimum((part + 1) * share, steps)):
        octet = step * octets + tl.arange(0, octets)[None, :]
        own = (step * (octets // run) + tl.arange(0, octets // run)[None, :]) // (group // 8 // run)
        block_at = stored[:, None] * (columns // block) + own // (block // group)
        scales, offsets = fields(planes, block_at, stored[:, None] * (columns // group) + own, own < columns // group)
        at, is_inside = stored[:, None] * (columns // 8) + octet, octet < columns // 8
        weights = small_weights(
            planes, table, at, is_inside, _repeated(scales, run), _repeated(offsets, run), pair, zero
        )
        column = step * octets * 8 + tl.arange(0, octets * 8)[:, None]
        inputs = tl.load(x + column, column < columns, 0.0)
        sums = tl.dot(weights.to(inputs.dtype), inputs, sums, input_precision="ieee")
    out += ((part * tl.num_programs(2) + batch) * tokens + tile * tile_tokens) * rows
    at_out = tl.arange(0, tile_tokens)[None, :] * rows + row[:, None]
    tl.store(out + at_out, sums * (1 / SUM_UNIT), (token < tokens)[None, :] & (row < rows)[:, None])


def products(x: torch.Tensor, matrix: PackedMatrix, rows: int, owners: torch.Tensor | None) -> torch.Tensor:
    """From [batch, token, column] to [batch, token, row]. `owners` picks each batch's run of `rows` rows."""
    batch, tokens, columns = x.shape
    x = x.to(matrix.dtype).contiguous()
    tile_tokens, octets = 16 if tokens <= 16 else 64, STEP_BYTES // (OCTET * x.element_size())
    programs = triton.cdiv(rows, TILE_ROWS) * triton.cdiv(tokens, tile_tokens)
    steps = triton.cdiv(columns, OCTET * octets)
    share = triton.cdiv(steps, max(1, BUSY_PROGRAMS // (programs * batch)))
    parts = x.new_empty((triton.cdiv(steps, share), batch, tokens, rows), dtype=torch.float32)
    _tiled_product[programs, len(parts), batch](
        *(x, owners, parts, tokens, rows, share, *described(matrix), tile_tokens, TILE_ROWS, octets),
        num_stages=3,
        **OPTIONS,
    )
    return parts.sum(0) if len(parts) > 1 else parts[0]
