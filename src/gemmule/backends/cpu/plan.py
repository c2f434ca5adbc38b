"""A plan: kernel calls recorded once, as a table that the pool walks natively at every step."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.kernels.kernel import ARGUMENT_WORDS, Job, Kernel, argument_kinds
from gemmule.backends.cpu.kernels.layouts import padded
from gemmule.backends.cpu.memory import allocate
from gemmule.backends.cpu.pool import shared_pool


@dataclass(frozen=True, eq=False)
class Temporary:
    """Memory that lives from the first call that names it to the last; then another may take its place."""

    byte_count: int


Argument: TypeAlias = NDArray[Any] | Temporary | int | float


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    arguments: Sequence[Argument]
    wait: bool = True  # False lets the next call start at once; it must not depend on this one


class Plan:
    def __init__(self, compiler: Compiler, threads: int, calls: Sequence[Call], results: Sequence[Temporary] = ()):
        self._calls = calls  # keeps alive every array whose address is in the table
        self.memory = _place(calls, results)
        words = [self._encode(call) for call in calls]
        self._words = np.array([word for call in words for word in call], np.int64)
        starts = self._words.ctypes.data + 8 * np.cumsum([0, *map(len, words[:-1])])
        self._ops = np.array(
            [(compiler.address(call.kernel), start, call.wait) for call, start in zip(calls, starts, strict=True)],
            np.int64,
        )
        self._cursors = np.zeros((threads, padded(len(calls)) + 32), np.int32)
        self._job = allocate(Job.SIZE * 8).view(np.int64)
        self._job[[Job.OPS, Job.OP_COUNT, Job.THREADS]] = self._ops.ctypes.data, len(calls), threads
        self._job[[Job.CURSORS, Job.CURSOR_STRIDE]] = self._cursors.ctypes.data, self._cursors.shape[1]

    def run(self) -> bool:
        """Returns False if the run was aborted."""
        self._cursors.fill(0)
        self._job[Job.STOP :] = 0
        shared_pool().run(self._job)
        if fault := self._job[Job.FAULT]:
            raise IndexError(f"{self._calls[fault - 1].kernel} went outside a buffer")
        return not self._job[Job.STOP]

    def abort(self) -> None:
        self._job[Job.STOP] = 1

    def _encode(self, call: Call) -> list[int]:
        words = []
        for kind, argument in zip(argument_kinds(call.kernel.body), call.arguments, strict=True):
            value = self.memory[argument] if isinstance(argument, Temporary) else argument
            if isinstance(value, np.ndarray):
                if not value.flags.c_contiguous:
                    raise ValueError(f"{call.kernel} needs contiguous arrays")
                words += [value.ctypes.data, value.nbytes]
            else:
                word = struct.unpack("q", struct.pack("d", value))[0] if kind == "float" else int(value)
                words += [word] * ARGUMENT_WORDS
        return words


def _place(calls: Sequence[Call], results: Sequence[Temporary]) -> dict[Temporary, NDArray[np.uint8]]:
    uses = [[argument for argument in call.arguments if isinstance(argument, Temporary)] for call in calls]
    last_use = {temporary: index for index, used in enumerate([*uses, results]) for temporary in used}
    memory: dict[Temporary, NDArray[np.uint8]] = {}
    free: defaultdict[int, list[NDArray[np.uint8]]] = defaultdict(list)
    ended: list[Temporary] = []
    for index, (call, used) in enumerate(zip(calls, uses, strict=True)):
        for temporary in dict.fromkeys(used):
            if temporary not in memory:
                spare = free[temporary.byte_count]
                memory[temporary] = spare.pop() if spare else allocate(temporary.byte_count)
            if last_use[temporary] == index:
                ended.append(temporary)
        while call.wait and ended:
            temporary = ended.pop()
            free[temporary.byte_count].append(memory[temporary])
    return memory
