"""The inputs of an integer matmul: int8, with a scale for each strip of 32."""

from dataclasses import dataclass
from functools import reduce

from gemmule.backends.cpu.kernels.kernel import Bytes, Count, Floats, Int, Worker
from gemmule.backends.cpu.kernels.layouts import STRIP, IntegerLayout
from gemmule.backends.cpu.kernels.maths import nearest_int
from gemmule.backends.cpu.lang import F32, I8, I32, Vec, loop, maximum, minimum, select
from gemmule.backends.cpu.targets import Target

BATCH_TOKENS = 128  # their sums for one band, 16 KB, stay in the first-level cache
SCALE_FIELD, SUM_FIELDS = 8, (9, 10)


@dataclass(frozen=True)
class Record:
    """One token's strip: 32 signed bytes, their scale, and a sum for each group of the weights that it will meet.

    With a zero point, the sum is -zero · Σ bytes, from which the dot product starts. Without one it is the float sum
    of the rounded values, which a group's offset multiplies. Records lie as [batch][strip][token], as they are read.
    """

    groups: int
    zero: int

    @staticmethod
    def of(target: Target, layout: IntegerLayout) -> "Record":
        # The wide dot product takes unsigned codes only, so signed ones are moved up by 128.
        return Record(layout.group_count, 128 if layout.signed and target.wide_byte_dot else layout.zero)

    @property
    def size(self) -> int:
        return STRIP + 4 + 4 * self.groups


def quantize(worker: Worker, x: Floats, records: Bytes, tokens: Count, strips: Int, *, record: Record) -> None:
    lanes = worker.target.lanes
    with worker.tiles(tokens) as token:
        first = token // BATCH_TOKENS * BATCH_TOKENS
        batch_size = minimum(tokens - first, BATCH_TOKENS)
        with loop(0, strips) as strip:
            values = [x.load((token * strips + strip) * STRIP + lane, lanes) for lane in range(0, STRIP, lanes)]
            # Compared as integers, a NaN is the largest, and so reaches the output through the scale.
            largest = reduce(maximum, (abs(value).view(I32) for value in values)).reduce(maximum).view(F32)
            inverse, scale = select(largest > 1e-30, 127.0 / largest, 0.0), largest * (1 / 127)
            codes = [nearest_int(value * inverse) for value in values]

            out = records.at((first * strips + strip * batch_size + token - first) * record.size)
            for index, code in enumerate(codes):
                out.view(I8).store(index * lanes, code.to(I8))
            out.view(F32).store(SCALE_FIELD, scale)
            per_group = len(codes) // record.groups
            for group in range(record.groups):
                total = reduce(Vec.__add__, codes[group * per_group :][:per_group]).sum()
                field = total * -record.zero if record.zero else total.to(F32) * scale
                out.view(field.dtype).store(SUM_FIELDS[group], field)
