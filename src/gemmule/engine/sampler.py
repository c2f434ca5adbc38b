"""From a row of logits to a token. The vocabulary is never sorted: that would cost more than a small model's step.

The order is that of transformers: bias, penalties, temperature, top-k, top-p, min-p.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gemmule.engine.sampling import Sampling
from gemmule.errors import ModelFileError, OptionError

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]
Exp = Callable[[Floats, float, float], Floats]  # (logits, top, slope) -> exp((logits - top) · slope)

FOLD = 64
BLOCK = 1024


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the model itself, before bias, penalties and temperature."""

    token: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this position, best first


class Sampler:
    def __init__(self, sampling: Sampling, prompt: Sequence[int], exp: Exp) -> None:
        """`exp` is a backend's faster way with whole vocabularies."""
        self._options, self._exp = sampling, exp
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self._history = [token for token in prompt if token >= 0] if sampling.repetition_penalty != 1 else []
        self._generated: Counter[int] = Counter()

    def sample(self, logits: Floats, allowed: Ids | None = None) -> int:
        logits, accept = self._adjusted(logits), self._options.accept_token
        if allowed is None:
            token = self._choose(logits, accept)
        elif len(allowed):
            token = int(allowed[self._choose(logits[allowed], accept and (lambda index: accept(int(allowed[index]))))])
        else:
            raise OptionError("The schema calls for text that this model's tokens cannot spell. Simplify it.")
        self._history.append(token)
        self._generated[token] += 1
        return token

    def _adjusted(self, logits: Floats) -> Floats:
        options = self._options
        recent = self._history if options.repeat_last_n < 0 else self._history[: -options.repeat_last_n - 1 : -1]
        repeats = options.repetition_penalty != 1 and recent
        counts = (options.presence_penalty or options.frequency_penalty) and self._generated
        if not (options.logit_bias or repeats or counts):
            return logits
        logits = logits.copy()
        if options.logit_bias:
            logits[list(options.logit_bias)] += np.array(list(options.logit_bias.values()))
        if repeats:
            seen, penalty = np.array(recent), options.repetition_penalty
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if counts:
            times = np.array(list(self._generated.values()))
            logits[list(self._generated)] -= options.presence_penalty + options.frequency_penalty * times
        return logits

    def _choose(self, logits: Floats, accept: Callable[[int], bool] | None) -> int:
        options = self._options
        count = 1 if options.temperature < 1e-6 else options.top_k if options.top_k > 0 else len(logits)
        best = int(logits.argmax())  # a NaN counts as the largest
        require_finite(logits[best])
        ids: Ids | None = None
        if accept:
            ids = _accepted(logits, count, accept)
        elif count < len(logits):
            ids = np.array([best]) if count == 1 else largest(logits, count)
        if ids is not None:
            logits, best = logits[ids], 0
        if not len(logits) or logits[best] == -np.inf:
            raise OptionError("accept_token and logit_bias rule out every token. Allow at least one.")
        choice = 0 if len(logits) == 1 else self._draw(logits, best)
        return choice if ids is None else int(ids[choice])

    def _draw(self, logits: Floats, best: int) -> int:
        """Draw from all candidates, and again from the likelier ones for as long as the draw falls outside the cut."""
        options = self._options
        exp = self._exp if len(logits) > BLOCK else _numpy_exp
        weights = exp(logits, float(logits[best]), 1 / options.temperature)
        ids: Ids | None = None
        ends = _block_ends(weights)
        nucleus = options.top_p * ends[-1]
        while True:
            index = _pick(weights, ends, self._random.random())
            weight, token = weights[index], index if ids is None else int(ids[index])
            if weight == 1 or (weight >= options.min_p and options.top_p == 1):
                return token
            likelier = np.flatnonzero(weights > weight)
            weights, ids = weights[likelier], likelier if ids is None else ids[likelier]
            ends = _block_ends(weights)
            if weight >= options.min_p and ends[-1] < nucleus:
                return token


def _numpy_exp(logits: Floats, top: float, slope: float) -> Floats:
    return np.exp((logits - np.float32(top)) * np.float32(slope))


def require_finite(largest_logit: float) -> None:
    if not largest_logit < np.inf:
        raise ModelFileError(
            "The model's logits are not finite: its weights hold NaN or infinity. Download it again; "
            "if it is a fine-tune, its training may have diverged."
        )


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
    else:
        ids = (
            np.flatnonzero(values >= np.partition(values, -count)[-count])
            if count < len(values)
            else np.arange(len(values))
        )
    return ids[np.argsort(-values[ids], kind="stable")[:count]]


def _accepted(logits: Floats, count: int, accept: Callable[[int], bool]) -> Ids:
    """The best `count` tokens that the filter lets through, asking about as few as possible."""
    found: list[int] = []
    asked = 0
    while len(found) < count and asked < len(logits):
        candidates = largest(logits, min(len(logits), max(count, 16 * asked, 16)))
        for token in candidates[asked:].tolist():
            if len(found) < count and accept(token):
                found.append(token)
        asked = len(candidates)
    return np.array(found, np.intp)


def logprob_of(logits: Floats, token: int, alternatives: int) -> TokenLogprob:
    require_finite(top := float(logits.max()))
    normaliser = top + float(np.log(np.exp(logits - np.float32(top)).sum(dtype=np.float64)))
    best = largest(logits, min(alternatives, len(logits))).tolist() if alternatives else []
    return TokenLogprob(token, float(logits[token]) - normaliser, {i: float(logits[i]) - normaliser for i in best})
