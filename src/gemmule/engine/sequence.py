"""A request's progress through the engine."""

import hashlib
from array import array
from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from gemmule.engine.request import Request
from gemmule.step import EMBEDDED, PAGE_TOKENS, Segment

NO_PAGE = -1


class Sequence:
    def __init__(self, request: Request, pools: int) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.wanted = list(request.wanted)  # positions whose logits are still to come
        self.computed = 0  # tokens whose keys and values are in the cache
        self.page_tables: list[list[int]] = [[] for _ in range(pools)]
        self.started = False
        self._embedded = [position for position, token in enumerate(self.tokens) if token == EMBEDDED]
        self._keys: list[bytes] = []

    def page_key(self, index: int) -> bytes:
        """Identifies a full page by everything that its tokens can see: each key chains from the one before."""
        while len(self._keys) <= index:
            start = len(self._keys) * PAGE_TOKENS
            digest = hashlib.blake2b(self._keys[-1] if self._keys else b"", digest_size=20)
            digest.update(array("i", self.tokens[start : start + PAGE_TOKENS]))
            if (embeddings := self._embeddings(start, start + PAGE_TOKENS)) is not None:
                digest.update(embeddings.tobytes())
            self._keys.append(digest.digest())
        return self._keys[index]

    def segment(self, stop: int) -> Segment:
        start, outputs = self.computed, self.wanted[: bisect_left(self.wanted, stop)]
        return Segment(start, self.tokens[start:stop], self.page_tables, outputs, self._embeddings(start, stop))

    def _embeddings(self, start: int, stop: int) -> NDArray[np.float32] | None:
        if self.request.embeddings is None:
            return None
        return self.request.embeddings[bisect_left(self._embedded, start) : bisect_left(self._embedded, stop)]
