"""Unpacking TQ1_0 and TQ2_0, whose weights are -1, 0 or 1 times a block's scale."""

from gemmule.backends.cpu.kernels.panel import Group, Panel
from gemmule.backends.cpu.lang import I32, U16, Index, Vec, const, select

_POWERS_OF_THREE = int.from_bytes(bytes(3**place for place in range(5)), "little")


def tq2_0(panel: Panel, strip: Vec) -> list[Group]:
    codes = [panel.byte_field(strip // 4 * 32 + 4 * word, strip % 4 * 2, 2) for word in range(8)]
    return [Group(codes, panel.half(64))]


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
    even, odd = ((each * power & 255) * 3 for each in (pairs, pairs >> 8))
    return (even >> 8 | odd & 0x300).view(I32)
