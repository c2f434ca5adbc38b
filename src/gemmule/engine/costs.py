"""How long a step takes, by its number of tokens, learned from the steps that run.

A step's time is the machine's present pace, times a factor for its size. The pace moves with the load and the context,
so it follows every step. A factor can be told from the pace only where one size follows another.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass

READING_TOKENS = 8  # until it is measured, reading the weights is taken to cost as much as this many tokens do
EXACT_SIZES = 16  # larger ones share a factor with their neighbours
PACE_RATE = 0.5
FACTOR_RATE = 0.2
SURPRISE = 1.3  # no one step counts as further off than this, since its thread may have been descheduled
FORGET_AFTER = 2048  # steps; a size that once seemed slow then gets another try


@dataclass
class _Measured:
    factor: float
    step: int  # the latest of this size


class StepCosts:
    def __init__(self, trend: float = 0.0) -> None:
        """Above the measured sizes, each token is taken to cost at least `trend` times what one costs among them."""
        self._trend = trend
        self.pace = 0.0  # nothing has been measured
        self._measured: dict[int, _Measured] = {}
        self._sizes: list[int] = []  # of those, ascending
        self._first_tries: dict[int, float] = {}
        self._steps = 0
        self._previous_size = 0

    def seconds(self, tokens: int) -> float:
        size = _size(tokens)
        return self.pace * self._factor(size) * _assumed(tokens) / _assumed(size)

    def steps_since(self, tokens: int) -> float:
        """Since a step of this size was measured."""
        measured = self._measured.get(_size(tokens))
        return self._steps - measured.step if measured else math.inf

    def record(self, tokens: int, seconds: float) -> None:
        if seconds <= 0:  # too short for the clock
            return
        size = _size(tokens)
        seconds *= _assumed(size) / _assumed(tokens)
        self._steps += 1
        if size in self._measured:
            self._follow(size, seconds)
        else:
            self._meet(size, seconds)
        self._previous_size = size
        if self._steps % FORGET_AFTER == 0:
            self._forget()

    def _meet(self, size: int, seconds: float) -> None:
        """It takes the quicker of two steps: the first of a size may touch new memory, or capture a graph."""
        if size not in self._first_tries:
            self._first_tries[size] = seconds
            return
        seconds = min(seconds, self._first_tries.pop(size))
        self.pace = self.pace or seconds / _assumed(size)
        self._measured[size] = _Measured(seconds / self.pace, self._steps)
        self._sizes = sorted(self._measured)

    def _follow(self, size: int, seconds: float) -> None:
        measured = self._measured[size]
        error = min(SURPRISE, max(1 / SURPRISE, seconds / (self.pace * measured.factor)))
        self.pace *= error**PACE_RATE
        if size != self._previous_size:
            measured.factor *= error**FACTOR_RATE
        measured.step = self._steps

    def _forget(self) -> None:
        oldest = self._steps - FORGET_AFTER
        self._measured = {size: each for size, each in self._measured.items() if each.step > oldest}
        self._sizes = sorted(self._measured)

    def _factor(self, size: int) -> float:
        """On the line between the nearest measured sizes, and on the low side beyond them."""
        sizes = self._sizes
        if not sizes:
            return _assumed(size)
        place = bisect_left(sizes, size)
        above = sizes[min(place, len(sizes) - 1)]
        high = self._measured[above].factor
        assumed = high * _assumed(size) / _assumed(above)
        if place == 0 or len(sizes) == 1:
            return assumed
        below = sizes[place - 1] if size <= above else sizes[0]
        slope = (high - self._measured[below].factor) / (above - below)
        if size <= above:
            return high - slope * (above - size)
        return max(assumed, high + self._trend * slope * (size - above))


def _assumed(tokens: int) -> float:
    """Against a step of one token. It errs low, so that a size which might pay gets tried."""
    return (READING_TOKENS + tokens) / (READING_TOKENS + 1)


def _size(tokens: int) -> int:
    """Rounded up to four sizes an octave."""
    if tokens <= EXACT_SIZES:
        return tokens
    unit = 1 << ((tokens - 1).bit_length() - 3)
    return -(-tokens // unit) * unit
