"""A plan: kernel calls recorded once, as a table that the pool walks natively at every step."""

import bisect
import itertools
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.kernels.kernel import ARGUMENT_WORDS, Kernel, Launch, argument_kinds
from gemmule.backends.cpu.kernels.layouts import padded
from gemmule.backends.cpu.memory import allocate
from gemmule.backends.cpu.pool import shared_pool

WAITS_PER_PIECE = 8


@dataclass(frozen=True, eq=False)
class Temporary:
    """Memory that lives from the first call that names it to the last; then another may take its place."""

    byte_count: int


Argument: TypeAlias = NDArray[Any] | Temporary | int | float


class Work(NamedTuple):
    bytes_read: int  # of weights or of the cache, once each
    multiplications: int
    arithmetic: str


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    arguments: Sequence[Argument]
    wait: bool = True  # False lets the next call start at once; it must not depend on this one
    label: str | None = None  # for the profiler, like `work`
    work: Callable[[], Work] | None = None  # what the last run asked of it


class Plan:
    def __init__(
        self,
        compiler: Compiler,
        threads: int,
        calls: Sequence[Call],
        results: Sequence[Temporary] = (),
        borrowed: Sequence[NDArray[np.uint8]] = (),
    ):
        """`borrowed` are the `buffers` of a plan that never runs at the same time."""
        self.threads = threads
        self.calls = calls  # keeps alive every array whose address is in the table
        self.memory, self.buffers = _place(calls, results, borrowed)
        words = [self._encode(call) for call in calls]
        self._words = np.array([word for call in words for word in call], np.int64)
        starts = self._words.ctypes.data + 8 * np.cumsum([0, *map(len, words[:-1])])
        self._ops = np.array(
            [(compiler.address(call.kernel), start, call.wait) for call, start in zip(calls, starts, strict=True)],
            np.int64,
        )
        self._cursors = np.zeros((threads, padded(len(calls)) + 32), np.int32)
        self._launch = allocate(Launch.SIZE * 8).view(np.int64)
        self._launch[Launch.THREADS] = threads
        self._launch[Launch.CURSORS] = self._cursors.ctypes.data
        self._launch[Launch.CURSOR_STRIDE] = self._cursors.shape[1]
        self._after_run: Callable[[float, int], None] | None = None

    def run(self, first: int = 0, stop: int | None = None) -> bool:
        """Returns False if the run was aborted."""
        ops = self._ops[first:stop]
        self._cursors.fill(0)
        self._launch[Launch.STOP :] = 0
        self._launch[Launch.OPS] = ops.ctypes.data
        self._launch[Launch.OP_COUNT] = len(ops)
        start = time.perf_counter()
        shared_pool().run(self._launch)
        if self._after_run:
            self._after_run(time.perf_counter() - start, len(ops))
        fault = self._launch[Launch.FAULT]
        if fault:
            raise IndexError(f"{self.calls[first + fault - 1].kernel} went outside a buffer")
        return not self._launch[Launch.STOP]

    def run_in_pieces(self) -> None:
        """For a long plan: between its pieces, other plans get their turn and Python sees Ctrl-C."""
        stops = [index + 1 for index, call in enumerate(self.calls) if call.wait]
        for first, stop in itertools.pairwise([0, *stops[WAITS_PER_PIECE:-1:WAITS_PER_PIECE], len(self.calls)]):
            self.run(first, stop)

    @contextmanager
    def timed(self, ticks: NDArray[np.int64], after_run: Callable[[float, int], None]) -> Iterator[None]:
        """Runs from the first op add to ticks[thread, op] what was spent in the op, and at the barrier after it.

        `after_run` gets their seconds and their number of ops.
        """
        self._launch[Launch.TICKS] = ticks.ctypes.data
        self._launch[Launch.TICK_STRIDE] = ticks.strides[0]
        self._after_run = after_run
        try:
            yield
        finally:
            self._launch[Launch.TICKS] = 0
            self._after_run = None

    def abort(self) -> None:
        self._launch[Launch.STOP] = 1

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


def _place(
    calls: Sequence[Call], results: Sequence[Temporary], borrowed: Sequence[NDArray[np.uint8]]
) -> tuple[dict[Temporary, NDArray[np.uint8]], list[NDArray[np.uint8]]]:
    """Each temporary's memory, and the buffers that it all lies in."""
    uses = [[argument for argument in call.arguments if isinstance(argument, Temporary)] for call in calls]
    last_use = {temporary: index for index, used in enumerate([*uses, results]) for temporary in used}
    memory: dict[Temporary, NDArray[np.uint8]] = {}
    homes: dict[Temporary, NDArray[np.uint8]] = {}
    free = sorted(borrowed, key=len)  # smallest first
    ended: list[Temporary] = []
    for index, (call, used) in enumerate(zip(calls, uses, strict=True)):
        for temporary in dict.fromkeys(used):
            if temporary not in memory:
                fit = bisect.bisect_left(free, temporary.byte_count, key=len)
                homes[temporary] = free.pop(fit) if fit < len(free) else allocate(temporary.byte_count)
                memory[temporary] = homes[temporary][: temporary.byte_count]
            if last_use[temporary] == index:
                ended.append(temporary)
        while call.wait and ended:
            bisect.insort(free, homes[ended.pop()], key=len)
    return memory, list({id(home): home for home in homes.values()}.values())
