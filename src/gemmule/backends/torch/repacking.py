"""From a file's blocks to the planes of a `PackedMatrix`. It loses nothing, and runs on the device."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from gemmule.backends.torch.options import TensorOptions
from gemmule.backends.torch.packed import OCTET, Layout, PackedMatrix, Planes, spread, squeezed
from gemmule.codecs.blocks import BLOCK_FORMATS, Fields
from gemmule.codecs.formats import NumberFormat
from gemmule.codecs.grouped import GroupedFormat
from gemmule.codecs.tensor import Tensor

FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_PLANE_BITS = {3: (2, 1), 5: (4, 1), 6: (4, 2), 7: (8, 0)}  # the low and high bits of codes that fill no one plane


class _Tensors:
    def planes(self, stored: torch.Tensor, bits: int, run: int) -> torch.Tensor:
        if run == 1:
            return spread(stored.contiguous(), bits)
        runs = stored.unflatten(1, (-1, run))
        return torch.stack([runs >> shift for shift in range(0, 8, bits)], 2).flatten(1) & (1 << bits) - 1

    def half(self, blocks: torch.Tensor, at: int) -> torch.Tensor:
        return blocks[:, at : at + 2].contiguous().view(torch.float16)

    def power_of_two(self, exponents: torch.Tensor) -> torch.Tensor:
        return (exponents.to(torch.int16) << 7).clamp(min=1 << 6).view(torch.bfloat16)

    def side_by_side(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return torch.cat([left, right], 1)


def _grouped(number_format: GroupedFormat, blocks: torch.Tensor) -> Fields:
    bits, start, groups = number_format.codes.bits, number_format.codes_start, number_format.groups
    fields = blocks[:, :start].contiguous().view(FLOATS[number_format.field.name])
    if 8 % bits:
        indices = torch.arange(OCTET, device=blocks.device)
        words = (blocks[:, start:].unflatten(1, (-1, bits)).long() << 8 * indices[:bits]).sum(-1, keepdim=True)
        codes = (words >> bits * indices & (1 << bits) - 1).to(torch.uint8).flatten(1)
    else:
        codes = _Tensors().planes(blocks[:, start:], bits, 1)
    return Fields(codes, fields[:, :groups], fields[:, groups:] if number_format.codes.has_offsets else None)


def _described(number_format: NumberFormat) -> tuple[Layout, Callable[[torch.Tensor], Fields]]:
    if not isinstance(number_format, GroupedFormat):
        known, block = BLOCK_FORMATS[number_format.name], number_format.block_values
        field = torch.bfloat16 if number_format.name == "mxfp4" else torch.float16
        factor_bits = 0 if block == known.group else 4 if number_format.name == "q2_k" else 8
        bits = _PLANE_BITS.get(known.bits, (known.bits, 0))
        layout = Layout(*bits, known.zero, known.table, block, known.group, field, known.has_offsets, factor_bits)
        return layout, partial(known.read, _Tensors())
    codes, size = number_format.codes, number_format.block_values // number_format.groups
    low, high = _PLANE_BITS.get(codes.bits, (codes.bits, 0))
    table = codes.table.values if codes.table else ()
    layout = Layout(low, high, codes.zero, table, size, size, FLOATS[number_format.field.name], codes.has_offsets)
    return layout, partial(_grouped, number_format)


def layout_of(tensor: Tensor) -> Layout | None:
    """None for a tensor that cannot stay packed."""
    is_known = isinstance(tensor.format, GroupedFormat) or tensor.format.name in BLOCK_FORMATS
    if not is_known or len(tensor.shape) != 2 or tensor.shape[1] % tensor.format.block_values:
        return None
    layout, _ = _described(tensor.format)
    return layout if tensor.scale == 1 else replace(layout, field=torch.float32)  # which takes the scale in


def table_of(layout: Layout, options: TensorOptions) -> torch.Tensor | None:
    return options.put(np.array(layout.table, np.float32)) if layout.table else None


def planes_of(tensor: Tensor, layout: Layout, stored: torch.Tensor) -> Planes:
    """Of some of a tensor's rows, as they are stored."""
    _, read = _described(tensor.format)
    fields = read(stored.view(-1, tensor.format.block_bytes))
    if layout.factor_bits == 4:
        fields = fields._replace(factors=fields.factors | fields.offset_factors << 4, offset_factors=None)
    parts = [
        squeezed(fields.codes, layout.low_bits),
        squeezed(fields.codes >> layout.low_bits, layout.high_bits) if layout.high_bits else None,
        *(None if each is None else each.float() * tensor.scale for each in (fields.scales, fields.offsets)),
        *(None if each is None else each.view(torch.int8) for each in (fields.factors, fields.offset_factors)),
    ]
    return Planes._make(None if part is None else part.reshape(len(stored), -1) for part in parts)


def repacked(tensor: Tensor, layout: Layout, options: TensorOptions) -> PackedMatrix:
    shapes = layout.plane_shapes(tensor.shape[1])
    planes = [each and torch.empty((tensor.rows, each[0]), dtype=each[1], device=options.device) for each in shapes]
    for row, slab in tensor.slabs():
        for plane, part in zip(planes, planes_of(tensor, layout, options.put(slab)), strict=True):
            if plane is not None and part is not None:
                plane[row : row + len(slab)] = part
    return PackedMatrix(layout, Planes._make(planes), table_of(layout, options), options.dtype)
