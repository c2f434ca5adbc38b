"""The rounded inputs of a matmul: int8 with a scale for each strip of 32, or bfloat16."""

from dataclasses import dataclass
from functools import reduce

from gemmule.backends.cpu.kernels.kernel import Bytes, Count, Floats, Int, Worker
from gemmule.backends.cpu.kernels.layouts import STRIP, IntegerLayout, Layout
from gemmule.backends.cpu.kernels.maths import nearest_bf16, nearest_int
from gemmule.backends.cpu.lang import F32, I8, I16, I32, U16, Buffer, Vec, loop, maximum, minimum, select
from gemmule.backends.cpu.targets import Target

BATCH_TOKENS = 128  # their sums for one band, 16 KB, stay in the first-level cache
SCALE_FIELD, SUM_FIELDS = 8, (9, 10)


@dataclass(frozen=True)
class Place:
    """One strip of one token, among all of a step's."""

    token: Vec
    tokens: Vec
    strip: Vec
    strips: Vec

    @property
    def by_strip(self) -> Vec:
        """Its number, where they lie as [batch][strip][token]."""
        first = self.token // BATCH_TOKENS * BATCH_TOKENS
        return first * self.strips + self.strip * minimum(self.tokens - first, BATCH_TOKENS) + self.token - first


@dataclass(frozen=True)
class Record:
    """One token's strip: 32 signed bytes, their scale, and a sum for each group of the weights that it will meet.

    With a zero point, the sum is -zero · Σ bytes, from which the dot product starts. Without one it is the float sum
    of the rounded values, which a group's offset multiplies. Records lie as [batch][strip][token], as they are read.

    Without a wide dot product, two neighbouring products meet in 16 bits. Codes of a whole byte fit there only with
    `bounded_pairs`: a scale at which the sum of two neighbours is a byte too. That saves moving each code's sign.
    With `paired_sums`, the first field has both groups' Σ bytes in 16 bits each, to meet the groups' sub-scales.
    """

    groups: int
    zero: int
    bounded_pairs: bool = False
    paired_sums: bool = False

    @staticmethod
    def of(target: Target, layout: IntegerLayout) -> "Record":
        # x86's dot product takes unsigned codes only, so signed ones are moved up by 128.
        if layout.signed and not target.signed_byte_dot:
            return Record(layout.group_count, 128, bounded_pairs=not target.wide_byte_dot)
        # Sums that last through both groups would not fit AVX2's registers.
        paired = layout.sub_scaled and not target.wide_byte_dot and target.registers > 16
        return Record(layout.group_count, layout.zero, paired_sums=paired)

    @property
    def size(self) -> int:
        return STRIP + 4 + 4 * self.groups

    def store(self, records: Buffer, place: Place, values: list[Vec]) -> None:
        lanes = values[0].lanes
        out = records.at(place.by_strip * self.size)
        codes, scale = self._int8(values)
        for index, code in enumerate(codes):
            out.view(I8).store(index * lanes, code.to(I8))
        out.view(F32).store(SCALE_FIELD, scale)
        per_group = len(codes) // self.groups
        for group in range(self.groups):
            total = reduce(Vec.__add__, codes[group * per_group :][:per_group]).sum()
            if self.paired_sums:
                out.view(I16).store(2 * SUM_FIELDS[0] + group, total.to(I16))
                continue
            field = total * -self.zero if self.zero else total.to(F32) * scale
            out.view(field.dtype).store(SUM_FIELDS[group], field)

    def rounded(self, values: list[Vec]) -> list[Vec]:
        codes, scale = self._int8(values)
        return [code.to(F32) * scale for code in codes]

    def _int8(self, values: list[Vec]) -> tuple[list[Vec], Vec]:
        bounded = list(values)
        if self.bounded_pairs:
            bounded += [value + value.shuffle([lane ^ 1 for lane in range(value.lanes)]) for value in values]
        # Compared as integers, a NaN is the largest, and so reaches the output through the scale.
        largest = reduce(maximum, (abs(value).view(I32) for value in bounded)).reduce(maximum).view(F32)
        inverse = select(largest > 1e-30, 127.0 / largest, 0.0)
        return [nearest_int(value * inverse) for value in values], largest * (1 / 127)


@dataclass(frozen=True)
class Bfloats:
    """Plain rows of bfloat16, or else strips that lie as records do."""

    by_strip: bool = False
    size: int = 2 * STRIP

    def store(self, rows: Buffer, place: Place, values: list[Vec]) -> None:
        number = place.by_strip if self.by_strip else place.token * place.strips + place.strip
        for index, value in enumerate(values):
            rows.view(U16).store(number * STRIP + index * value.lanes, nearest_bf16(value))

    def rounded(self, values: list[Vec]) -> list[Vec]:
        return [(nearest_bf16(value).to(I32) << 16).view(F32) for value in values]


Rounding = Record | Bfloats


def rounding_for(target: Target, layout: Layout) -> Rounding | None:
    """What the fastest matmul with this layout takes; None is float32."""
    if isinstance(layout, IntegerLayout):
        return Record.of(target, layout)
    takes_bf16 = {"bf16": target.has_bf16_dot, "sfp": target.multiplies_in_bf16}
    return Bfloats(by_strip=target.tile_registers is not None) if takes_bf16.get(layout.name) else None


def quantize(worker: Worker, x: Floats, out: Bytes, tokens: Count, strips: Int, *, rounding: Rounding) -> None:
    lanes = worker.target.lanes
    with worker.tiles(tokens) as token, loop(0, strips) as strip:
        values = [x.load((token * strips + strip) * STRIP + lane, lanes) for lane in range(0, STRIP, lanes)]
        rounding.store(out, Place(token, tokens, strip, strips), values)
