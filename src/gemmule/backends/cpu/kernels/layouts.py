"""How each number format lies in memory, and how a kernel unpacks it.

A matrix is cut into bands of 32 rows. A band keeps the file's blocks, with every field transposed: the field at byte
`o` of a block lies, for all 32 rows side by side, at byte `32 * o`. So a vector load fetches one field of neighbouring
rows, sums never cross lanes, and the packed matrix has exactly the file's size.

Kernels walk a band in strips of 32 columns. A block is one strip, or eight for the K formats.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from gemmule.backends.cpu.kernels import sfp
from gemmule.backends.cpu.lang import F32, I32, U16, U32, Buffer, Index, Vec, const, select
from gemmule.backends.cpu.targets import Target
from gemmule.codecs.formats import FORMATS

BAND = 32
STRIP = 32
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def padded(size: int, multiple: int = STRIP) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Panel:
    """One packed block, for a register's worth of rows. Offsets are those of the file's block."""

    target: Target
    block: Buffer
    first_row: Index

    def word(self, offset: Index) -> Vec:
        return self.block.at(offset * BAND).view(I32).load(self.first_row, self.target.lanes)

    def short(self, offset: Index) -> Vec:
        return self.block.at(offset * BAND).view(U16).load(self.first_row, self.target.lanes)

    def half(self, offset: Index) -> Vec:
        return self.target.from_half(self.short(offset))

    def byte_field(self, offset: Index, shift: Index, width: int, moved_to: int = 0) -> Vec:
        """From each of four bytes, `width` bits starting at bit `shift`, placed at bit `moved_to`."""
        word = self.word(offset).view(U32)
        distance = const(shift - moved_to, I32)
        if moved_to:
            left, right = (select(amount > 0, amount, 0).view(U32) for amount in (-distance, distance))
            word = word << left >> right
        else:
            word = word >> distance.view(U32)
        return word.view(I32) & 0x01010101 * (((1 << width) - 1) << moved_to)

    def bits(self, start: int, byte: Vec, shift: Index, width: int) -> Vec:
        """`width` bits from bit `shift` of one byte in the array of words at `start`."""
        return self.word(start + byte // 4 * 4) >> const(byte % 4 * 8 + shift, I32) & (1 << width) - 1


@dataclass(frozen=True)
class Group:
    """Weights that share a scale: (code - zero) · scale + offset. A lane of codes holds four columns."""

    codes: list[Vec]
    scale: Vec
    offset: Vec | None = None


@dataclass(frozen=True, repr=False)
class Layout:
    name: str
    shorts: tuple[int, ...] = ()  # the offsets of two-byte fields; all others have four bytes, or one in SFP
    unit: float = 1.0  # what an unpacked number must be multiplied by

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
    bit_plane: int | None = None  # the offset of a word with one bit per column, which is reordered when packed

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


def _nibbles(panel: Panel, start: Index) -> list[Vec]:
    """Sixteen bytes: their low halves are the first sixteen columns."""
    return [panel.byte_field(start + 4 * word, shift, 4) for shift in (0, 4) for word in range(4)]


def _fifth_bits(panel: Panel, plane: int, start: int) -> list[Vec]:
    return [low | panel.byte_field(plane, index, 1, moved_to=4) for index, low in enumerate(_nibbles(panel, start))]


def _plane(panel: Panel, start: Index, shift: Index, width: int, moved_to: int = 0) -> list[Vec]:
    """Thirty-two bytes, one for each column."""
    return [panel.byte_field(start + 4 * word, shift, width, moved_to) for word in range(8)]


def _joined(low: list[Vec], high: list[Vec]) -> list[Vec]:
    return [low_bits | high_bits for low_bits, high_bits in zip(low, high, strict=True)]


def _two_bit_plane(panel: Panel, start: int, strip: Vec, moved_to: int = 0) -> list[Vec]:
    return _plane(panel, start + strip // 4 * 32, strip % 4 * 2, 2, moved_to)


def _halves(codes: list[Vec], strip: Vec) -> list[tuple[list[Vec], Vec]]:
    """The codes of a strip's two groups of sixteen, each with its index in the block."""
    return [(codes[:4], strip * 2), (codes[4:], strip * 2 + 1)]


def _q2_k(panel: Panel, strip: Vec) -> list[Group]:
    return [
        Group(
            codes,
            panel.half(80) * panel.bits(0, group, 0, 4).to(F32),
            -panel.half(82) * panel.bits(0, group, 4, 4).to(F32),
        )
        for codes, group in _halves(_two_bit_plane(panel, 16, strip), strip)
    ]


