"""The one thread on which all of MLX's work runs.

An MLX stream belongs to the thread that made it and is never freed, whereas the engine's and the callers' threads come
and go. Arrays are evaluated here before any other thread sees them.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial, wraps
from queue import SimpleQueue
from typing import ParamSpec, TypeVar

from gemmule.core.errors import OutOfMemoryError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_OUT_OF_MEMORY = ("malloc]", "Insufficient Memory")  # MLX's allocators, and Metal's command buffers


def on_worker(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The caller waits. Such a function must not call another."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        outcome: Future[Result] = Future()
        _jobs(os.getpid()).put(partial(_run, partial(function, *arguments, **keywords), outcome))
        try:
            return outcome.result()
        except RuntimeError as error:
            if not any(words in str(error) for words in _OUT_OF_MEMORY):
                raise
            raise OutOfMemoryError(
                "MLX ran out of memory. Stop other programs, or leave more room with --memory or a smaller --context."
            ) from None

    return call


def _run(work: Callable[[], Result], outcome: Future[Result]) -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)


_starting = threading.Lock()
_queues: dict[int, SimpleQueue[Callable[[], None]]] = {}  # by process, since a thread does not outlive a fork


def _jobs(process: int) -> SimpleQueue[Callable[[], None]]:
    with _starting:
        if process not in _queues:
            _queues[process] = SimpleQueue()
            threading.Thread(target=_serve, args=[_queues[process]], name="gemmule-mlx", daemon=True).start()
        return _queues[process]


def _serve(jobs: SimpleQueue[Callable[[], None]]) -> None:
    while True:
        jobs.get()()  # no variable, which would keep a closed model's weights
