"""The number formats that weights come in."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gemmule.codecs import bf16, sfp


@dataclass(frozen=True)
class NumberFormat:
    name: str
    block_values: int
    block_bytes: int
    half_scales: tuple[int, ...] = ()  # the offsets of a block's float16 fields

    def byte_count(self, values: int) -> int:
        return values // self.block_values * self.block_bytes

    def has_finite_scales(self, rows: NDArray[np.uint8]) -> bool:
        """For a format with blocks."""
        blocks = rows.reshape(-1, self.block_bytes)
        if self.name == "mxfp4":
            return bool((blocks[:, 0] < 255).all())
        shorts = blocks.view("<u2")
        if self.name == "iq1_m":  # its float16 is spread over the top nibbles of four shorts, the exponent over two
            halves = shorts[:, -1] & 0xF000 | shorts[:, -2] >> 4 & 0x0F00
        else:
            halves = shorts[:, [offset // 2 for offset in self.half_scales]]
        return bool((halves & 0x7C00 != 0x7C00).all())

    def decode(self, rows: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Turn rows of stored bytes into rows of values."""
        match self.name:
            case "f32":
                return rows.view("<f4").astype(np.float32)
            case "f16":
                return rows.view("<f2").astype(np.float32)
            case "bf16":
                return bf16.decode(rows.view("<u2"))
            case "sfp":
                return sfp.decode(rows)
            case "i32" | "i64":
                return rows.view(f"<i{self.block_bytes}").astype(np.float32)
        import gguf  # slow to import, and the kernels unpack matrices themselves

        return np.asarray(gguf.quants.dequantize(rows, gguf.GGMLQuantizationType[self.name.upper()]), np.float32)


# For token ids, which float32 holds exactly. No weight has these.
INT32 = NumberFormat("i32", 1, 4)
INT64 = NumberFormat("i64", 1, 8)

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

FORMATS = {
    number_format.name: number_format
    for number_format in (
        NumberFormat("f32", 1, 4),
        NumberFormat("f16", 1, 2),
        NumberFormat("bf16", 1, 2),
        NumberFormat("sfp", 1, 1),
        NumberFormat("q4_0", 32, 18, (0,)),
        NumberFormat("q4_1", 32, 20, (0, 2)),
        NumberFormat("q5_0", 32, 22, (0,)),
        NumberFormat("q5_1", 32, 24, (0, 2)),
        NumberFormat("q8_0", 32, 34, (0,)),
        NumberFormat("q2_k", 256, 84, (80, 82)),
        NumberFormat("q3_k", 256, 110, (108,)),
        NumberFormat("q4_k", 256, 144, (0, 2)),
        NumberFormat("q5_k", 256, 176, (0, 2)),
        NumberFormat("q6_k", 256, 210, (208,)),
        NumberFormat("iq4_nl", 32, 18, (0,)),
        NumberFormat("iq4_xs", 256, 136, (0,)),
        NumberFormat("iq1_s", 256, 50, (0,)),
        NumberFormat("iq1_m", 256, 56),
        NumberFormat("iq2_xxs", 256, 66, (0,)),
        NumberFormat("iq2_xs", 256, 74, (0,)),
        NumberFormat("iq2_s", 256, 82, (0,)),
        NumberFormat("iq3_xxs", 256, 98, (0,)),
        NumberFormat("iq3_s", 256, 110, (0,)),
        NumberFormat("mxfp4", 32, 17),
        NumberFormat("nvfp4", 64, 36),
        NumberFormat("tq1_0", 256, 54, (52,)),
        NumberFormat("tq2_0", 256, 66, (64,)),
    )
}
