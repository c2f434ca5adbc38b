"""Unpacking the four-bit floats. MXFP4 and NVFP4 have the same numbers, E2M1, under different scales."""

from gemmule.backends.cpu.kernels.panel import Group, Panel
from gemmule.backends.cpu.lang import F32, I32, U8, Index, Vec, const, select

_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)  # which makes them integers, so the scales are halved
ZERO = max(_DOUBLED)
_CODES = [ZERO + sign * magnitude for sign in (1, -1) for magnitude in _DOUBLED]


def _codes(panel: Panel, start: Index, words: int) -> list[Vec]:
    """The low nibbles are the first half of the columns."""
    return [
        panel.target.look_up(_CODES, panel.byte_field(start + 4 * word, shift, 4))
        for shift in (0, 4)
        for word in range(words)
    ]


def mxfp4(panel: Panel, _: Vec) -> list[Group]:
    exponent = panel.byte(0, U8)
    bits = select(exponent < 2, exponent + 1 << 21, exponent - 1 << 23)  # the two least are subnormal
    return [Group(_codes(panel, 1, words=4), bits.view(F32))]


def nvfp4(panel: Panel, strip: Vec) -> list[Group]:
    scales = panel.word(0) >> const(strip * 16, I32)
    return [
        Group(_codes(panel, 4 + strip * 16 + half * 8, words=2), _halved_e4m3(scales >> 8 * half & 255))
        for half in range(2)
    ]


def _halved_e4m3(byte: Vec) -> Vec:
    """As in ggml, the top bit is no sign, and the NaN counts as zero."""
    magnitude = select(byte.equals(127), 0, byte & 127)
    normal = ((magnitude << 20) + (119 << 23)).view(F32)
    return select(magnitude < 8, magnitude.to(F32) * 2.0**-10, normal)
