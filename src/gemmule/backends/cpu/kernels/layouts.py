"""How each number format lies in memory, and how a kernel unpacks it.

A matrix is cut into bands of 32 rows. A band keeps the file's blocks, with every field transposed: the field at byte
`o` of a block lies, for all 32 rows side by side, at byte `32 * o`. So a vector load fetches one field of neighbouring
rows, sums never cross lanes, and the packed matrix has exactly the file's size.

Kernels walk a band in strips of 32 columns. A block has one to eight strips, which files weave together.
Packing deals most formats' bits out again, strip after strip, so that each unpacks by fixed shifts.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce

from gemmule.backends.cpu.kernels import fp4, grids, sfp, ternary
from gemmule.backends.cpu.kernels.panel import BAND, Fields, Group, Panel, swapped_bits
from gemmule.backends.cpu.lang import F32, I8, I32, U8, Buffer, Index, Vec, const, select
from gemmule.backends.cpu.targets import Target
from gemmule.codecs.formats import FORMATS, IQ4_VALUES

__all__ = ["BAND", "LAYOUTS", "STRIP", "Fields", "FloatLayout", "IntegerLayout", "Layout", "Panel", "padded"]

STRIP = 32


def padded(size: int, multiple: int = STRIP) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True, repr=False)
class Layout:
    name: str
    shorts: tuple[int, ...] = ()  # the offsets of two-byte fields
    singles: tuple[int, ...] = ()  # those of one-byte fields; all others have four bytes
    unit: float = 1.0  # what an unpacked number must be multiplied by
    is_woven: bool = False  # a strip's bytes are spread over its whole block

    def __repr__(self) -> str:
        return self.name

    @property
    def strips(self) -> int:
        """Strips in a block."""
        return max(1, FORMATS[self.name].block_values // STRIP)

    @property
    def block_bytes(self) -> int:
        return FORMATS[self.name].byte_count(self.strips * STRIP)

    @property
    def strip_bytes(self) -> int:
        """The packed bytes of a band, per strip."""
        return self.block_bytes * BAND // self.strips

    def panel(self, target: Target, band: Buffer, strip: Vec, first_row: Index) -> Panel:
        return Panel(target, band.at(strip // self.strips * (self.block_bytes * BAND)), first_row)

    def columns(self, target: Target, band: Buffer, strip: Vec, first_row: Index) -> list[Vec]:
        """The 32 columns of a strip as floats."""
        raise NotImplementedError


@dataclass(frozen=True, repr=False, kw_only=True)
class FloatLayout(Layout):
    column: Callable[[Panel, Index], Vec] = field(compare=False)  # a whole band counts as one panel's block
    pair: Callable[[Panel, Index], Vec] | None = field(default=None, compare=False)  # two columns, as bfloat16

    def columns(self, target: Target, band: Buffer, strip: Vec, first_row: Index) -> list[Vec]:
        panel = self.panel(target, band, strip, first_row)
        return [self.column(panel, column) for column in range(STRIP)]


@dataclass(frozen=True, repr=False, kw_only=True)
class IntegerLayout(Layout):
    unpack: Callable[[Panel, Vec], list[Group]] = field(compare=False)  # one strip, by its index in the block
    largest_code: int
    zero: int = 0
    group_count: int = 1  # in a strip
    signed: bool = False
    sub_scaled: bool = False  # a strip has two groups, each with the `factors` of its scale
    redeal: Callable[[Panel], Fields] | None = field(default=None, compare=False)  # from the file's block to ours

    def groups(self, target: Target, band: Buffer, strip: Vec, first_row: Index) -> list[Group]:
        return self.unpack(self.panel(target, band, strip, first_row), strip % self.strips)

    def columns(self, target: Target, band: Buffer, strip: Vec, first_row: Index) -> list[Vec]:
        columns = []
        for group in self.groups(target, band, strip, first_row):
            for word in group.codes:
                for byte in range(4):
                    code = ((word << 24 - 8 * byte >> 24) - self.zero).to(F32)
                    scale, offset = group.scale, group.offset
                    columns.append(code * scale if offset is None else target.fma(code, scale, offset))
        return columns


def dealt(start: int, codes: list[Vec], width: int) -> Fields:
    """A strip's eight words, with `width` bits in each byte, as `width` full words. `taken` reads them."""
    return {
        start + 4 * first: reduce(
            operator.or_, (word << place * width for place, word in enumerate(codes[first::width]))
        )
        for first in range(width)
    }


