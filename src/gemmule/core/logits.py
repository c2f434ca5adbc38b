"""One position's logits. They stay where the backend made them, and only the sampler's candidates come to the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]
Exp = Callable[[Floats, float, float], Floats]  # (logits, top, slope) -> exp((logits - top) · slope)

FOLD = 64
BLOCK = 1024


class Logits(Protocol):
    def __len__(self) -> int: ...

    def take(self, ids: Ids | None = None) -> Floats:
        """These, or all."""

    def only(self, ids: Ids) -> "Logits": ...

    def replaced(self, ids: Ids, values: Floats) -> "Logits": ...

    def largest(self, count: int) -> tuple[Ids, Floats]:
        """Best first. A single largest is a NaN if there is one."""

    def log_total(self, top: float) -> float:
        """log Σ exp(logit). `top` is the largest."""

    def draw(self, top: float, temperature: float, top_p: float, min_p: float, random: Callable[[], float]) -> int: ...


def _numpy_exp(logits: Floats, top: float, slope: float) -> Floats:
    return np.exp((logits - np.float32(top)) * np.float32(slope))


@dataclass(slots=True)
class HostLogits:
    """The vocabulary is never sorted: that would cost more than a small model's step."""

    values: Floats
    exp: Exp = _numpy_exp  # a backend's faster way with whole vocabularies

    def __len__(self) -> int:
        return len(self.values)

    def take(self, ids: Ids | None = None) -> Floats:
        return self.values if ids is None else self.values[ids]

    def only(self, ids: Ids) -> "HostLogits":
        return HostLogits(self.values[ids], self.exp)

    def replaced(self, ids: Ids, values: Floats) -> "HostLogits":
        copy = self.values.copy()
        copy[ids] = values
        return HostLogits(copy, self.exp)

    def largest(self, count: int) -> tuple[Ids, Floats]:
        ids = self.values.argmax(0, keepdims=True) if count == 1 else largest(self.values, count)
        return ids, self.values[ids]

    def log_total(self, top: float) -> float:
        return top + float(np.log(np.exp(self.values - np.float32(top)).sum(dtype=np.float64)))

    def draw(self, top: float, temperature: float, top_p: float, min_p: float, random: Callable[[], float]) -> int:
        """Draw from all, and again from the likelier ones for as long as the draw falls outside the cut."""
        exp = self.exp if len(self) > BLOCK else _numpy_exp
        weights = exp(self.values, top, 1 / temperature)
        ids: Ids | None = None
        ends = _block_ends(weights)
        nucleus = top_p * ends[-1]
        while True:
            index = _pick(weights, ends, random())
            weight = weights[index]
            token = index if ids is None else int(ids[index])
            if weight == 1 or (weight >= min_p and top_p == 1):
                return token
            likelier = np.flatnonzero(weights > weight)
            weights = weights[likelier]
            ids = likelier if ids is None else ids[likelier]
            ends = _block_ends(weights)
            if weight >= min_p and ends[-1] < nucleus:
                return token


def _block_ends(weights: Floats) -> NDArray[np.float64]:
    """Running totals at the end of each block: a cumulative sum of every weight is far slower."""
    whole = len(weights) // BLOCK * BLOCK
    sums = np.einsum("ij->i", weights[:whole].reshape(-1, BLOCK))
    return np.cumsum(np.append(sums, weights[whole:].sum()), dtype=np.float64)


def _pick(weights: Floats, ends: NDArray[np.float64], fraction: float) -> int:
    point = fraction * ends[-1]
    block = int(ends.searchsorted(point, "right"))
    before = ends[block - 1] if block else 0.0
    running = np.cumsum(weights[block * BLOCK : (block + 1) * BLOCK], dtype=np.float64)
    point = min((point - before) / (ends[block] - before), 1 - 1e-15) * running[-1]
    return block * BLOCK + int(running.searchsorted(point, "right"))


def largest(values: Floats, count: int) -> Ids:
    """The indices of the largest values, best first; ties go to the lower index."""
    width = len(values) // FOLD
    if count <= width // 4:
        # Fold the values into columns. The best `count` column maxima bound the answer from below.
        maxima = values[: width * FOLD].reshape(FOLD, width).max(axis=0)
        bound = np.partition(maxima, -count)[-count]
        columns = np.flatnonzero(maxima >= bound)
        ids = np.append((np.arange(FOLD)[:, None] * width + columns).ravel(), np.arange(width * FOLD, len(values)))
        ids = ids[values[ids] >= bound]
    elif count < len(values):
        ids = np.flatnonzero(values >= np.partition(values, -count)[-count])
    else:
        ids = np.arange(len(values))
    return ids[np.argsort(-values[ids], kind="stable")[:count]]


def kl_divergences(reference: NDArray[np.float32], other: NDArray[np.float32]) -> NDArray[np.float64]:
    """For each row of logits, that of the other's distribution from the reference's."""
    divergences = np.empty(len(reference))
    for index, rows in enumerate(zip(reference, other, strict=True)):
        shifted = (row.astype(np.float64) - row.max() for row in rows)
        p, q = (row - np.log(np.exp(row).sum()) for row in shifted)
        divergences[index] = (np.exp(p) * (p - q)).sum()
    return divergences
