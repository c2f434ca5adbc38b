"""How a memory budget becomes a context and pools of pages."""

from bisect import bisect_right
from collections.abc import Mapping

from gemmule.step import Capacity, PoolSize, pages_for, peak_pages

STEP_TOKENS = 256
STEP_OUTPUTS = 64
IDLE_BYTES = 256 << 20

PageBytes = Mapping[int | None, int]  # the size of a page, by its pool's window


def sequence_bytes(tokens: int, page_bytes: PageBytes) -> int:
    """The cache that one sequence of this length needs."""
    return sum(peak_pages(tokens, window, STEP_TOKENS) * size for window, size in page_bytes.items())


def longest_context(most: int, budget: int, page_bytes: PageBytes) -> int:
    return bisect_right(range(1, most + 1), budget, key=lambda tokens: sequence_bytes(tokens, page_bytes))


def plan_capacity(context: int, budget: int, page_bytes: PageBytes) -> Capacity:
    """Room for one sequence of the full context, and for more of them within half of the budget."""
    copies = min(STEP_OUTPUTS, max(1.0, budget / 2 / sequence_bytes(context, page_bytes)))
    spare = max(0, budget // 2 - int(copies * sequence_bytes(context, page_bytes))) // len(page_bytes)
    pools = []
    for window, size in page_bytes.items():
        one = peak_pages(context, window, STEP_TOKENS)
        # Enough to resume a conversation of any length, even after its last answer is replaced.
        idle = max(IDLE_BYTES // size, min(pages_for(context), 2 * one))
        pools.append(PoolSize(window, int(copies * one) + min(idle, spare // size), idle))
    return Capacity(context, tuple(pools), STEP_TOKENS, STEP_OUTPUTS)
