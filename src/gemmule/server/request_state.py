"""What the server keeps about one HTTP request, from its arrival to its line in the log."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from gemmule.runtime.model import Model

CLIENT_LEFT = 499  # nginx's code
DROPPED_MESSAGES = "X-Gemmule-Dropped-Messages"
DROPPED_TOKENS = "X-Gemmule-Dropped-Tokens"
LEFT_OUT = "X-Gemmule-Left-Out"


@dataclass
class RequestState:
    started: float = field(default_factory=time.perf_counter)
    cleanup: ExitStack = field(default_factory=ExitStack)  # runs however the request ends
    status: int = CLIENT_LEFT
    answered: bool = False
    is_queued: bool = False
    model: str | None = None
    context: int | None = None  # that it asks its model for
    keep_alive: float | None = None  # seconds, likewise
    held: Model | None = None
    prompt_tokens: int = 0
    tokens: int = 0
    headers: dict[str, str] = field(default_factory=dict)  # for the response; never a client's own text

    def leave_out(self, name: str) -> None:
        """For a wish that clients send by default, and that cannot be met. To refuse it would lock them out."""
        self.headers[LEFT_OUT] = ", ".join(sorted({name, *self.headers.get(LEFT_OUT, name).split(", ")}))
