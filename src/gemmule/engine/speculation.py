"""Speculative decoding: guessed tokens, added to a step that has arithmetic to spare.

A guess only saves work. Each token is still sampled from its own exact logits, and the next row is read only if the
guess was that token. So no answer changes, greedy or not.
"""

from dataclasses import replace

from gemmule.core.step import Capacity, furthest_stop
from gemmule.engine.cache import PagedCache
from gemmule.engine.drafts import DraftGuesser, DraftModel
from gemmule.engine.ngrams import NgramGuesser
from gemmule.engine.scheduler import Batch
from gemmule.engine.sequence import Sequence

STEP_TOKENS = 8  # up to here, a step mostly waits for memory


class Speculator:
    def __init__(self, capacity: Capacity, cache: PagedCache, draft: DraftModel | None) -> None:
        self.draft = draft
        self._cache = cache
        self._step_tokens = capacity.step_tokens
        self._most = min(STEP_TOKENS, capacity.step_tokens, capacity.step_outputs)
        self._ngrams: dict[Sequence, NgramGuesser] = {}
        self._drafts: dict[Sequence, DraftGuesser] = {}
        self.guessed = self.confirmed = 0

    def extended(self, batch: Batch) -> Batch:
        share = (self._most - sum(len(segment.tokens) for _, segment in batch)) // len(batch)
        extended = []
        for sequence, segment in batch:
            stop = segment.start + len(segment.tokens)
            is_answering = sequence.is_decoding and stop == len(sequence.tokens)
            until = min(sequence.request.guess_until, furthest_stop(segment.start, self._step_tokens))
            most = min(share, until - stop) if is_answering else 0
            guesses = self._guess(sequence, most) if most > 0 else []
            if guesses and self._cache.extend(sequence, stop + len(guesses)):
                outputs = range(stop - 1, stop + len(guesses))
                segment = replace(segment, tokens=[*segment.tokens, *guesses], outputs=outputs)
                self.guessed += len(guesses)
            extended.append((sequence, segment))
        return extended

    def forget(self, sequence: Sequence) -> None:
        self._ngrams.pop(sequence, None)
        guesser = self._drafts.pop(sequence, None)
        if guesser:
            guesser.close()

    def _guess(self, sequence: Sequence, most: int) -> list[int]:
        if sequence not in self._ngrams:
            self._ngrams[sequence] = NgramGuesser(sequence.tokens)
            prompt = sequence.request.prompt
            if self.draft and prompt.embeddings is None and not prompt.blocks:
                self._drafts[sequence] = DraftGuesser(self.draft, sequence)
        guesses = self._ngrams[sequence].guess(most)
        if len(guesses) < 2 and sequence in self._drafts:
            return self._drafts[sequence].guess(most) or guesses
        return guesses
