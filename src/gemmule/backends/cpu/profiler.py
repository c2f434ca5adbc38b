"""Where the time of a plan's runs goes, op by op."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
def recording(plans: Sequence[Plan]) -> Iterator[Recording]:
    """The result is complete when the block ends."""
    result = Recording()
    with ExitStack() as stack:
        for plan in plans:
            stack.enter_context(_adding_to(result, plan))
        result.seconds -= time.perf_counter()
        yield result
        result.seconds += time.perf_counter()


@contextmanager
def _adding_to(result: Recording, plan: Plan) -> Iterator[None]:
    ticks = np.zeros((plan.threads, len(plan.calls), 2), np.int64)
    names = [_name(call) for call in plan.calls]
    in_plan = 0.0
    most_ops = 0

    def count(seconds: float, ops: int) -> None:
        nonlocal in_plan, most_ops
        start = time.perf_counter()
        in_plan += seconds
        most_ops = max(most_ops, ops)
        for name, call in zip(names, plan.calls[:ops], strict=False):
            if call.work:
                _add(result.ops[name], call.work())
        result.seconds -= time.perf_counter() - start

    with plan.timed(ticks, count):
        yield
    # The leading thread is inside an op or a barrier for all of a run, which gives the length of a tick.
    seconds = ticks.mean(axis=0) * in_plan / max(1, ticks[0].sum())
    for name, (busy, waiting) in zip(names, seconds[:most_ops], strict=False):
        result.ops[name].seconds += float(busy)
        result.ops[name].wait_seconds += float(waiting)


def _name(call: Call) -> str:
    return call.label or call.kernel.body.__name__


def _add(totals: OpTotals, work: Work) -> None:
    totals.bytes_read += work.bytes_read
    totals.multiplications += work.multiplications
    totals.arithmetic = work.arithmetic