def _q3_k(panel: Panel, strip: Vec) -> list[Group]:
    groups = []
    for codes, group in _halves(_joined(_two_bit_plane(panel, 32, strip), _plane(panel, 0, strip, 1, 2)), strip):
        sub_scale = panel.bits(96, group % 8, group // 8 * 4, 4) | panel.bits(104, group % 4, group // 4 * 2, 2) << 4
        groups.append(Group(codes, panel.half(108) * (sub_scale - 32).to(F32)))
    return groups


def _six_bit_scaled(panel: Panel, strip: Vec, codes: list[Vec]) -> list[Group]:
    """The first four sub-scales have a byte each; the other four are split between a nibble and those bytes' tops."""

    def six_bits(start: int, nibble: int) -> Vec:
        split = panel.bits(12, strip % 4, nibble, 4) | panel.bits(start, strip % 4, 6, 2) << 4
        return select(strip < 4, panel.bits(start, strip % 4, 0, 6), split).to(F32)

    return [Group(codes, panel.half(0) * six_bits(4, 0), -panel.half(2) * six_bits(8, 4))]


def _q4_k(panel: Panel, strip: Vec) -> list[Group]:
    return _six_bit_scaled(panel, strip, _plane(panel, 16 + strip // 2 * 32, strip % 2 * 4, 4))


def _q5_k(panel: Panel, strip: Vec) -> list[Group]:
    low = _plane(panel, 48 + strip // 2 * 32, strip % 2 * 4, 4)
    return _six_bit_scaled(panel, strip, _joined(low, _plane(panel, 16, strip, 1, 4)))


def _q6_k(panel: Panel, strip: Vec) -> list[Group]:
    low = _plane(panel, strip // 4 * 64 + strip % 2 * 32, strip % 4 // 2 * 4, 4)
    return [
        Group(codes, panel.half(208) * (panel.bits(192, group, 0, 8) << 24 >> 24).to(F32))
        for codes, group in _halves(_joined(low, _two_bit_plane(panel, 128, strip, 4)), strip)
    ]


def _iq4_codes(panel: Panel, start: Index) -> list[Vec]:
    return [panel.target.look_up(IQ4_VALUES, codes) for codes in _nibbles(panel, start)]


def _iq4_xs(panel: Panel, strip: Vec) -> list[Group]:
    high = panel.short(2).to(I32) >> const(strip * 2, I32) & 3
    sub_scale = panel.bits(4, strip // 2, strip % 2 * 4, 4) | high << 4
    return [Group(_iq4_codes(panel, 8 + strip * 16), panel.half(0) * (sub_scale - 32).to(F32))]


def _q4_0(panel: Panel, _: Vec) -> list[Group]:
    return [Group(_nibbles(panel, 2), panel.half(0))]


def _q4_1(panel: Panel, _: Vec) -> list[Group]:
    return [Group(_nibbles(panel, 4), panel.half(0), panel.half(2))]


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


_ALL_SHORTS = tuple(range(0, 2 * STRIP, 2))
LAYOUTS = {
    layout.name: layout
    for layout in (
        FloatLayout("f32", column=lambda panel, column: panel.word(column * 4).view(F32)),
        FloatLayout("f16", _ALL_SHORTS, column=lambda panel, column: panel.half(column * 2)),
        FloatLayout("bf16", column=_bf16_column),
        FloatLayout("sfp", unit=sfp.UNIT, column=_sfp_column),
        IntegerLayout("q4_0", (0,), unpack=_q4_0, largest_code=15, zero=8),
        IntegerLayout("q4_1", (0, 2), unpack=_q4_1, largest_code=15),
        IntegerLayout("q5_0", (0,), unpack=_q5_0, largest_code=31, zero=16, bit_plane=2),
        IntegerLayout("q5_1", (0, 2), unpack=_q5_1, largest_code=31, bit_plane=4),
        IntegerLayout("q8_0", (0,), unpack=_q8_0, largest_code=128, signed=True),
        IntegerLayout("q2_k", (80, 82), unpack=_q2_k, largest_code=3, group_count=2),
        IntegerLayout("q3_k", (108,), unpack=_q3_k, largest_code=7, zero=4, group_count=2),
        IntegerLayout("q4_k", (0, 2), unpack=_q4_k, largest_code=15),
        IntegerLayout("q5_k", (0, 2), unpack=_q5_k, largest_code=31),
        IntegerLayout("q6_k", (208,), unpack=_q6_k, largest_code=63, zero=32, group_count=2),
        IntegerLayout("iq4_nl", (0,), unpack=_iq4_nl, largest_code=127, signed=True),
        IntegerLayout("iq4_xs", (0, 2), unpack=_iq4_xs, largest_code=127, signed=True),
    )
}
