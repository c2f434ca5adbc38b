"""Unpacking IQ1, IQ2 and IQ3, whose blocks hold indices into a grid: a codebook of points with 4 or 8 coordinates.

Each row's points are gathered as they are used, so these formats too take exactly the file's size. Expanding them at
load would add a fifth to a half. Signs and scales are worked out for all of a panel's rows at once.
"""

import operator
from collections.abc import Iterable, Sequence
from functools import cache, reduce

import numpy as np

from gemmule.backends.cpu.kernels.panel import Fields, Group, Panel, swapped_bits
from gemmule.backends.cpu.lang import F32, I32, U8, Vec, const, select

IQ2_MAGNITUDES = (8, 25, 43)
IQ3_XXS_MAGNITUDES = (2, 6, 10, 14, 18, 22, 26, 31)  # half of the grid's, so that more products fit in 16 bits
IQ3_S_MAGNITUDES = (1, 3, 5, 7, 9, 11, 13, 15)
_IQ1_SHIFT = 0.125  # every IQ1 weight lies this far above or below -1, 0 or 1


@cache
def _grid(name: str) -> tuple[int, ...]:
    """A word for each point, with its coordinates' ranks: four in the bytes' low nibbles, any others in the high."""
    import gguf  # slow to import, and a kernel from the disk cache has its grid already

    codec = getattr(gguf.quants, name)
    codec.init_grid()
    ranks = np.searchsorted(codec.grid_map, codec.grid.reshape(codec.grid_shape))
    columns = np.arange(ranks.shape[1])
    return tuple((ranks << columns % 4 * 8 + columns // 4 * 4).sum(axis=1).tolist())


def _indices(low_bytes: Sequence[Vec], high: Vec | None = None, width: int = 0) -> list[Vec]:
    """One for each byte of the words, under the next `width` bits of `high`."""
    indices = [word >> 8 * byte & 255 for word in low_bytes for byte in range(4)]
    if high is None:
        return indices
    return [low | _moved(high, width * number, 8) & (1 << width) - 1 << 8 for number, low in enumerate(indices)]


def _moved(word: Vec, bit: int, to: int) -> Vec:
    return word >> bit - to if bit >= to else word << to - bit


def _nibbles(points: Iterable[Vec]) -> list[Vec]:
    return [point >> shift & 0x0F0F0F0F for point in points for shift in (0, 4)]


def _odd(sub_scale: Vec) -> Vec:
    return (sub_scale * 2 + 1).to(F32)


def iq1_s(panel: Panel, strip: Vec) -> list[Group]:
    high = panel.short(34 + strip * 2).to(I32)
    points = panel.target.gather(_grid("IQ1_S"), _indices([panel.word(2 + strip * 4)], high, width=3))
    scale = panel.half(0) * _odd(high >> 12 & 7)
    lowest = select(high >= 0x8000, const(-1 - _IQ1_SHIFT, F32), _IQ1_SHIFT - 1)
    return [Group(_nibbles(points), scale, scale * lowest)]


def iq1_m(panel: Panel, strip: Vec) -> list[Group]:
    """Each point has its own shift, by the bit above its index. So a code counts quarters from the lowest weight."""
    shifted = [point << 2 | up for up in (0x11111111, 0) for point in _grid("IQ1_M")]
    high = panel.short(32 + strip * 2).to(I32)
    codes = _nibbles(panel.target.gather(shifted, _indices([panel.word(strip * 4)], high, width=4)))
    pieces = (panel.short(48 + 2 * piece) >> 12 << 4 * piece for piece in range(4))
    block_scale = panel.target.from_half(reduce(operator.or_, pieces))
    sub_scales = panel.short(48 + strip // 2 * 2).to(I32) >> const(strip % 2 * 6, I32)
    scales = [block_scale * _odd(sub_scales >> 3 * half & 7) for half in range(2)]
    return [Group(codes[4 * half :][:4], scale * 0.25, scale * (-1 - _IQ1_SHIFT)) for half, scale in enumerate(scales)]


def _dealt_signs(signs: Vec) -> Vec:
    """From a bit for each column in order, to one in the byte and the nibble where `_grid` has its coordinate.

    That swaps a bit's byte with its place in the nibble, which then says which eight columns it belongs to.
    """
    return swapped_bits(signs, (7, 0x00AA00AA), (14, 0x0000CCCC))


def _dealt_sevens(sevens: Sequence[Vec], spare: Sequence[Vec]) -> Vec:
    """Some formats leave out every eighth sign. Four spare bits take their places, which end up as the top nibble."""
    eights = (signs & 127 | (bit & 1) << 7 for signs, bit in zip(sevens, spare, strict=True))
    return _dealt_signs(reduce(operator.or_, (signs << 8 * byte for byte, signs in enumerate(eights))))


def _dealt_sevens_and_scale(word: Vec) -> Vec:
    return _dealt_sevens([word >> 7 * point for point in range(4)], [word >> 28 + bit for bit in range(4)])


def _signs_and_spare(word: Vec) -> tuple[Vec, Vec]:
    """The missing signs are those that make the number of minuses among eight even."""
    parity = reduce(lambda folded, distance: folded ^ folded << distance, (16, 8, 4), word)
    return word ^ parity & -1 << 28, word >> 28 & 15


def _signed(panel: Panel, nibbles: Iterable[Vec], magnitudes: tuple[int, ...]) -> list[Vec]:
    """From a sign over a rank to a code, whose zero is the largest magnitude."""
    zero = max(magnitudes)
    table = [zero + sign * magnitudes[rank % len(magnitudes)] for sign in (1, -1) for rank in range(8)]
    return [panel.target.look_up(table, word) for word in nibbles]


def _unchanged(panel: Panel, stop: int) -> Fields:
    """The scale, and the words after it."""
    return {0: panel.short(0)} | {at: panel.word(at) for at in range(2, stop, 4)}


def _single_bytes(panel: Panel, start: int, stop: int) -> Fields:
    """So that a strip's own takes one load."""
    return {at: panel.bits(start, at - start, 0, 8).to(U8) for at in range(start, stop)}


def _iq2(panel: Panel, grid: str, indices: list[Vec], signs: Vec, sub_scales: list[Vec]) -> list[Group]:
    points = panel.target.gather(_grid(grid), indices)
    nibbles = _nibbles(point | signs << 3 - number & 0x88888888 for number, point in enumerate(points))
    codes = _signed(panel, nibbles, IQ2_MAGNITUDES)
    words, scale = len(codes) // len(sub_scales), panel.half(0) * 0.125
    return [Group(codes[words * group :][:words], scale * _odd(each)) for group, each in enumerate(sub_scales)]


def _sub_scale_pair(panel: Panel, start: int, strip: Vec) -> list[Vec]:
    byte = panel.byte(start + strip, U8)
    return [byte & 15, byte >> 4]


def redeal_iq2_xxs(panel: Panel) -> Fields:
    return _unchanged(panel, 66) | {at: _dealt_sevens_and_scale(panel.word(at)) for at in range(6, 66, 8)}


def iq2_xxs(panel: Panel, strip: Vec) -> list[Group]:
    signs, sub_scale = _signs_and_spare(panel.word(6 + strip * 8))
    return _iq2(panel, "IQ2_XXS", _indices([panel.word(2 + strip * 8)]), signs, [sub_scale])


def redeal_iq2_xs(panel: Panel) -> Fields:
    """A point has nine bits of index under seven signs. Dealt, a strip is IQ2_XXS's, with the ninth bits as spares."""
    fields = _unchanged(panel, 2) | _single_bytes(panel, 66, 74)
    for at in range(2, 66, 8):
        points = [panel.word(at + point // 2 * 4) >> point % 2 * 16 for point in range(4)]
        fields[at] = reduce(operator.or_, ((point & 255) << 8 * byte for byte, point in enumerate(points)))
        fields[at + 4] = _dealt_sevens([point >> 9 for point in points], [point >> 8 for point in points])
    return fields


def iq2_xs(panel: Panel, strip: Vec) -> list[Group]:
    signs, high = _signs_and_spare(panel.word(6 + strip * 8))
    indices = _indices([panel.word(2 + strip * 8)], high, width=1)
    return _iq2(panel, "IQ2_XS", indices, signs, _sub_scale_pair(panel, 66, strip))


def redeal_iq2_s(panel: Panel) -> Fields:
    signs = {at: _dealt_signs(panel.word(at)) for at in range(34, 66, 4)}
    return _unchanged(panel, 34) | signs | _single_bytes(panel, 66, 82)


def iq2_s(panel: Panel, strip: Vec) -> list[Group]:
    indices = _indices([panel.word(2 + strip * 4)], panel.byte(66 + strip, U8), width=2)
    return _iq2(panel, "IQ2_S", indices, panel.word(34 + strip * 4), _sub_scale_pair(panel, 74, strip))


def _iq3_low_bytes(panel: Panel, strip: Vec) -> list[Vec]:
    return [panel.word(start + strip * 8) for start in (2, 6)]


def _iq3_codes(panel: Panel, grid: str, indices: list[Vec], signs: Vec, magnitudes: tuple[int, ...]) -> list[Vec]:
    points = panel.target.gather(_grid(grid), indices)
    nibbles = (
        point | _moved(signs, number // 2 + number % 2 * 4, 3) & 0x08080808 for number, point in enumerate(points)
    )
    return _signed(panel, nibbles, magnitudes)


def redeal_iq3_xxs(panel: Panel) -> Fields:
    return _unchanged(panel, 66) | {at: _dealt_sevens_and_scale(panel.word(at)) for at in range(66, 98, 4)}


def iq3_xxs(panel: Panel, strip: Vec) -> list[Group]:
    signs, sub_scale = _signs_and_spare(panel.word(66 + strip * 4))
    codes = _iq3_codes(panel, "IQ3_XXS", _indices(_iq3_low_bytes(panel, strip)), signs, IQ3_XXS_MAGNITUDES)
    return [Group(codes, panel.half(0) * 0.5 * _odd(sub_scale))]


def redeal_iq3_s(panel: Panel) -> Fields:
    signs = {at: _dealt_signs(panel.word(at)) for at in range(74, 106, 4)}
    return _unchanged(panel, 66) | _single_bytes(panel, 66, 74) | signs | {106: panel.word(106)}


def iq3_s(panel: Panel, strip: Vec) -> list[Group]:
    indices = _indices(_iq3_low_bytes(panel, strip), panel.byte(66 + strip, U8), width=1)
    codes = _iq3_codes(panel, "IQ3_S", indices, panel.word(74 + strip * 4), IQ3_S_MAGNITUDES)
    return [Group(codes, panel.half(0) * _odd(panel.word(106) >> const(strip * 4, I32) & 15))]