def taken(panel: Panel, start: Index, width: int, moved_to: int = 0) -> list[Vec]:
    """With a width of four, this is also how files hold nibbles: the low ones are the first sixteen columns."""
    return [panel.byte_field(start + word % width * 4, word // width * width, width, moved_to) for word in range(8)]


def _fifth_bits(panel: Panel, plane: int, start: int) -> list[Vec]:
    return joined(taken(panel, start, 4), taken(panel, plane, 1, moved_to=4))


def _plane(panel: Panel, start: Index, shift: Index, width: int, moved_to: int = 0) -> list[Vec]:
    """Thirty-two bytes, one for each column."""
    return [panel.byte_field(start + 4 * word, shift, width, moved_to) for word in range(8)]


def joined(low: list[Vec], high: list[Vec]) -> list[Vec]:
    return [low_bits | high_bits for low_bits, high_bits in zip(low, high, strict=True)]


def _two_bit_plane(panel: Panel, start: int, strip: Index) -> list[Vec]:
    return _plane(panel, start + strip // 4 * 32, strip % 4 * 2, 2)


def _redeal_q2_k(panel: Panel) -> Fields:
    """The block's two scales come first. Each strip follows, with a byte of sub-scales for each half, and its codes."""
    fields = {0: panel.short(80), 2: panel.short(82)}
    for strip in range(8):
        start = 4 + strip * 10
        fields |= {start + half: panel.bits(0, 2 * strip + half, 0, 8).to(U8) for half in range(2)}
        fields |= dealt(start + 2, _two_bit_plane(panel, 16, strip), 2)
    return fields


def _q2_k(panel: Panel, strip: Vec) -> list[Group]:
    start = 4 + strip * 10
    codes, sub_scales = taken(panel, start + 2, 2), [panel.byte(start + half, U8) for half in range(2)]
    return [
        Group(codes[4 * half :][:4], panel.half(0) * (byte & 15).to(F32), -panel.half(2) * (byte >> 4).to(F32))
        for half, byte in enumerate(sub_scales)
    ]


def _redeal_tq2_0(panel: Panel) -> Fields:
    fields = {0: panel.short(64)}
    for strip in range(8):
        fields |= dealt(2 + strip * 8, _two_bit_plane(panel, 0, strip), 2)
    return fields


def _tq2_0(panel: Panel, strip: Vec) -> list[Group]:
    return [Group(taken(panel, 2 + strip * 8, 2), panel.half(0))]


def _dealt_six_bits(start: int, pairs: list[tuple[Vec, Vec]]) -> Fields:
    """Two six-bit numbers for each of eight strips. `_six_bits` reads them.

    A strip's byte holds its first below the top of its second, whose low nibble is in a word after the bytes.
    """
    fields = {start + strip: (first | second >> 4 << 6).to(U8) for strip, (first, second) in enumerate(pairs)}
    fields[start + 8] = reduce(operator.or_, ((second & 15) << 4 * strip for strip, (_, second) in enumerate(pairs)))
    return fields


def _six_bits(panel: Panel, start: int, strip: Vec) -> tuple[Vec, Vec]:
    byte = panel.byte(start + strip, U8)
    return byte & 63, byte >> 2 & 48 | panel.word(start + 8) >> const(strip * 4, I32) & 15


def _redeal_q3_k(panel: Panel) -> Fields:
    """Each byte of a strip's three words has two whole codes. The top bits make up the last two words of codes."""

    def sub_scale(group: int) -> Vec:
        return panel.bits(96, group % 8, group // 8 * 4, 4) | panel.bits(104, group % 4, group // 4 * 2, 2) << 4

    fields = {0: panel.short(108)}
    fields |= _dealt_six_bits(2, [(sub_scale(2 * strip), sub_scale(2 * strip + 1)) for strip in range(8)])
    for strip in range(8):
        low, high = _two_bit_plane(panel, 32, strip), _plane(panel, 0, strip, 1, moved_to=2)
        codes, tops = joined(low, high), (low[6], low[7], high[6] >> 2 | high[7] >> 1)
        for word, top in enumerate(tops):
            fields[14 + strip * 12 + 4 * word] = codes[2 * word] | codes[2 * word + 1] << 3 | top << 6
    return fields


def _q3_k(panel: Panel, strip: Vec) -> list[Group]:
    words = [14 + strip * 12 + 4 * word for word in range(3)]
    codes = [panel.byte_field(word, shift, 3) for word in words for shift in (0, 3)]
    codes += [panel.byte_field(words[last], 6, 2) | panel.byte_field(words[2], 6 + last, 1, 2) for last in range(2)]
    return [
        Group.sub_scaled(codes[4 * half :][:4], panel.half(0), sub_scale - 32)
        for half, sub_scale in enumerate(_six_bits(panel, 2, strip))
    ]


def _dealt_sub_scales(panel: Panel) -> Fields:
    """In the file, four strips' six-bit scales and minima have a byte each, whose tops belong to the other four."""

    def stored(start: int, nibble: int, strip: int) -> Vec:
        if strip < 4:
            return panel.bits(start, strip, 0, 6)
        return panel.bits(12, strip - 4, nibble, 4) | panel.bits(start, strip - 4, 6, 2) << 4

    pairs = [(stored(4, 0, strip), stored(8, 4, strip)) for strip in range(8)]
    return {0: panel.short(0), 2: panel.short(2)} | _dealt_six_bits(4, pairs)


def _six_bit_scaled(panel: Panel, strip: Vec, codes: list[Vec]) -> list[Group]:
    scale, least = _six_bits(panel, 4, strip)
    return [Group(codes, panel.half(0) * scale.to(F32), -panel.half(2) * least.to(F32))]


def _redeal_q4_k(panel: Panel) -> Fields:
    fields = _dealt_sub_scales(panel)
    for strip in range(8):
        fields |= dealt(16 + strip * 16, _plane(panel, 16 + strip // 2 * 32, strip % 2 * 4, 4), 4)
    return fields


def _q4_k(panel: Panel, strip: Vec) -> list[Group]:
    return _six_bit_scaled(panel, strip, taken(panel, 16 + strip * 16, 4))


def _redeal_q5_k(panel: Panel) -> Fields:
    fields = _dealt_sub_scales(panel)
    for strip in range(8):
        fields |= dealt(16 + strip * 20, _plane(panel, 48 + strip // 2 * 32, strip % 2 * 4, 4), 4)
        fields |= dealt(32 + strip * 20, _plane(panel, 16, strip, 1), 1)
    return fields


def _q5_k(panel: Panel, strip: Vec) -> list[Group]:
    codes = joined(taken(panel, 16 + strip * 20, 4), taken(panel, 32 + strip * 20, 1, moved_to=4))
    return _six_bit_scaled(panel, strip, codes)


def _redeal_q6_k(panel: Panel) -> Fields:
    """The block's scale comes first. Each strip follows, with its two sub-scales, its nibbles and its top bits."""
    fields = {0: panel.short(208)}
    for strip in range(8):
        start = 2 + strip * 26
        fields |= {start + half: panel.bits(192, 2 * strip + half, 0, 8).to(U8) for half in range(2)}
        fields |= dealt(start + 2, _plane(panel, strip // 4 * 64 + strip % 2 * 32, strip % 4 // 2 * 4, 4), 4)
        fields |= dealt(start + 18, _two_bit_plane(panel, 128, strip), 2)
    return fields


def _q6_k(panel: Panel, strip: Vec) -> list[Group]:
    start = 2 + strip * 26
    codes = joined(taken(panel, start + 2, 4), taken(panel, start + 18, 2, moved_to=4))
    return [Group.sub_scaled(codes[4 * half :][:4], panel.half(0), panel.byte(start + half, I8)) for half in range(2)]


def _redeal_fifth_bits(offset: int, panel: Panel) -> Fields:
    """Move bit 4i + j to bit 8j + i, so that one shift and mask yields the bits of four neighbouring columns."""
    word = swapped_bits(panel.word(offset), (3, 0x0A0A0A0A), (6, 0x00CC00CC), (12, 0x0000F0F0), (8, 0x0000FF00))
    halves = {at: panel.short(at) for at in range(0, offset, 2)}
    return halves | {offset: word} | {at: panel.word(at) for at in range(offset + 4, offset + 20, 4)}


def _iq4_codes(panel: Panel, start: Index) -> list[Vec]:
    return [panel.target.look_up(IQ4_VALUES, codes) for codes in taken(panel, start, 4)]


def _iq4_xs(panel: Panel, strip: Vec) -> list[Group]:
    high = panel.short(2).to(I32) >> const(strip * 2, I32) & 3
    sub_scale = panel.bits(4, strip // 2, strip % 2 * 4, 4) | high << 4
    return [Group(_iq4_codes(panel, 8 + strip * 16), panel.half(0) * (sub_scale - 32).to(F32))]


def _q4_0(panel: Panel, _: Vec) -> list[Group]:
    return [Group(taken(panel, 2, width=4), panel.half(0))]


def _q4_1(panel: Panel, _: Vec) -> list[Group]:
    return [Group(taken(panel, 4, width=4), panel.half(0), panel.half(2))]


def _q5_0(panel: Panel, _: Vec) -> list[Group]:
    return [Group(_fifth_bits(panel, 2, 6), panel.half(0))]


def _q5_1(panel: Panel, _: Vec) -> list[Group]:
    return [Group(_fifth_bits(panel, 4, 8), panel.half(0), panel.half(2))]


def _q8_0(panel: Panel, _: Vec) -> list[Group]:
    return [Group([panel.word(2 + 4 * word) for word in range(8)], panel.half(0))]


def _iq4_nl(panel: Panel, _: Vec) -> list[Group]:
    return [Group(_iq4_codes(panel, 2), panel.half(0))]


def _bf16_column(panel: Panel, column: Index) -> Vec:
    """Neighbouring columns share a word, as the bfloat16 dot product wants them."""
    pair = panel.word(column // 2 * 4)
    return select(const(column % 2).equals(0), pair << 16, pair & -65536).view(F32)


def _sfp_column(panel: Panel, column: Index) -> Vec:
    return sfp.decode(panel.target, panel.block.load(column * BAND, BAND), panel.first_row)


def _sfp_pair(panel: Panel, pair: Index) -> Vec:
    assert isinstance(panel.first_row, int)
    return sfp.decode_pair(panel.target, panel.block.load(pair * (2 * BAND), 2 * BAND), panel.first_row)


def _signed_grid(
    name: str,
    unpack: Callable[[Panel, Vec], list[Group]],
    redeal: Callable[[Panel], Fields],
    magnitudes: tuple[int, ...],
    group_count: int = 1,
) -> IntegerLayout:
    zero = max(magnitudes)
    return IntegerLayout(
        name,
        (0,),
        is_woven=True,
        unpack=unpack,
        redeal=redeal,
        largest_code=2 * zero,
        zero=zero,
        group_count=group_count,
    )


_ALL_SHORTS = tuple(range(0, 2 * STRIP, 2))
LAYOUTS = {
    layout.name: layout
    for layout in (
        FloatLayout("f32", column=lambda panel, column: panel.word(column * 4).view(F32)),
        FloatLayout("f16", _ALL_SHORTS, column=lambda panel, column: panel.half(column * 2)),
        FloatLayout("bf16", column=_bf16_column, pair=lambda panel, pair: panel.word(pair * 4).view(F32)),
        FloatLayout("sfp", singles=tuple(range(STRIP)), unit=sfp.UNIT, column=_sfp_column, pair=_sfp_pair),
        IntegerLayout("q4_0", (0,), unpack=_q4_0, largest_code=15, zero=8),
        IntegerLayout("q4_1", (0, 2), unpack=_q4_1, largest_code=15),
        IntegerLayout("q5_0", (0,), unpack=_q5_0, largest_code=31, zero=16, redeal=partial(_redeal_fifth_bits, 2)),
        IntegerLayout("q5_1", (0, 2), unpack=_q5_1, largest_code=31, redeal=partial(_redeal_fifth_bits, 4)),
        IntegerLayout("q8_0", (0,), unpack=_q8_0, largest_code=128, signed=True),
        IntegerLayout("q2_k", (80, 82), unpack=_q2_k, redeal=_redeal_q2_k, largest_code=3, group_count=2),
        IntegerLayout(
            "q3_k", (108,), unpack=_q3_k, redeal=_redeal_q3_k, largest_code=7, zero=4, group_count=2, sub_scaled=True
        ),
        IntegerLayout("q4_k", (0, 2), unpack=_q4_k, redeal=_redeal_q4_k, largest_code=15),
        IntegerLayout("q5_k", (0, 2), unpack=_q5_k, redeal=_redeal_q5_k, largest_code=31),
        IntegerLayout(
            "q6_k", (208,), unpack=_q6_k, redeal=_redeal_q6_k, largest_code=63, zero=32, group_count=2, sub_scaled=True
        ),
        IntegerLayout("iq4_nl", (0,), unpack=_iq4_nl, largest_code=127, signed=True),
        IntegerLayout("iq4_xs", (0, 2), unpack=_iq4_xs, largest_code=127, signed=True),
        IntegerLayout("iq1_s", (0, *range(34, 50, 2)), is_woven=True, unpack=grids.iq1_s, largest_code=2),
        IntegerLayout(
            "iq1_m", tuple(range(32, 56, 2)), is_woven=True, unpack=grids.iq1_m, largest_code=9, group_count=2
        ),
        _signed_grid("iq2_xxs", grids.iq2_xxs, grids.redeal_iq2_xxs, grids.IQ2_MAGNITUDES),
        _signed_grid("iq2_xs", grids.iq2_xs, grids.redeal_iq2_xs, grids.IQ2_MAGNITUDES, group_count=2),
        _signed_grid("iq2_s", grids.iq2_s, grids.redeal_iq2_s, grids.IQ2_MAGNITUDES, group_count=2),
        _signed_grid("iq3_xxs", grids.iq3_xxs, grids.redeal_iq3_xxs, grids.IQ3_XXS_MAGNITUDES),
        _signed_grid("iq3_s", grids.iq3_s, grids.redeal_iq3_s, grids.IQ3_S_MAGNITUDES),
        IntegerLayout("mxfp4", singles=(0,), unpack=fp4.mxfp4, largest_code=2 * fp4.ZERO, zero=fp4.ZERO),
        IntegerLayout("nvfp4", unpack=fp4.nvfp4, largest_code=2 * fp4.ZERO, zero=fp4.ZERO, group_count=2),
        IntegerLayout("tq1_0", (52,), is_woven=True, unpack=ternary.tq1_0, largest_code=2, zero=1),
        IntegerLayout("tq2_0", (64,), unpack=_tq2_0, redeal=_redeal_tq2_0, largest_code=3, zero=1),
    )
}
