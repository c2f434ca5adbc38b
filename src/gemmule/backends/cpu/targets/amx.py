"""Intel's AMX: eight registers of 16 rows by 64 bytes, and the product of two of them."""

import ctypes
import sys

from llvmlite import ir

from gemmule.backends.cpu.lang import I8, I32, U16, Buffer, Index, Vec, const, intrinsic
from gemmule.backends.cpu.lang.values import call_intrinsic

FEATURES = ("amx-tile", "amx-bf16")
ROWS, ROW_BYTES = 16, 64
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


def is_permitted() -> bool:
    """Linux kills a process that uses the registers without asking. No other system has been tried."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA)


class TileRegisters:
    """Each is named by its number. Strides count bytes."""

    scratch_words = 16

    def __init__(self, scratch: Buffer) -> None:
        self._scratch = scratch
        self._rows: list[Index] = []

    def configure(self, rows: list[Index]) -> None:
        """How many rows each register has, at least one. It clears them all."""
        self._rows = rows
        self._scratch.store(0, const([1] + [0] * 15, I32))  # the first palette
        for register, count in enumerate(rows):
            self._scratch.view(U16).store(8 + register, const(ROW_BYTES, U16))
            self._scratch.view(I8).store(48 + register, const(count).to(I8))
        call_intrinsic("llvm.x86.ldtilecfg", ir.VoidType(), [self._scratch.pointer])

    def load(self, register: int, memory: Buffer, stride: int) -> None:
        self._move("llvm.x86.tileloadd64", register, memory, stride)

    def store(self, register: int, memory: Buffer, stride: int) -> None:
        self._move("llvm.x86.tilestored64", register, memory, stride)

    def bf16_dot(self, sums: int, x: int, weights: int) -> None:
        """sums[row, column] += Σ x[row, pair] · weights[pair, column]. No row depends on another."""
        intrinsic("llvm.x86.tdpbf16ps", None, 1, *map(_named, (sums, x, weights)))

    def release(self) -> None:
        """Or the system would save them at each switch of threads."""
        intrinsic("llvm.x86.tilerelease")

    def _move(self, name: str, register: int, memory: Buffer, stride: int) -> None:
        pointer = memory.pointer_to((self._rows[register] - 1) * stride + ROW_BYTES)
        call_intrinsic(name, ir.VoidType(), [_named(register).value, pointer, const(stride).value])


def _named(register: int) -> Vec:
    return const(register, I8)
