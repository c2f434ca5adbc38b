"""Acceptance rates: how often guesses of a kind turn out right."""

PRIOR_WEIGHT = 3  # guesses
MEMORY = 32  # guesses; older ones fade, since text changes its nature


class AcceptanceRate:
    def __init__(self, prior: float) -> None:
        self.chance = prior
        self._weight = PRIOR_WEIGHT

    def record(self, accepted: bool) -> None:
        self._weight = min(MEMORY, self._weight + 1)
        self.chance += (accepted - self.chance) / self._weight
