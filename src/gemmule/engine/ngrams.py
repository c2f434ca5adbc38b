"""N-gram speculative decoding (prompt lookup): guesses from where the latest tokens occurred, in prompt or answer.

Text that is copied with edits leaves its source for a token or two. So a long match that breaks is taken up again
close to where it broke, without waiting for a new pair of tokens to match.
"""

from collections import defaultdict

from gemmule.engine.acceptance import AcceptanceRate
from gemmule.engine.payoff import Guesses

# How often the token after a match is right, by the match's length. Rounded down from SmolLM2's answers.
PRIORS = (0.0, 0.0, 0.3, 0.45, 0.6, 0.7, 0.8, 0.83, 0.85, 0.87, 0.88, 0.9, 0.93)
LONGEST_MATCH = len(PRIORS) - 1
LONG_MATCH = 6
LONGEST_EDIT = 6  # tokens, taken out or put in
CANDIDATES = 8  # of a pair's earlier places
LEAST_CHANCE = 0.03  # no device checks a guess for less


class NgramGuesser:
    """It scores each first guess, checked or not. So it backs off where it misses, and comes back, at no cost."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the list goes on growing
        self._seen = 2
        self._places: dict[tuple[int, int], list[int]] = defaultdict(list)  # of what followed each pair
        self._by_length = [AcceptanceRate(prior) for prior in PRIORS]
        self._after_replacement = AcceptanceRate(0.4)
        self._after_realignment = AcceptanceRate(0.6)
        self._source = 0  # where the match's next token is
        self._length = 0
        self._resumption: AcceptanceRate | None = None  # for the first token of a match that was taken up again
        self._break: tuple[int, int] | None = None  # of the latest long match: in its source, and in the copy

    def guess(self, most: int) -> Guesses:
        self._catch_up()
        tokens = self._tokens
        guesses = Guesses()
        for ahead in range(most if self._length else 0):
            acceptance = self._rate(ahead).chance
            at = self._source + ahead
            token = tokens[at] if at < len(tokens) else guesses.tokens[at - len(tokens)]
            if guesses.last_chance * acceptance < LEAST_CHANCE or token < 0:
                break
            guesses.append(token, acceptance)
        return guesses

    def _rate(self, ahead: int) -> AcceptanceRate:
        if self._resumption and not ahead:
            return self._resumption
        return self._by_length[min(LONGEST_MATCH, self._length + ahead)]

    def _catch_up(self) -> None:
        tokens = self._tokens
        for position in range(self._seen, len(tokens)):
            if self._length:
                self._follow(position)
            self._places[tokens[position - 2], tokens[position - 1]].append(position)
        self._seen = max(self._seen, len(tokens))
        if self._break and not self._length:
            self._resume(*self._break)
        self._look_up()

    def _follow(self, position: int) -> None:
        hit = self._tokens[self._source] == self._tokens[position]
        self._rate(0).record(hit)
        if not hit and self._length >= LONG_MATCH and not self._resumption:
            self._break = (self._source, position)
        self._resumption = None
        self._source += 1
        self._length = min(LONGEST_MATCH, self._length + 1) if hit else 0

    def _resume(self, source: int, position: int) -> None:
        tokens = self._tokens
        last = len(tokens) - 1
        nearby = tokens[source : min(source + LONGEST_EDIT, last)]
        if last - position > LONGEST_EDIT:
            self._break = None
            return
        if tokens[last] in nearby:
            self._source = source + nearby.index(tokens[last]) + 1
            self._resumption = self._after_realignment
        elif last == position:
            self._source = source + 1
            self._resumption = self._after_replacement
        else:
            return
        self._length = LONG_MATCH

    def _look_up(self) -> None:
        tokens = self._tokens
        places = self._places.get((tokens[-2], tokens[-1]), []) if len(tokens) > 2 else []
        for place in reversed(places[-CANDIDATES:]):
            length = 2
            while length < min(LONGEST_MATCH, place) and tokens[place - length - 1] == tokens[-length - 1]:
                length += 1
            if length > self._length:
                self._source = place
                self._length = length
                self._resumption = None
