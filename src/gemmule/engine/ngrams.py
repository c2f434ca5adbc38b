"""N-gram speculative decoding (prompt lookup): guesses from where the latest tokens occurred, in prompt or answer."""

from collections import defaultdict

LONGEST_MATCH = 12
CANDIDATES = 8  # of a pair's earlier places
WORTHWHILE = 0.45  # checking a guess costs about a quarter of a step
LEARNING_RATE = 0.15


class NgramGuesser:
    """It scores each first guess, checked or not. So it backs off where it misses, and comes back, at no cost."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens  # the list goes on growing
        self._seen = 2
        self._places: dict[tuple[int, int], list[int]] = defaultdict(list)  # of what followed each pair
        self._chance = [min(0.9, 0.1 + 0.1 * length) for length in range(LONGEST_MATCH + 1)]  # by a match's length
        self._source = 0  # where the match's next token is
        self._length = 0

    def guess(self, most: int) -> list[int]:
        self._catch_up()
        tokens = self._tokens
        guesses: list[int] = []
        chance = 1.0
        while self._length and len(guesses) < most:
            chance *= self._chance[min(LONGEST_MATCH, self._length + len(guesses))]
            at = self._source + len(guesses)
            token = tokens[at] if at < len(tokens) else guesses[at - len(tokens)]
            if chance < WORTHWHILE or token < 0:
                break
            guesses.append(token)
        return guesses

    def _catch_up(self) -> None:
        tokens = self._tokens
        for position in range(self._seen, len(tokens)):
            if self._length:
                hit = tokens[self._source] == tokens[position]
                self._chance[self._length] += LEARNING_RATE * (hit - self._chance[self._length])
                self._source += 1
                self._length = min(LONGEST_MATCH, self._length + 1) if hit else 0
            self._places[tokens[position - 2], tokens[position - 1]].append(position)
        self._seen = max(self._seen, len(tokens))
        places = self._places.get((tokens[-2], tokens[-1]), []) if len(tokens) > 2 else []
        for place in reversed(places[-CANDIDATES:]):
            length = 2
            while length < min(LONGEST_MATCH, place) and tokens[place - length - 1] == tokens[-length - 1]:
                length += 1
            if length > self._length:
                self._source, self._length = place, length
