"""Reading a packed matrix's planes in Triton, for every kernel that takes one.

GPUs convert and shift integers slowly. But read as a float32, a number below 2²⁴ is that number times 2⁻¹⁴⁹, and they
multiply such subnormals at full speed. So a code needs only a mask, if what it is multiplied by is scaled to match.
"""

import torch
import triton
import triton.language as tl

from gemmule.backends.torch.cuda import OPTIONS
from gemmule.backends.torch.packed import OCTET, PackedMatrix

EXPANDING_TILE = (4, 128)  # rows and octets
# 2¹⁴⁹ is no float32, so products stay this much too small until they are stored. It suits inputs from 1e-12 to 1e11.
SUM_UNIT = tl.constexpr(2.0**-59)


def described(matrix: PackedMatrix) -> tuple[object, ...]:
    """As a kernel takes it."""
    layout = matrix.layout
    return matrix.planes, matrix.table, matrix.shape[1], layout.block, layout.group, layout.zero


@triton.jit
def _small_float(integers: tl.tensor) -> tl.tensor:
    """GPUs convert bytes slowly, so they are added to the bits of 1.5 · 2²³."""
    return (integers.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0


@triton.jit
def by_lane(row: tl.tensor, width: tl.constexpr, column: tl.tensor) -> tl.tensor:
    """The places [row, column] in a plane, marked so that each thread loads one column.

    Loads in any other layout would go through shared memory, and Triton's own choice differs between its versions.
    """
    return tl.max_contiguous(tl.multiple_of(row[:, None] * width + column[None, :], [1, 1]), [1, 2])


@triton.jit
def fields(
    planes: tl.tuple, block_at: tl.tensor, group_at: tl.tensor, is_inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The scales and offsets of some groups. Outside, both are zero."""
    scales = tl.load(planes.scales + block_at, is_inside, 0.0).to(tl.float32)
    offsets = tl.full(scales.shape, 0.0, tl.float32)
    if planes.offsets is not None:
        offsets = tl.load(planes.offsets + block_at, is_inside, 0.0).to(tl.float32)
    if planes.factors is not None:
        factors = tl.load(planes.factors + group_at, is_inside, 0).to(tl.int32)
        if planes.offset_factors is not None:
            offsets *= _small_float(tl.load(planes.offset_factors + group_at, is_inside, 0))
        elif planes.offsets is not None:
            offsets *= _small_float(factors >> 4 & 15)
            factors &= 15
        scales *= _small_float(factors)
    return scales, offsets


@triton.jit
def lane_fields(
    planes: tl.tuple, row: tl.tensor, octet: tl.tensor, columns: tl.constexpr, block: tl.constexpr, group: tl.constexpr
) -> tl.tuple:
    """`fields` [row, octet], with a thread for each octet."""
    block_at = by_lane(row, columns // block, octet // (block // 8))
    group_at = by_lane(row, columns // group, octet // (group // 8))
    return fields(planes, block_at, group_at, octet[None, :] < columns // 8)


@triton.jit
def small_weights(
    planes: tl.tuple,
    table: tl.tensor,
    at: tl.tensor,
    is_inside: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    pair: tl.tensor,
    zero: tl.constexpr,
) -> tl.tensor:
    """The weights [row, column] of the octets `at`, times SUM_UNIT. `pair` counts the four pairs of an octet."""
    bits: tl.constexpr = planes.low.dtype.element_ty.primitive_bitwidth // 8
    low = (tl.load(planes.low + at, is_inside, 0)[:, :, None] >> 2 * bits * pair).to(tl.int32)
    first, second = low & (1 << bits) - 1, low & (1 << bits) - 1 << bits
    if planes.high is not None:
        high_bits: tl.constexpr = planes.high.dtype.element_ty.primitive_bitwidth // 8
        high = tl.load(planes.high + at, is_inside, 0).to(tl.int32)[:, :, None] << 16 >> 2 * high_bits * pair
        first |= high >> 16 - bits & (1 << high_bits) - 1 << bits
        second |= high >> 16 + high_bits - 2 * bits & (1 << high_bits) - 1 << 2 * bits
    scales, offsets = scales[:, :, None], ((offsets - zero * scales) * SUM_UNIT)[:, :, None]
    if table is not None:
        first, second = tl.load(table + first), tl.load(table + (second >> bits))
        weights = tl.join(first * (scales * SUM_UNIT), second * (scales * SUM_UNIT))
    else:
        first = first.to(tl.float32, bitcast=True) * (scales * (SUM_UNIT * 2.0**149)) + offsets
        second = second.to(tl.float32, bitcast=True) * (scales * (SUM_UNIT * 2.0 ** (149 - bits))) + offsets
        weights = tl.join(first, second)
    return tl.reshape(weights, [at.shape[0], at.shape[1] * 8])


@triton.jit(do_not_specialize=["rows"])
def _expand(
    ids: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    planes: tl.tuple,
    table: tl.tensor,
    columns: tl.constexpr,
    block: tl.constexpr,
    group: tl.constexpr,
    zero: tl.constexpr,
    tile_rows: tl.constexpr,
    octets: tl.constexpr,
) -> None:
    row, octet = (
        tl.program_id(0) * tile_rows + tl.arange(0, tile_rows),
        tl.program_id(1) * octets + tl.arange(0, octets),
    )
    stored_row = tl.minimum(row, rows - 1)
    if ids is not None:
        stored_row = tl.load(ids + stored_row)
    stored_row = stored_row.to(tl.int64)
    at, is_inside = by_lane(stored_row, columns // 8, octet), octet[None, :] < columns // 8
    scales, offsets = lane_fields(planes, stored_row, octet, columns, block, group)
    weights = small_weights(planes, table, at, is_inside, scales, offsets, tl.arange(0, 4)[None, None, :], zero)
    column = tl.program_id(1) * octets * 8 + tl.arange(0, octets * 8)[None, :]
    at = row.to(tl.int64)[:, None] * columns + column
    tl.store(out + at, weights * (1 / SUM_UNIT), (row < rows)[:, None] & (column < columns))


def expansion(matrix: PackedMatrix, ids: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    rows, columns = len(matrix if ids is None else ids), matrix.shape[1]
    out = matrix.planes.low.new_empty((rows, columns), dtype=dtype)
    grid = (triton.cdiv(rows, EXPANDING_TILE[0]), triton.cdiv(columns, OCTET * EXPANDING_TILE[1]))
    _expand[grid](ids, out, rows, *described(matrix), *EXPANDING_TILE, **OPTIONS)
    return out
