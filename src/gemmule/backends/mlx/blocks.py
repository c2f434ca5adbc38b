"""A number format's blocks, taken apart on the host into what MLX reads. No value is rounded.

Codes become a little-endian stream of bits. A group's scale is a factor of its block times a small integer, as the K
types store it, since whole scales and offsets would take a tenth to a half more than the file.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmule.codecs import sfp
from gemmule.codecs.formats import IQ4_VALUES, NumberFormat
from gemmule.codecs.grouped import TABLES, GroupedFormat, unpack_bits
from gemmule.codecs.tensor import Bytes

# "codes", [block, byte]. "scale" and "offset", and perhaps the "scale_steps" and "offset_steps" that they are
# multiplied by, each [block, 1 or group]. A bfloat16 is given as its bits.
Parts = dict[str, NDArray[Any]]

LARGEST_GROUP = 128  # of MLX's quantized matmul
_WIDTHS = (2, 3, 4, 5, 6, 8)  # likewise


@dataclass(frozen=True)
class Scheme:
    """A value is (code - zero) · scale + offset, or with a table, its entry · scale."""

    split: Callable[[Bytes], Parts]  # from [block, byte]
    bits: int
    group: int = 32
    zero: int = 0
    table: tuple[float, ...] | None = None


def _stream(codes: NDArray[Any], bits: int) -> Bytes:
    """Eight codes at a time: neighbours close ranks in pairs, in fours and in eights."""
    words = np.ascontiguousarray(codes).reshape(-1).view("<u8")
    for lane, mask in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0x00000000FFFFFFFF)):
        low = words & np.uint64(mask)
        words = low | (words ^ low) >> np.uint64(lane * (8 - bits))
    return words.view(np.uint8).reshape(-1, 8)[:, :bits].reshape(len(codes), -1)


def _planes(stored: Bytes, bits: int, run: int) -> Bytes:
    """GGUF's order: of each `run` bytes, first the lowest `bits` of every one, then the next."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    codes = stored.reshape(len(stored), -1, 1, run) >> shifts & np.uint8((1 << bits) - 1)
    return codes.reshape(len(stored), -1)


def _half(blocks: Bytes, at: int) -> NDArray[np.float16]:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view("<f2")


def _legacy(blocks: Bytes, bits: int, has_offset: bool = False) -> Parts:
    codes = _planes(blocks[:, -16:], 4, 16)
    if bits == 5:
        codes |= np.unpackbits(blocks[:, -20:-16], axis=1, bitorder="little") << 4
    parts: Parts = {"codes": _stream(codes, bits), "scale": _half(blocks, 0)}
    return parts | {"offset": _half(blocks, 2)} if has_offset else parts


def _q8_0(blocks: Bytes) -> Parts:
    return {"codes": blocks[:, 2:] ^ np.uint8(128), "scale": _half(blocks, 0)}


def _q2_k(blocks: Bytes) -> Parts:
    return {
        "codes": _stream(_planes(blocks[:, 16:80], 2, 32), 2),
        "scale": _half(blocks, 80),
        "scale_steps": blocks[:, :16] & 15,
        "offset": -_half(blocks, 82),
        "offset_steps": blocks[:, :16] >> 4,
    }


def _q3_k(blocks: Bytes) -> Parts:
    codes = _planes(blocks[:, 32:96], 2, 32) | _planes(blocks[:, :32], 1, 32) << 2
    steps = _planes(blocks[:, 96:104], 4, 8) | _planes(blocks[:, 104:108], 2, 4) << 4
    return {"codes": _stream(codes, 3), "scale": _half(blocks, 108), "scale_steps": steps.view(np.int8) - 32}


def _q4_or_5_k(blocks: Bytes, bits: int) -> Parts:
    codes = _planes(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _planes(blocks[:, 16:48], 1, 32) << 4
    scales, minima, rest = np.split(blocks[:, 4:16], 3, axis=1)
    return {
        "codes": _stream(codes, bits),
        "scale": _half(blocks, 0),
        "scale_steps": np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]),
        "offset": -_half(blocks, 2),
        "offset_steps": np.hstack([minima & 63, rest >> 4 | minima >> 6 << 4]),
    }


def _q6_k(blocks: Bytes) -> Parts:
    codes = _planes(blocks[:, :128], 4, 64) | _planes(blocks[:, 128:192], 2, 32) << 4
    return {"codes": _stream(codes, 6), "scale": _half(blocks, 208), "scale_steps": blocks[:, 192:208].view(np.int8)}


def _iq4_xs(blocks: Bytes) -> Parts:
    steps = unpack_bits(blocks[:, 4:8], 4, 8) | unpack_bits(blocks[:, 2:4], 2, 8) << 4
    codes = _stream(_planes(blocks[:, 8:], 4, 16), 4)
    return {"codes": codes, "scale": _half(blocks, 0), "scale_steps": steps.astype(np.int8) - 32}


def _mxfp4(blocks: Bytes) -> Parts:
    exponent_as_bfloat16 = np.maximum(blocks[:, :1].astype(np.uint16) << 7, 64)
    return {"codes": _stream(_planes(blocks[:, 1:], 4, 16), 4), "scale": exponent_as_bfloat16}


def _grouped(blocks: Bytes, stored: GroupedFormat, bits: int) -> Parts:
    codes = blocks[:, stored.codes_start :]
    if bits != stored.codes.bits:
        codes = _stream(unpack_bits(codes, stored.codes.bits, stored.block_values), bits)
    fields = stored.fields(blocks).view({"f32": "<f4", "f16": "<f2", "bf16": "<u2"}[stored.field.name])
    fields = fields.repeat(max(1, stored.block_values // LARGEST_GROUP), axis=1)
    names = ("scale", "offset") if stored.codes.has_offsets else ("scale",)
    return {"codes": codes, **dict(zip(names, np.split(fields, len(names), axis=1), strict=True))}


_SCHEMES = {
    "q4_0": Scheme(partial(_legacy, bits=4), 4, zero=8),
    "q4_1": Scheme(partial(_legacy, bits=4, has_offset=True), 4),
    "q5_0": Scheme(partial(_legacy, bits=5), 5, zero=16),
    "q5_1": Scheme(partial(_legacy, bits=5, has_offset=True), 5),
    "q8_0": Scheme(_q8_0, 8, zero=128),
    "q2_k": Scheme(_q2_k, 2, group=16),
    "q3_k": Scheme(_q3_k, 3, group=16, zero=4),
    "q4_k": Scheme(partial(_q4_or_5_k, bits=4), 4),
    "q5_k": Scheme(partial(_q4_or_5_k, bits=5), 5),
    "q6_k": Scheme(_q6_k, 6, group=16, zero=32),
    "iq4_nl": Scheme(partial(_legacy, bits=4), 4, table=IQ4_VALUES),
    "iq4_xs": Scheme(_iq4_xs, 4, table=IQ4_VALUES),
    "mxfp4": Scheme(_mxfp4, 4, table=TABLES["e2m1"].values),
    "sfp": Scheme(lambda blocks: {"codes": blocks}, 8, table=tuple(sfp.VALUES.tolist())),
}


def scheme_of(stored: NumberFormat) -> Scheme | None:
    """None for floats, and for the types that are expanded at load."""
    if not isinstance(stored, GroupedFormat):
        return _SCHEMES.get(stored.name)
    codes = stored.codes
    bits = next(width for width in _WIDTHS if width >= codes.bits)
    group = min(LARGEST_GROUP, stored.block_values // stored.groups)
    table = codes.table.values if codes.table else None
    return Scheme(partial(_grouped, stored=stored, bits=bits), bits, group, codes.zero, table)
