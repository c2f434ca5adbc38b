"""The process's one thread pool. The caller leads a launch and the pool's threads help; idle, they sleep."""

import atexit
import ctypes
import os
import sys
import threading
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmule.backends.cpu.compiler import Compiler
from gemmule.backends.cpu.kernels.kernel import SCRATCH_BYTES, Launch, ThreadState
from gemmule.backends.cpu.kernels.walk import Entry, WorkQueue
from gemmule.backends.cpu.memory import allocate
from gemmule.backends.cpu.targets import runnable_targets
from gemmule.core.errors import StateError

_NativeEntry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)  # calls release the GIL


class _Member:
    """A thread's state and scratch memory."""

    def __init__(self, index: int) -> None:
        self._scratch = allocate(SCRATCH_BYTES - 1)  # just too small for a huge page, most of which would idle
        self.state = allocate(ThreadState.SIZE * 8).view(np.int64)
        self.state[ThreadState.INDEX] = index
        self.state[ThreadState.SCRATCH] = self._scratch.ctypes.data
        self.address = self.state.ctypes.data
        self.wake = threading.Event()


class Pool:
    def __init__(self) -> None:
        compiler = Compiler(runnable_targets()[0], checked=False)
        self._lead, self._help = (_NativeEntry(compiler.address(Entry(leads))) for leads in (True, False))
        self._queue = allocate(WorkQueue.SIZE * 8).view(np.int64)
        self._queue[WorkQueue.YIELD] = ctypes.cast(_yield_function(), ctypes.c_void_p).value or 0
        self._queue_address = self._queue.ctypes.data
        self._members = [_Member(0)]
        self._helpers: list[threading.Thread] = []
        self._next_in_line, self._turn = threading.Lock(), threading.Lock()
        self._closed = False
        self.process = os.getpid()
        atexit.register(self._close)

    def run(self, launch: NDArray[np.int64]) -> None:
        """Walk a launch to its end. Launches of different models take turns."""
        threads = int(launch[Launch.THREADS])
        with ExitStack() as held:
            with self._next_in_line:  # or a thread that just had its turn would take the next one too
                held.enter_context(self._turn)
            while len(self._members) < threads and not self._closed:
                self._add_helper()
            self._queue[WorkQueue.THREADS] = 0 if self._closed else threads
            for member in self._members[1:threads]:
                if not member.wake.is_set():
                    member.wake.set()
            leader = self._members[0]
            leader.state[ThreadState.LAUNCH] = launch.ctypes.data
            self._lead(self._queue_address, leader.address)

    def _add_helper(self) -> None:
        member = _Member(len(self._members))
        thread = threading.Thread(target=self._serve, args=(member,), name="gemmule-worker", daemon=True)
        thread.start()
        self._members.append(member)
        self._helpers.append(thread)

    def _serve(self, member: _Member) -> None:
        while member.wake.wait() and not self._closed:
            self._help(self._queue_address, member.address)
            member.wake.clear()
            # A launch posted, or a close begun, just before the clear did not wake this thread.
            if self._queue[WorkQueue.LAUNCH] or self._closed:
                member.wake.set()

    def _close(self) -> None:
        """Threads must leave native code before the interpreter frees what they use."""
        if self.process != os.getpid():
            return
        self._closed = True
        self._queue[WorkQueue.THREADS] = 0  # or they would go on helping an engine that has not stopped yet
        for member in self._members:
            member.wake.set()
        for thread in self._helpers:
            thread.join()


def _yield_function() -> Any:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


_pool: Pool | None = None
_creating = threading.Lock()


def shared_pool() -> Pool:
    global _pool
    if _pool is None:
        with _creating:
            _pool = _pool or Pool()
    if _pool.process != os.getpid():
        raise StateError(
            "gemmule's threads do not survive fork(). Start child processes with the 'spawn' method, "
            "or fork before the first model is loaded."
        )
    return _pool
