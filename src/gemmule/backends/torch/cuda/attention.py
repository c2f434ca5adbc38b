"""Paged attention for CUDA, in Triton. Its launches depend on the number of rows alone, so a graph can replay them."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from gemmule.backends.inputs import AttentionMetadata
from gemmule.backends.torch.attention import LayerCache
from gemmule.backends.torch.cuda import OPTIONS
from gemmule.backends.torch.options import TensorOptions
from gemmule.core.step import PAGE_TOKENS
from gemmule.spec import AttentionSpec

TILE_ROWS = 32
# A lone row's keys are shared among several programs, or most of the GPU would idle.
BUSY_PROGRAMS, FEWEST_SPLITS, MOST_SPLITS = 256, 2, 64
JOINED_DIMENSIONS = 64
# Float32 has no tensor cores, so a product's operands lie whole in shared memory and registers. A page of heads of 512
# would need 96 KB, and Turing has 64. A program thus takes a few keys at a time, and a few of their dimensions.
FLOAT32_TOKENS, FLOAT32_DEPTH = 16, 32


@triton.jit(do_not_specialize=["row_count", "head_stride", "heads", "group", "splits"])
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    tables: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    row_count: tl.tensor,
    head_stride: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
    lanes: tl.constexpr,
    page_tokens: tl.constexpr,
    block_tokens: tl.constexpr,
    depth: tl.constexpr,
    splits: tl.tensor,
    is_split: tl.constexpr,
) -> None:
    """A lane is one head of one row. The lanes of a program share a K/V head, and read each page once.

    A tile may have no rows.
    """
    tile, kv_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    first_row, rows_here = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)
    lane = part // splits * lanes + tl.arange(0, lanes)
    is_used = lane < rows_here * group
    row, head = first_row + tl.where(is_used, lane // group, 0), kv_head * group + lane % group
    start, stop = tl.load(columns + row).to(tl.int32), tl.load(columns + row_count + row).to(tl.int32)
    table = tables + tl.load(columns + 2 * row_count + first_row)
    dimension, token = tl.arange(0, width), tl.arange(0, block_tokens)
    is_inside = dimension[None, :] < size
    first_block = tl.min(start) // block_tokens
    end_block = tl.cdiv(tl.max(tl.where(is_used, stop, 0)), block_tokens)
    share = tl.cdiv(tl.maximum(end_block - first_block, 0), splits)
    first_block += part % splits * share

    queries += (row * heads + head)[:, None] * size
    if depth == width:
        query = tl.load(queries + dimension[None, :], is_inside, 0.0).to(keys.dtype.element_ty)
    top, total = tl.full([lanes], -1e30, tl.float32), tl.zeros([lanes], tl.float32)
    sums = tl.zeros([lanes, width], tl.float32)
    for block in range(first_block, tl.minimum(end_block, first_block + share)):
        page, offset = block * block_tokens // page_tokens, block * block_tokens % page_tokens
        slots = kv_head.to(tl.int64) * head_stride + tl.load(table + page) * page_tokens + offset + token
        at, position = slots[:, None] * size + dimension[None, :], (block * block_tokens + token)[None, :]
        if depth == width:
            scores = tl.dot(query, tl.trans(tl.load(keys + at, is_inside, 0.0)), input_precision="ieee")
        else:
            scores = tl.zeros([lanes, block_tokens], tl.float32)
            for first in range(0, size, depth):
                piece = first + tl.arange(0, depth)[None, :]
                key = tl.load(keys + slots[:, None] * size + piece, piece < size, 0.0)
                own = tl.load(queries + piece, piece < size, 0.0).to(key.dtype)
                scores = tl.dot(own, tl.trans(key), scores, input_precision="ieee")
        scores *= scale
        if cap != 0:
            scores = cap * libdevice.tanh(scores / cap)
        scores = tl.where((position >= start[:, None]) & (position < stop[:, None]), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        fade, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        value = tl.load(values + at, is_inside, 0.0)
        sums = tl.dot(weights.to(value.dtype), value, sums * fade[:, None], input_precision="ieee")
        top, total = new_top, total * fade + tl.sum(weights, 1)

    at = ((tile if is_split else row) * heads + head) * splits + part % splits
    total = tl.maximum(total, 1e-30)  # a split may hold no keys
    tl.store(out + at[:, None] * size + dimension[None, :], sums / total[:, None], is_used[:, None] & is_inside)
    if is_split:
        tl.store(log_totals + at, top + tl.log(total), is_used)


@triton.jit(do_not_specialize=["heads", "splits"])
def _join(
    parts: tl.tensor,
    log_totals: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    size: tl.constexpr,
    width: tl.constexpr,
    most_splits: tl.constexpr,
) -> None:
    tile, head, split = tl.program_id(0), tl.program_id(1), tl.arange(0, most_splits)
    dimension, at = tl.program_id(2) * width + tl.arange(0, width), (tile * heads + head) * splits + split
    row, rows_here = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1)  # one, or none
    is_inside, is_part = dimension < size * rows_here, split < splits * rows_here
    logs = tl.load(log_totals + at, is_part, -2e30)
    results = tl.load(parts + at[:, None] * size + dimension[None, :], is_part[:, None] & is_inside[None, :], 0.0)
    weights = tl.exp(logs - tl.max(logs))
    joined = tl.sum(results * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (row * heads + head) * size + dimension, joined, is_inside)


def tiles_of(metadata: AttentionMetadata, options: TensorOptions) -> tuple[torch.Tensor, torch.Tensor]:
    lone, tall = metadata.tiles(TILE_ROWS)
    return options.put(lone), options.put(tall)


def attend(
    columns: torch.Tensor,
    tables: torch.Tensor,
    tiles: tuple[torch.Tensor, torch.Tensor],
    query: torch.Tensor,
    cache: LayerCache,
    spec: AttentionSpec,
) -> torch.Tensor:
    """From and to [row, head, dimension]. The result has the cache's type, which the next matmul takes."""
    lone, tall = tiles
    query = query.contiguous()
    group = spec.heads // spec.kv_heads
    out = torch.empty_like(query, dtype=cache.keys.dtype)
    width = max(16, triton.next_power_of_2(spec.head_size))
    row_bytes = width * cache.keys.element_size()
    is_float32 = cache.keys.dtype == torch.float32

    def launch(these: torch.Tensor, rows: int, lanes: int, splits: int, *results: torch.Tensor) -> None:
        _attend[len(these), spec.kv_heads, triton.cdiv(rows * group, lanes) * splits](
            *(query, cache.keys, cache.values, columns, tables, these, *results),
            *(len(query), cache.keys.shape[1] * PAGE_TOKENS, float(spec.scale), float(spec.soft_cap or 0)),
            *(spec.heads, group, spec.head_size, width),
            lanes=lanes,
            page_tokens=PAGE_TOKENS,
            block_tokens=FLOAT32_TOKENS if is_float32 else PAGE_TOKENS,
            depth=min(FLOAT32_DEPTH, width) if is_float32 else width,
            splits=splits,
            is_split=splits > 1,
            num_stages=2 if row_bytes <= 512 else 1,  # within the shared memory of consumer cards
            **OPTIONS,
        )

    if len(tall):
        launch(tall, TILE_ROWS, 64 if row_bytes <= 512 else 16, 1, out, out)
    if len(lone):
        splits = min(max(BUSY_PROGRAMS // (len(lone) * spec.kv_heads), FEWEST_SPLITS), MOST_SPLITS)
        parts = query.new_empty((len(lone), spec.heads, splits, spec.head_size), dtype=torch.float32)
        log_totals = parts.new_empty(parts.shape[:-1])
        launch(lone, 1, 16, splits, parts, log_totals)
        _join[len(lone), spec.heads, triton.cdiv(spec.head_size, JOINED_DIMENSIONS)](
            *(parts, log_totals, lone, out, spec.heads, splits, spec.head_size, JOINED_DIMENSIONS, MOST_SPLITS),
            **OPTIONS,
        )
    return out
