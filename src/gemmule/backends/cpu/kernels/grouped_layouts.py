"""The layouts of the formats in `codecs/grouped.py`. Packing deals a strip's codes into planes of 4, 2 and 1 bits."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial, reduce

import numpy as np

from gemmule.backends.cpu.kernels.layouts import LAYOUTS, STRIP, IntegerLayout, Layout, dealt, joined, taken
from gemmule.backends.cpu.kernels.panel import Fields, Group, Panel
from gemmule.backends.cpu.lang import F32, I32, U32, Buffer, Index, Vec
from gemmule.backends.cpu.targets import Target
from gemmule.codecs.grouped import GroupedFormat, Table, format_named

_SIGN_BITS = -0x7F7F7F80  # of four bytes


@dataclass(frozen=True, repr=False, kw_only=True)
class GroupedLayout(IntegerLayout):
    format: GroupedFormat

    @property
    def strips(self) -> int:
        return self.format.block_values // STRIP

    @property
    def block_bytes(self) -> int:
        return self.format.block_bytes

    def columns(self, target: Target, band: Buffer, strip: Vec, first_row: Index) -> list[Vec]:
        """Exact, though the integer matmul has a table's entries as bytes."""
        panel = self.panel(target, band, strip, first_row)
        codes = self.format.codes
        words = _codes(self.format, panel, strip % self.strips)
        if codes.table:
            numbers = [entry for word in words for entry in _entries(target, codes.table, word)]
        else:
            numbers = [((word >> 8 * byte & 255) - codes.zero).to(F32) for word in words for byte in range(4)]
        columns = []
        size = STRIP // self.group_count
        for group, (scale, offset) in enumerate(_scales_and_offsets(self.format, panel)):
            for number in numbers[group * size :][:size]:
                columns.append(number * scale if offset is None else number * scale + offset)
        return columns


@cache
def layout_named(name: str) -> Layout:
    """One of these, or of `LAYOUTS`."""
    stored = format_named(name)
    if not isinstance(stored, GroupedFormat):
        return LAYOUTS[name]
    codes = stored.codes
    signed = bool(codes.table) or codes.bits == 8
    largest = max(map(abs, _as_bytes(codes.table))) if codes.table else min(128, (1 << codes.bits) - 1)
    return GroupedLayout(
        name,
        tuple(range(0, stored.codes_start, 2)) if stored.field.block_bytes == 2 else (),
        format=stored,
        unpack=partial(_groups, stored),
        redeal=partial(_redeal, stored),
        largest_code=largest,
        zero=0 if signed else codes.zero,
        group_count=stored.groups,
        signed=signed,
    )


def _planes(bits: int) -> Iterator[tuple[int, int]]:
    """The lowest bit and the width of each."""
    lowest = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield lowest, width
            lowest += width


def _strip_start(stored: GroupedFormat, strip: Index) -> Index:
    return stored.codes_start + strip * (STRIP * stored.codes.bits // 8)


def _redeal(stored: GroupedFormat, panel: Panel) -> Fields:
    size = stored.field.block_bytes
    fields = {at: panel.short(at) if size == 2 else panel.word(at) for at in range(0, stored.codes_start, size)}
    bits = stored.codes.bits
    for start in range(stored.codes_start, stored.block_bytes, 4 * bits):
        stream = [panel.word(start + 4 * word).view(U32) for word in range(bits)]
        words = stream if bits == 8 else [_spread(stream, bits, first) for first in range(0, STRIP, 4)]
        for lowest, width in _planes(bits):
            mask = 0x01010101 * ((1 << width) - 1)
            fields |= dealt(start + 4 * lowest, [word >> lowest & mask for word in words], width)
    return fields


def _spread(stream: list[Vec], bits: int, first: int) -> Vec:
    """Four neighbouring codes, one in each byte."""
    word, shift = divmod(first * bits, 32)
    four = stream[word] >> shift
    if shift + 4 * bits > 32:
        four |= stream[word + 1] << 32 - shift
    return reduce(operator.or_, ((four >> byte * bits & (1 << bits) - 1) << 8 * byte for byte in range(4)))


def _codes(stored: GroupedFormat, panel: Panel, strip: Vec) -> list[Vec]:
    start = _strip_start(stored, strip)
    if stored.codes.bits == 8:
        return [panel.word(start + 4 * word) for word in range(8)]
    planes = (taken(panel, start + 4 * lowest, width, lowest) for lowest, width in _planes(stored.codes.bits))
    return reduce(joined, planes)


def _scales_and_offsets(stored: GroupedFormat, panel: Panel) -> Iterator[tuple[Vec, Vec | None]]:
    def field(index: int) -> Vec:
        at = index * stored.field.block_bytes
        if stored.field.name == "f16":
            return panel.half(at)
        return (panel.word(at) if stored.field.name == "f32" else panel.short(at).to(I32) << 16).view(F32)

    for group in range(stored.groups):
        yield field(group), field(stored.groups + group) if stored.codes.has_offsets else None


def _groups(stored: GroupedFormat, panel: Panel, strip: Vec) -> list[Group]:
    table = stored.codes.table
    words = _codes(stored, panel, strip)
    size = len(words) // stored.groups
    groups = []
    for index, (scale, offset) in enumerate(_scales_and_offsets(stored, panel)):
        own = words[index * size :][:size]
        if table:
            entries = [panel.target.look_up(_as_bytes(table), word) for word in own]
            groups.append(Group(entries, scale * (1 / table.steps)))
        elif stored.codes.bits == 8:  # unsigned, they would overflow the dot product
            moved = None if offset is None else offset + scale * 128.0
            groups.append(Group([word ^ _SIGN_BITS for word in own], scale, moved))
        else:
            groups.append(Group(own, scale, offset))
    return groups


def _as_bytes(table: Table) -> list[int]:
    return [round(value * table.steps) for value in table.values]


def _entries(target: Target, table: Table, word: Vec) -> list[Vec]:
    """The floats for a word's four codes, looked up one byte of each at a time."""
    by_byte = np.array(table.values, "<f4").view(np.int8).reshape(-1, 4).T.tolist()
    found = [target.look_up(entries, word) for entries in by_byte]
    return [
        reduce(operator.or_, ((part >> 8 * code & 255) << 8 * byte for byte, part in enumerate(found))).view(F32)
        for code in range(4)
    ]
