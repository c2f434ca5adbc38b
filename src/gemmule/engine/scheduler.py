"""Which tokens go into the next step. Older requests come first, and every running one moves in every step."""

from collections import deque

from gemmule.core.step import PAGE_TOKENS, Capacity, Segment, furthest_stop
from gemmule.engine.cache import PagedCache
from gemmule.engine.sequence import Sequence

Batch = list[tuple[Sequence, Segment]]

SHARED_STEP_TOKENS = 128  # while an answer is being written, which has to wait for each chunk of a prompt


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.cache = PagedCache(capacity)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._capacity = capacity

    def next_batch(self) -> Batch:
        batch: Batch = []
        tokens, outputs = self._capacity.step_tokens, self._capacity.step_outputs
        if any(len(sequence.tokens) > len(sequence.request.prompt.tokens) for sequence in self.running):
            tokens = min(tokens, max(outputs, SHARED_STEP_TOKENS, tokens // 2))
        preempted = False
        while len(batch) < len(self.running) or (tokens and outputs and not preempted and self._admit(batch)):
            sequence, later = self.running[len(batch)], len(self.running) - len(batch) - 1
            stop = self._chunk_end(sequence, tokens - later, outputs - later)
            if self.cache.extend(sequence, stop):
                segment = sequence.segment(stop)
                batch.append((sequence, segment))
                tokens = max(later, tokens - len(segment.tokens))
                outputs = max(later, outputs - max(1, len(segment.outputs)))
            else:
                self._preempt_newest()
                preempted = True
        return batch

    def remove(self, sequence: Sequence) -> None:
        queue = self.running if sequence in self.running else self.waiting
        queue.remove(sequence)
        self.cache.detach(sequence)

    def _chunk_end(self, sequence: Sequence, tokens: int, outputs: int) -> int:
        furthest = furthest_stop(sequence.computed, self._capacity.step_tokens)
        stop = min(sequence.wanted[-1] + 1, sequence.computed + tokens, furthest)
        if len(sequence.wanted) > outputs:
            stop = min(stop, sequence.wanted[outputs])
        # The tokens of a two-way block need each other's keys, so one step takes them all.
        return max([stop, *(end for _, end in sequence.blocks(stop, stop))])

    def _admit(self, batch: Batch) -> bool:
        if not self.waiting:
            return False
        sequence = self.waiting[0]
        reused = self.cache.reusable_pages(sequence)
        if self._is_being_computed(sequence, reused, batch) or not self.cache.attach(sequence, reused):
            return False
        self.running.append(self.waiting.popleft())
        return True

    @staticmethod
    def _is_being_computed(sequence: Sequence, page: int, batch: Batch) -> bool:
        """If this step fills the very page that a newcomer needs next, waiting one step saves computing it twice."""
        end = (page + 1) * PAGE_TOKENS
        return end <= sequence.wanted[0] and any(
            segment.start < end <= segment.start + len(segment.tokens)
            and other.page_key(page) == sequence.page_key(page)
            for other, segment in batch
        )

    def _preempt_newest(self) -> None:
        """It keeps its tokens, and recomputes whatever the cache has lost when its turn comes again."""
        self.preemptions += 1
        sequence = self.running.pop()
        self.cache.detach(sequence)
        self.waiting.appendleft(sequence)
