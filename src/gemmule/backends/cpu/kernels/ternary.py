"""Unpacking TQ1_0, whose weights are -1, 0 or 1 times a block's scale, five to a byte."""

from gemmule.backends.cpu.kernels.panel import Group, Panel
from gemmule.backends.cpu.lang import I32, U16, U32, Index, Vec, const, select

_POWERS_OF_THREE = int.from_bytes(bytes(3**place for place in range(5)), "little")


def tq1_0(panel: Panel, strip: Vec) -> list[Group]:
    """A block has runs of 32, 16 and 4 bytes. Each run's columns are its bytes' first digits, then their second."""
    in_first_run, is_last = strip < 5, strip.equals(7)
    codes = []
    for half in range(2):
        start = select(in_first_run, 16 * half, 32)
        place = select(in_first_run, strip, strip * 2 + half - 10)
        for word in range(4):
            offset, own_place = start + 4 * word, place
            if half:
                offset, own_place = select(is_last, 48, offset), select(is_last, word, place)
            codes.append(_digits(panel, offset, own_place))
    return [Group(codes, panel.half(52))]


def _digits(panel: Panel, offset: Index, place: Vec) -> Vec:
    """A byte is a fraction in base three. Multiplying drops its earlier digits, and then carries out the next."""
    pairs = panel.word(offset).view(U16)
    power = const(const(_POWERS_OF_THREE) >> place * 8 & 255, U16)
    even, odd = pairs * (power << 8), (pairs & 0xFF00) * power
    return (_carried(even, 3) | _carried(odd, 3 << 8) & 0x300).view(I32)


def _carried(fraction: Vec, factor: int) -> Vec:
    """The high half of a 16-bit product, for which x86 has an instruction."""
    return (fraction.to(U32) * factor >> 16).to(U16)
