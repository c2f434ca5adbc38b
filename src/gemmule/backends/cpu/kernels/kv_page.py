"""How one head's keys and values lie in a page of the KV cache.

Keys are [dimension][token] and values [strip][token][32 dimensions], so that both halves of attention are the same
float tile, 32 sums wide. A paired cache holds bfloat16, two to a word, as their dot product wants them: neighbouring
dimensions of a key, and one dimension of neighbouring tokens' values.
"""

import math
from dataclasses import dataclass

from gemmule.backends.cpu.kernels.layouts import STRIP, padded
from gemmule.backends.cpu.kernels.maths import nearest_bf16
from gemmule.backends.cpu.lang import F32, U16, Buffer, DType, Index, Vec, maximum, minimum
from gemmule.backends.cpu.targets import Target
from gemmule.core.step import PAGE_TOKENS

HALF_MAX = 65504.0


@dataclass(frozen=True)
class Heads:
    """The shape of one layer's grouped-query attention: several query heads share each head of keys and values."""

    queries: int
    keys: int
    size: int
    half_cache: bool
    paired: bool = False

    @property
    def group(self) -> int:
        """Query heads that share a key head."""
        return self.queries // self.keys

    @property
    def padded_size(self) -> int:
        return padded(self.size)

    @property
    def query_stride(self) -> int:
        return padded(self.queries * self.size)

    @property
    def cache_dtype(self) -> DType:
        return U16 if self.half_cache else F32

    @property
    def page_bytes(self) -> int:
        return self.keys * (self.size + self.padded_size) * PAGE_TOKENS * self.cache_dtype.size

    def lanes(self, target: Target) -> int:
        """The widest vector that divides half a head."""
        return math.gcd(target.lanes, self.size // 2)

    def keys_in(self, page: Buffer, head: Index) -> Buffer:
        return page.view(self.cache_dtype).at(head * ((self.size + self.padded_size) * PAGE_TOKENS))

    def values_in(self, page: Buffer, head: Index, strip: Index) -> Buffer:
        return self.keys_in(page, head).at((strip * STRIP + self.size) * PAGE_TOKENS)

    def to_cache(self, target: Target, x: Vec) -> Vec:
        """Saturates: an infinity would turn even a masked position's zero weight into NaN."""
        if not self.half_cache:
            return x
        bounded = minimum(maximum(x, -HALF_MAX), HALF_MAX)
        return nearest_bf16(bounded) if self.paired else target.to_half(bounded)

    def place(self, line: Vec, lane: Vec) -> Vec:
        """Among the keys, of a dimension and a token. In a strip of values, of a token and a dimension."""
        return line // 2 * (2 * STRIP) + lane * 2 + line % 2 if self.paired else line * STRIP + lane

    def factors(self, target: Target, stored: Buffer, k: Vec, lane: int) -> Vec:
        """A register of the float tile's weights."""
        if self.paired:
            return stored.view(F32).load(k * STRIP + lane, target.lanes)
        loaded = stored.load(k * STRIP + lane, target.lanes)
        return target.from_half(loaded) if self.half_cache else loaded
