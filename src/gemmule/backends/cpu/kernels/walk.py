"""The native loops of the thread pool. No Python runs between the first op of a step and the last."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from gemmule.backends.cpu.kernels.kernel import Job, Seat
from gemmule.backends.cpu.lang import I64, Buffer, Var, Vec, const, either, intrinsic, loop, repeat_while, when
from gemmule.backends.cpu.lang.function import function
from gemmule.backends.cpu.lang.memory import call_address
from gemmule.backends.cpu.targets import Target

SPINS_BEFORE_YIELD = 1000
IDLE_SPINS = 4000  # a few milliseconds: long enough to bridge the Python between two steps


class Op(IntEnum):
    """The int64 fields of one entry in a plan."""

    KERNEL = 0
    ARGUMENTS = 1
    WAIT = 2  # the next op may start only when this one, and all before it, are done
    SIZE = 3


class Board(IntEnum):
    """The int64 fields through which a pool's threads find work."""

    JOB = 0  # zero when there is none
    SERIAL = 1  # counts jobs
    THREADS = 2
    INSIDE = 3  # helpers that may be looking at the job
    YIELD = 4  # the address of the system's sched_yield
    SIZE = 8


@dataclass(frozen=True)
class Entry:
    """`void (board*, seat*)`: the entry point of the thread that leads a job, or of one that helps."""

    leads: bool

    def emit(self, module: Any, symbol: str, target: Target, checked: bool) -> None:
        with function(module, symbol, 2) as (board, seat):
            thread = _Thread(
                target, Buffer.from_pointer(board, Board.SIZE * 8, I64), Buffer.from_pointer(seat, Seat.SIZE * 8, I64)
            )
            thread.lead() if self.leads else thread.help()


@dataclass(frozen=True)
class _Thread:
    target: Target
    board: Buffer
    seat: Buffer

    def lead(self) -> None:
        """Post the job in this thread's seat, work on it, and return when no helper can touch it any more."""
        board, job = self.board, self.seat.load(Seat.JOB.value)
        board.atomic_store(Board.JOB.value, job)
        board.atomic_add(Board.SERIAL.value, 1)
        self._walk(job)
        board.atomic_store(Board.JOB.value, 0)
        self._spin_while(lambda: board.atomic_load(Board.INSIDE.value) > 0)

    def help(self) -> None:
        """Join every job that is posted. Returns, to sleep in Python, when none has come for a while."""
        board = self.board
        seen, idle = Var(const(-1)), Var(const(0))
        with repeat_while(lambda: idle.value < IDLE_SPINS):
            serial = board.atomic_load(Board.SERIAL.value)
            wanted = self.seat.load(Seat.INDEX.value) < board.atomic_load(Board.THREADS.value)
            with either(serial.differs(seen.value) & wanted) as (posted, nothing_new):
                with posted:
                    seen.value, idle.value = serial, const(0)
                    board.atomic_add(Board.INSIDE.value, 1)
                    address = board.atomic_load(Board.JOB.value)
                    with when(address.differs(0)):
                        threads = Buffer.from_address(address, Job.SIZE * 8, I64).load(Job.THREADS.value)
                        with when(self.seat.load(Seat.INDEX.value) < threads):
                            self._walk(address)
                    board.atomic_add(Board.INSIDE.value, -1)
                with nothing_new:
                    self._relax(idle)

    def _walk(self, address: Vec) -> None:
        seat, job = self.seat, Buffer.from_address(address, Job.SIZE * 8, I64)
        count = job.load(Job.OP_COUNT.value)
        ops = Buffer.from_address(job.load(Job.OPS.value), count * (Op.SIZE * 8), I64)
        seat.store(Seat.JOB.value, address)
        seat.store(Seat.TILES_DUE.value, const(0))

        def running() -> Vec:
            return job.atomic_load(Job.STOP.value).equals(0)

        ticks = job.load(Job.TICKS.value)
        own_ticks = Buffer.from_address(ticks + seat.load(Seat.INDEX.value) * count * 16, count * 16, I64)
        last = Var(const(0))

        def lap(slot: Vec | None) -> None:
            with when(ticks.differs(0)):
                now = intrinsic("llvm.readcyclecounter", I64)
                if slot is not None:
                    own_ticks.store(slot, own_ticks.load(slot) + now - last.value)
                last.value = now

        lap(None)
        with loop(0, count) as index, when(running()):
            op = ops.at(index * Op.SIZE.value)
            seat.store(Seat.OP.value, index)
            call_address(op.load(Op.KERNEL.value), op.load(Op.ARGUMENTS.value), seat.address)
            lap(2 * index)
            with when(op.load(Op.WAIT.value).differs(0)):
                due = seat.load(Seat.TILES_DUE.value)
                self._spin_while(lambda: (job.atomic_load(Job.TILES_DONE.value) < due) & running())
                lap(2 * index + 1)

    def _spin_while(self, condition: Callable[[], Vec]) -> None:
        spins = Var(const(0))
        with repeat_while(condition):
            self._relax(spins)

    def _relax(self, spins: Var) -> None:
        spins.value += 1
        with either(spins.value < SPINS_BEFORE_YIELD) as (briefly, long):
            with briefly:
                self.target.pause()
            with long:
                call_address(self.board.load(Board.YIELD.value))
