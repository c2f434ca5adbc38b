"""Number formats for packed safetensors, whose groups and scales no GGUF type holds exactly.

A block is the scale of each of its groups, then any offsets, then its codes as a little-endian stream of bits.
Weights caches store these blocks under the formats' names.
"""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from gemmule.codecs.formats import FORMATS, NumberFormat

GROUP_SIZES = (256, 128, 64, 32, 16)
SMALLEST_BLOCK = 32

_NAME = re.compile(r"(u?int[1-8]|nf4|fp4|e2m1)_g(16|32|64|128|256)_(f32|f16|bf16)")


@dataclass(frozen=True)
class Table:
    """What 4-bit codes stand for."""

    values: tuple[float, ...]
    steps: int  # times this, each value is a signed byte, or as near one as can be


def _with_sign_bit(magnitudes: tuple[float, ...], divisor: float = 1) -> tuple[float, ...]:
    return tuple(sign * magnitude / divisor for sign in (1, -1) for magnitude in magnitudes)


# Quantiles of the normal distribution.
_NF4_BELOW = (1.0, 0.6961928010, 0.5250730515, 0.3949174881, 0.2844413817, 0.1847734302, 0.0910500363)
_NF4_ABOVE = (0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417, 0.4407098293, 0.5626170039, 0.7229568362, 1.0)
TABLES = {
    "nf4": Table((*(-value for value in _NF4_BELOW), 0.0, *_NF4_ABOVE), steps=127),
    "fp4": Table(_with_sign_bit((0, 0.0625, 8, 12, 4, 6, 2, 3), divisor=12), steps=120),
    "e2m1": Table(_with_sign_bit((0, 0.5, 1, 1.5, 2, 3, 4, 6)), steps=2),
}


@dataclass(frozen=True)
class Codes:
    """`uintN` is code · scale + offset, `intN` is (code - 2ᴺ⁻¹) · scale, and a table's is entry · scale."""

    name: str

    @property
    def table(self) -> Table | None:
        return TABLES.get(self.name)

    @property
    def bits(self) -> int:
        return 4 if self.table else int(self.name[-1])

    @property
    def has_offsets(self) -> bool:
        return self.name.startswith("uint")

    @property
    def zero(self) -> int:
        return 1 << self.bits - 1 if self.name.startswith("int") else 0

    def numbers(self, stream: NDArray[np.uint8], count: int) -> NDArray[np.float32]:
        """What the first `count` codes of each row stand for, before scaling."""
        codes = unpack_bits(stream, self.bits, count)
        if self.table:
            return np.array(self.table.values, np.float32)[codes]
        return codes - np.float32(self.zero)


def unpack_bits(stream: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    """The first `count` numbers of `bits` bits along the last axis."""
    byte, shift = np.divmod(np.arange(count) * bits, 8)
    codes = stream[..., byte] >> shift.astype(np.uint8)
    if 8 % bits:
        following = stream[..., np.minimum(byte + 1, stream.shape[-1] - 1)]
        codes |= following << 1 << (7 - shift).astype(np.uint8)
    return np.asarray(codes & (1 << bits) - 1, np.uint8)


@dataclass(frozen=True, kw_only=True)
class GroupedFormat(NumberFormat):
    codes: Codes
    groups: int  # in a block
    field: NumberFormat  # of the scales and offsets

    def byte_count(self, values: int) -> int:
        """A row may end inside its last block, whose rest is zeros."""
        return -(-values // self.block_values) * self.block_bytes

    @property
    def codes_start(self) -> int:
        return self.block_bytes - self.block_values * self.codes.bits // 8

    def fields(self, rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Each block's scales and offsets."""
        return np.ascontiguousarray(rows.reshape(-1, self.block_bytes)[:, : self.codes_start])

    def has_finite_scales(self, rows: NDArray[np.uint8]) -> bool:
        return bool(np.isfinite(self.field.decode(self.fields(rows))).all())

    def decode(self, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
        fields = self.field.decode(self.fields(rows))[..., None]
        stream = rows.reshape(-1, self.block_bytes)[:, self.codes_start :]
        numbers = self.codes.numbers(stream, self.block_values)
        values = numbers.reshape(-1, self.groups, self.block_values // self.groups) * fields[:, : self.groups]
        if self.codes.has_offsets:
            values += fields[:, self.groups :]
        return values.reshape(*rows.shape[:-1], rows.shape[-1] // self.block_bytes * self.block_values)


@cache
def grouped_format(codes: Codes, group_size: int, field: NumberFormat) -> GroupedFormat:
    values = max(group_size, SMALLEST_BLOCK)
    groups = values // group_size
    size = groups * (1 + codes.has_offsets) * field.block_bytes + values * codes.bits // 8
    name = f"{codes.name}_g{group_size}_{field.name}"
    return GroupedFormat(name, values, size, codes=codes, groups=groups, field=field)


def format_named(name: str) -> NumberFormat:
    """One of these, or of `FORMATS`."""
    match = _NAME.fullmatch(name)
    return grouped_format(Codes(match[1]), int(match[2]), FORMATS[match[3]]) if match else FORMATS[name]
