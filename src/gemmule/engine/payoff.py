"""What guesses are worth: the tokens a second that a step can expect with them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from gemmule.engine.costs import StepCosts

HANDICAP = 1.03  # on a step with guesses, so that estimates that are a little off do not make an answer slower


@dataclass
class Guesses:
    """The next tokens of one sequence."""

    tokens: list[int] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that a token is right, and all before it too

    @property
    def last_chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0

    def append(self, token: int, acceptance: float) -> None:
        self.chances.append(self.last_chance * acceptance)
        self.tokens.append(token)


class Choice(NamedTuple):
    rate: float  # tokens a second
    guesses: int  # how many of the likeliest to check


class Payoff:
    """For one step, in which each of some answers gets one token for certain."""

    def __init__(self, costs: StepCosts, confirm_seconds: float, answers: int, room: int) -> None:
        self._costs = costs
        self._confirm_seconds = confirm_seconds
        self._answers = answers
        self._room = room
        self._seconds = [costs.seconds(answers)]  # by the number of guesses

    def best(self, chances: Iterable[float], draft_seconds: float = 0.0) -> Choice:
        rate = self._answers / (self._seconds[0] + draft_seconds)
        best = 0
        confirmed = 0.0
        for count, chance in enumerate(sorted(chances, reverse=True)[: self._room], 1):
            if count == len(self._seconds):
                self._seconds.append(HANDICAP * self._costs.seconds(self._answers + count))
            confirmed += chance
            seconds = self._seconds[count] + confirmed * self._confirm_seconds + draft_seconds
            if self._answers + confirmed > rate * seconds:
                rate = (self._answers + confirmed) / seconds
                best = count
        return Choice(rate, best)
