"""How a memory budget becomes a context and the KV cache's pools of pages."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from gemmule.core.step import STEP_TOKENS, Capacity, PoolSize, pages_for, peak_pages

STEP_OUTPUTS = 64
IDLE_BYTES = 256 << 20


@dataclass(frozen=True)
class CacheShape:
    page_bytes: Mapping[int | None, int]  # the size of a page, by its pool's window
    longest_block: Callable[[int], int]  # in a context of this length
    step_tokens: int = STEP_TOKENS

    def sequence_bytes(self, context: int) -> int:
        """What one sequence needs to fill a context."""
        return sum(self._pages(context, window) * size for window, size in self.page_bytes.items())

    def longest_context(self, most: int, budget: int) -> int:
        return bisect_right(range(1, most + 1), budget, key=self.sequence_bytes)

    def capacity(self, context: int, budget: int) -> Capacity:
        """Room for one sequence of the full context, and for more of them within half of the budget."""
        copies = min(STEP_OUTPUTS, max(1.0, budget / 2 / self.sequence_bytes(context)))
        spare = max(0, budget // 2 - int(copies * self.sequence_bytes(context))) // len(self.page_bytes)
        pools = []
        for window, size in self.page_bytes.items():
            one = self._pages(context, window)
            # Enough to resume a conversation of any length, even after its last answer is replaced.
            idle = max(IDLE_BYTES // size, min(pages_for(context), 2 * one))
            pools.append(PoolSize(window, int(copies * one) + min(idle, spare // size), idle))
        left = max(0, budget - sum(pool.pages * self.page_bytes[pool.window] for pool in pools))
        return Capacity(context, tuple(pools), self.step_tokens, STEP_OUTPUTS, self.longest_block(context), left)

    def _pages(self, context: int, window: int | None) -> int:
        return peak_pages(context, window, self.step_tokens, self.longest_block(context))
