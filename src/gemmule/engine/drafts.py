"""Speculative decoding with a draft model: a small one of the same vocabulary guesses the next tokens."""

from dataclasses import dataclass

from gemmule.core.step import Backend, Capacity, Segment, furthest_stop
from gemmule.engine.cache import PagedCache
from gemmule.engine.ngrams import LEARNING_RATE, WORTHWHILE
from gemmule.engine.sequence import Sequence

RETRY_EVERY = 16  # steps, for a draft that has been missing


@dataclass(frozen=True)
class DraftModel:
    backend: Backend
    capacity: Capacity
    vocabulary_size: int  # the ids that both models have
    cache: PagedCache


class DraftGuesser:
    """Follows one sequence in the draft's own cache. Only tokens that are certain are committed there."""

    def __init__(self, model: DraftModel, followed: Sequence) -> None:
        self._model = model
        self._own = Sequence(followed.request, len(model.capacity.pools))
        self._own.tokens = followed.tokens
        self._attached = False
        self._last: tuple[int, list[int]] = (0, [])  # where the latest guesses began
        self._chance = 0.8  # the acceptance rate, as a moving average
        self._rested = 0

    def guess(self, most: int) -> list[int]:
        model, own = self._model, self._own
        length = len(own.tokens)
        guesses: list[int] = []
        wanted = min(most, model.capacity.context - length, self._worthwhile())
        segment = self._unread() if wanted > 0 else None
        while segment:
            stop = segment.start + len(segment.tokens)
            if not model.cache.extend(own, stop):
                break
            logits = model.backend.step([segment])
            if logits is None:
                break
            if not guesses:
                model.cache.commit(own, stop)
            if not logits:  # a long prompt is read a chunk at a time, so that other answers go on
                break
            ids, _ = logits[0].largest(1)
            if ids[0] >= model.vocabulary_size:
                break
            guesses.append(int(ids[0]))
            segment = Segment(stop, guesses[-1:], own.page_tables, [stop]) if len(guesses) < wanted else None
        self._last = (length, guesses)
        return guesses

    def close(self) -> None:
        self._model.cache.detach(self._own)

    def _unread(self) -> Segment | None:
        model, own = self._model, self._own
        own.wanted = [len(own.tokens) - 1]
        self._attached = self._attached or model.cache.attach(own, model.cache.cached_prefix_pages(own))
        stop = min(len(own.tokens), furthest_stop(own.computed, model.capacity.step_tokens))
        if not self._attached or stop <= own.computed or max(own.tokens[own.computed : stop]) >= model.vocabulary_size:
            return None
        return own.segment(stop)

    def _worthwhile(self) -> int:
        start, guesses = self._last
        self._last = (0, [])
        for guess, token in zip(guesses, self._own.tokens[start:], strict=False):
            self._chance += LEARNING_RATE * ((guess == token) - self._chance)
            if guess != token:
                break
        count = sum(self._chance**power >= WORTHWHILE for power in range(1, 8))
        self._rested = 0 if count else self._rested + 1
        return count or int(self._rested % RETRY_EVERY == 0)
