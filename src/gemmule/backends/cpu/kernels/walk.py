"""The native loops of the thread pool. No Python runs between the first op of a step and the last."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from gemmule.backends.cpu.kernels.kernel import Launch, ThreadState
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


class WorkQueue(IntEnum):
    """The int64 fields through which a pool's threads find work: a queue of one launch."""

    LAUNCH = 0  # zero when there is none
    SERIAL = 1  # counts launches
    THREADS = 2
    INSIDE = 3  # helpers that may be looking at the launch
    YIELD = 4  # the address of the system's sched_yield
    SIZE = 8


@dataclass(frozen=True)
class Entry:
    """`void (queue*, state*)`: the entry point of the thread that leads a launch, or of one that helps."""

    leads: bool

    def emit(self, module: Any, symbol: str, target: Target, checked: bool) -> None:
        with function(module, symbol, 2) as (queue, state):
            thread = _Thread(
                target,
                Buffer.from_pointer(queue, WorkQueue.SIZE * 8, I64),
                Buffer.from_pointer(state, ThreadState.SIZE * 8, I64),
            )
            if self.leads:
                thread.lead()
            else:
                thread.help()


@dataclass(frozen=True)
class _Thread:
    target: Target
    queue: Buffer
    state: Buffer

    def lead(self) -> None:
        """Post the launch in this thread's state, work on it, and return when no helper can touch it any more."""
        queue = self.queue
        launch = self.state.load(ThreadState.LAUNCH.value)
        queue.atomic_store(WorkQueue.LAUNCH.value, launch)
        queue.atomic_add(WorkQueue.SERIAL.value, 1)
        self._walk(launch)
        queue.atomic_store(WorkQueue.LAUNCH.value, 0)
        self._spin_while(lambda: queue.atomic_load(WorkQueue.INSIDE.value) > 0)

    def help(self) -> None:
        """Join every launch that is posted. Returns, to sleep in Python, when none has come for a while."""
        queue = self.queue
        seen, idle = Var(const(-1)), Var(const(0))
        with repeat_while(lambda: idle.value < IDLE_SPINS):
            serial = queue.atomic_load(WorkQueue.SERIAL.value)
            wanted = self.state.load(ThreadState.INDEX.value) < queue.atomic_load(WorkQueue.THREADS.value)
            with either(serial.differs(seen.value) & wanted) as (posted, nothing_new):
                with posted:
                    seen.value = serial
                    idle.value = const(0)
                    queue.atomic_add(WorkQueue.INSIDE.value, 1)
                    address = queue.atomic_load(WorkQueue.LAUNCH.value)
                    with when(address.differs(0)):
                        threads = Buffer.from_address(address, Launch.SIZE * 8, I64).load(Launch.THREADS.value)
                        with when(self.state.load(ThreadState.INDEX.value) < threads):
                            self._walk(address)
                    queue.atomic_add(WorkQueue.INSIDE.value, -1)
                with nothing_new:
                    self._relax(idle)

    def _walk(self, address: Vec) -> None:
        state = self.state
        launch = Buffer.from_address(address, Launch.SIZE * 8, I64)
        count = launch.load(Launch.OP_COUNT.value)
        ops = Buffer.from_address(launch.load(Launch.OPS.value), count * (Op.SIZE * 8), I64)
        state.store(ThreadState.LAUNCH.value, address)
        state.store(ThreadState.TILES_DUE.value, const(0))

        def running() -> Vec:
            return launch.atomic_load(Launch.STOP.value).equals(0)

        ticks = launch.load(Launch.TICKS.value)
        stride = launch.load(Launch.TICK_STRIDE.value)
        own_ticks = Buffer.from_address(ticks + state.load(ThreadState.INDEX.value) * stride, stride, I64)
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
            state.store(ThreadState.OP.value, index)
            call_address(op.load(Op.KERNEL.value), op.load(Op.ARGUMENTS.value), state.address)
            lap(2 * index)
            with when(op.load(Op.WAIT.value).differs(0)):
                due = state.load(ThreadState.TILES_DUE.value)
                self._spin_while(lambda: (launch.atomic_load(Launch.TILES_DONE.value) < due) & running())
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
                call_address(self.queue.load(WorkQueue.YIELD.value))
