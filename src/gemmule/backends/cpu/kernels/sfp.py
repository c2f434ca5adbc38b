"""SFP inside a kernel: 32 bytes, one column of a band, become floats in twelve instructions.

Packing turns each sign-and-magnitude byte into two's complement, and stores the rows in the order that the unpacking
puts right. The floats come out 2^24 times too large, which the matrix's scale undoes.
"""

from typing import TypeVar

from gemmule.backends.cpu.lang import F32, I8, I32, U8, U16, Index, Vec, minimum, select
from gemmule.backends.cpu.targets import Target

UNIT = 2.0**-24

Row = TypeVar("Row", int, Vec)


def place_of(row: Row) -> Row:
    """Where a row's byte lies among the 32."""
    return row % 8 // 4 * 16 + row // 16 * 8 + row % 4 * 2 + row // 8 % 2


def signed(stored: Vec) -> Vec:
    codes = stored.view(I8)
    return select(codes < 0, -(codes & 127), codes).view(U8)


def _halves(target: Target, packed: Vec) -> tuple[Vec, Vec]:
    """The low and the high byte of each number's bfloat16, less its four lowest bits, which are zero."""
    codes = packed.view(I8)
    magnitude = abs(codes).view(U8)
    low = magnitude + minimum(magnitude, 64)  # five exponent bits and three fraction bits, in both of SFP's ranges
    high = target.times_sign(4, codes).view(U8)  # its low nibble: the sign and the top of the exponent, or zero
    return low, high


def decode_pair(target: Target, packed: Vec, first_row: int) -> Vec:
    """From two columns' 64 bytes, two bfloat16 for each of a register's worth of rows."""
    low, high = _halves(target, packed)
    places = [place_of(row) for row in range(first_row, first_row + target.lanes)]
    order = [place + column + half for place in places for column in (0, 32) for half in (0, 64)]
    return (low.shuffle(order, high).view(U16) << 4).view(F32)


def decode(target: Target, packed: Vec, first_row: Index) -> Vec:
    """A register's worth of rows."""
    low, high = _halves(target, packed)
    eighths = []
    for start in (0, 8):
        order = [at + other for half in (0, 16) for at in range(half + start, half + start + 8) for other in (0, 32)]
        pairs = (low.shuffle(order, high).view(U16) << 4).view(I32)  # two bfloat16 in each lane
        eighths += [(pairs << 16).view(F32), (pairs & -65536).view(F32)]

    def register(row: int) -> Vec:
        if target.lanes == 16:
            return eighths[row // 8].shuffle(range(16), eighths[row // 8 + 1])
        return eighths[row // 8].shuffle(range(row % 8, row % 8 + target.lanes))

    if isinstance(first_row, int):
        return register(first_row)
    chosen = register(0)
    for row in range(target.lanes, 32, target.lanes):
        chosen = select(first_row.equals(row), register(row), chosen)
    return chosen
