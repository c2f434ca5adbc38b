"""Where the time of a plan's runs goes, op by op."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from gemmule.backends.cpu.plan import Call, Plan, Work


@dataclass
class OpTotals:
    """Seconds are the mean of the threads'."""

    seconds: float = 0.0
    wait_seconds: float = 0.0  # at the barrier after it
    bytes_read: int = 0
    multiplications: int = 0
    arithmetic: str | None = None


@dataclass
class Recording:
    seconds: float = 0.0  # of the whole block, with the Python between the runs
    ops: dict[str, OpTotals] = field(default_factory=lambda: defaultdict(OpTotals))


@contextmanager
def recording(plan: Plan) -> Iterator[Recording]:
    """The result is complete when the block ends."""
    result = Recording()
    ticks = np.zeros((plan.threads, len(plan.calls), 2), np.int64)
    costs = [(result.ops[_name(call)], call.work) for call in plan.calls if call.work]
    in_plan = 0.0

    def count(seconds: float) -> None:
        nonlocal in_plan
        start, in_plan = time.perf_counter(), in_plan + seconds
        for totals, work in costs:
            _add(totals, work())
        result.seconds -= time.perf_counter() - start

    result.seconds -= time.perf_counter()
    with plan.timed(ticks, count):
        yield result
    result.seconds += time.perf_counter()
    # The leading thread is inside an op or a barrier for all of a run, which gives the length of a tick.
    seconds = ticks.mean(axis=0) * in_plan / max(1, ticks[0].sum())
    for call, (busy, waiting) in zip(plan.calls, seconds, strict=True):
        result.ops[_name(call)].seconds += float(busy)
        result.ops[_name(call)].wait_seconds += float(waiting)


def _name(call: Call) -> str:
    return call.label or call.kernel.body.__name__


def _add(totals: OpTotals, work: Work) -> None:
    totals.bytes_read += work.bytes_read
    totals.multiplications += work.multiplications
    totals.arithmetic = work.arithmetic
