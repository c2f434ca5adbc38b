"""NEON with the dot product instructions: Apple's chips, and most Arm cores since 2018."""

import ctypes
import platform
import sys
from collections.abc import Sequence

from gemmule.backends.cpu.lang import I8, I32, Vec, assembly, const, intrinsic
from gemmule.backends.cpu.targets.generic import NativeFloats

AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20


def has_dot_product() -> bool:
    """LLVM does not tell on macOS, and on Linux reads /proc/cpuinfo, which may be an emulator's host's."""
    if (sys.platform, platform.machine()) == ("linux", "aarch64"):
        return bool(ctypes.CDLL(None).getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
    return (sys.platform, platform.machine()) == ("darwin", "arm64")


class Neon(NativeFloats):
    name = "neon"
    features = ("neon", "dotprod")
    registers = 32
    integer_tile = (4, 4)
    wide_byte_dot = signed_byte_dot = True

    def pause(self) -> None:
        intrinsic("llvm.aarch64.hint", None, 1, const(1, I32))  # yield

    def pin(self, value: Vec) -> Vec:
        return assembly("", "=w,0", value)

    def look_up(self, table: Sequence[int], codes: Vec) -> Vec:
        return intrinsic("llvm.aarch64.neon.tbl1.v16i8", I8, 16, const(list(table), I8), codes.view(I8)).view(I32)

    def byte_dot(self, codes: Vec, x: Vec, total: Vec) -> Vec:
        return intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, 4, total, codes.view(I8), x.view(I8))
