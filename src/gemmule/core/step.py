"""The seam between the engine and a backend: one step over a flat batch of tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from gemmule.core.logits import Logits

PAGE_TOKENS = 32
STEP_TOKENS = 256  # unless a device wants more
FEATURE_BYTES = 256 << 20
EMBEDDED = -1  # the token id of a position whose input embedding is given

Block = tuple[int, int]  # the start and stop of positions that all see each other
# How a layer treats a two-way block: as causal text, within its window, whole, or with its window on both sides.
Blocks = Literal["ignored", "inside", "override", "around"]


@dataclass(frozen=True)
class PoolSize:
    """The KV cache's pages for all layers that have one window."""

    window: int | None
    pages: int
    idle_pages: int  # the most that are kept for prefix caching alone


@dataclass(frozen=True)
class Capacity:
    """The sizes that an engine and its backend agree on."""

    context: int
    pools: tuple[PoolSize, ...]
    step_tokens: int
    step_outputs: int  # rows of logits in a step, and so the most sequences that run at once
    block_tokens: int = 0  # the longest two-way block. It goes into a step whole, even past the two limits above
    spare_bytes: int = 0  # what full pools leave of the memory budget, for a backend to buy speed with
    feature_bytes: int = FEATURE_BYTES  # for the cache of what its encoders gave
    expert_bytes: int = 0  # for experts that are read on demand; zero if all of them are in memory


@dataclass(slots=True)
class Segment:
    """Consecutive tokens of one sequence: a chunk of its prefill, or a decoded token and any guesses after it."""

    start: int
    tokens: Sequence[int]
    page_tables: Sequence[Sequence[int]]  # per pool; entry i holds the positions from i * PAGE_TOKENS
    outputs: Sequence[int]  # the positions whose logits are wanted, ascending
    embeddings: NDArray[np.float32] | None = None  # a row for each EMBEDDED token, in order
    blocks: Sequence[Block] = ()  # those that these tokens lie in; none goes on past them

    def visible(self, window: int | None, blocks: Blocks) -> list[tuple[int, int]]:
        """For each token, the start and stop of the positions that it sees."""
        positions = range(self.start, self.start + len(self.tokens))
        visible = [(first_visible(position, window), position + 1) for position in positions]
        if blocks == "ignored":
            return visible
        for start, stop in self.blocks:
            for row in range(max(0, start - self.start), stop - self.start):
                first, _ = visible[row]
                end = min(stop, self.start + row + window) if blocks == "around" and window else stop
                visible[row] = (min(start, first) if blocks == "override" else first, end)
        return visible


class Backend(Protocol):
    def step(self, segments: Sequence[Segment]) -> list[Logits] | None:
        """Extend the cache and return the wanted logits, valid until the next step; None if it was aborted."""

    def hidden_states(self, segments: Sequence[Segment]) -> NDArray[np.float32] | None:
        """An embedder's step: a row for each token, valid until the next step; None if it was aborted."""

    def probe(self, segments: Sequence[Segment], layers: tuple[int, ...]) -> NDArray[np.float32] | None:
        """`step` for one output or more, with [outputs, layers, hidden size] hidden states in place of logits."""

    def abort(self) -> None:
        """Cut short the step that is running, if there is one. Any thread may call this."""

    def embed(self, tokens: Sequence[int]) -> NDArray[np.float32]:
        """The decoder's input for these ids."""

    def encode_views(self, views: Iterable[NDArray[np.float32]]) -> NDArray[np.float32]:
        """The image tokens of normalised [y, x, channel] arrays, one after another."""

    def encode_audio(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """The tokens of one audio clip's [frame, feature] array."""


@runtime_checkable
class PagesInMemory(Protocol):
    """A backend whose KV pages can leave it. One that is not of this kind goes without the prompt cache on disk."""

    def page_memory(self) -> Sequence[NDArray[np.uint8]]:
        """For each pool, a row of bytes for each page. A full page means the same in any row of any process."""

    def arithmetic(self) -> str:
        """All that shapes a page's bits besides the weights, the prompt and gemmule's own source."""


def flattened(segments: Sequence[Segment]) -> tuple[list[int], list[int], list[int]]:
    """A step's rows: their token ids, their positions, and the numbers of those whose logits are wanted."""
    ids: list[int] = []
    positions: list[int] = []
    outputs: list[int] = []
    for segment in segments:
        outputs += [len(ids) + position - segment.start for position in segment.outputs]
        ids += segment.tokens
        positions += range(segment.start, segment.start + len(segment.tokens))
    return ids, positions, outputs


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def first_visible(position: int, window: int | None) -> int:
    return 0 if window is None else max(0, position + 1 - window)


def furthest_stop(start: int, step_tokens: int) -> int:
    """A chunk that starts inside a page ends early, so that it never holds more pages than a whole one."""
    return min(start + step_tokens, (start // PAGE_TOKENS + pages_for(step_tokens)) * PAGE_TOKENS)


def peak_pages(tokens: int, window: int | None, step_tokens: int, block_tokens: int = 0) -> int:
    """The most pages of one pool that a sequence of this length holds at any time."""
    whole = pages_for(tokens)
    chunk = pages_for(step_tokens) + pages_for(block_tokens)
    return whole if window is None else min(whole, pages_for(max(window - 1, block_tokens)) + chunk)
