"""What a number format's unpack function reads, and what it gives. `layouts.py` tells how a band lies in memory."""

from dataclasses import dataclass

from gemmule.backends.cpu.lang import F32, I32, U16, U32, Buffer, DType, Index, Vec, const
from gemmule.backends.cpu.targets import Target

BAND = 32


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

    def byte(self, offset: Index, dtype: DType) -> Vec:
        return self.block.at(offset * BAND).view(dtype).load(self.first_row, self.target.lanes).to(I32)

    def half(self, offset: Index) -> Vec:
        return self.target.from_half(self.short(offset))

    def byte_field(self, offset: Index, shift: Index, width: int, moved_to: int = 0) -> Vec:
        """From each of four bytes, `width` bits starting at bit `shift`, placed at bit `moved_to`."""
        word = self.word(offset).view(U32)
        if isinstance(shift, int):
            word = word >> shift - moved_to if shift >= moved_to else word << moved_to - shift
        else:
            word = word >> const(shift, U32) << moved_to
        return word.view(I32) & 0x01010101 * (((1 << width) - 1) << moved_to)

    def bits(self, start: int, byte: Index, shift: Index, width: int) -> Vec:
        """`width` bits from bit `shift` of one byte in the array of words at `start`."""
        return self.word(start + byte // 4 * 4) >> const(byte % 4 * 8 + shift, I32) & (1 << width) - 1


Fields = dict[int, Vec]  # a block's fields by their byte offsets


@dataclass(frozen=True)
class Group:
    """Weights that share a scale: (code - zero) · scale + offset. A lane of codes holds four columns."""

    codes: list[Vec]
    scale: Vec
    offset: Vec | None = None
    factors: tuple[Vec, Vec] | None = None  # of the scale: the block's own, and this group's small whole number

    @staticmethod
    def sub_scaled(codes: list[Vec], block_scale: Vec, sub_scale: Vec) -> "Group":
        return Group(codes, block_scale * sub_scale.to(F32), factors=(block_scale, sub_scale))


def swapped_bits(word: Vec, *steps: tuple[int, int]) -> Vec:
    """Each step is a distance and a mask, whose bits change places with those that far above them."""
    word = word.view(U32)
    for distance, mask in steps:
        differing = (word >> distance ^ word) & mask
        word = word ^ differing ^ differing << distance
    return word.view(I32)
