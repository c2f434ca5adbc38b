"""What the server keeps about one HTTP request, from its arrival to its line in the log."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from gemmule.runtime.model import Model

CLIENT_LEFT = 499  # nginx's code


@dataclass
class RequestState:
    started: float = field(default_factory=time.perf_counter)
    cleanup: ExitStack = field(default_factory=ExitStack)  # runs however the request ends
    status: int = CLIENT_LEFT
    answered: bool = False
    is_queued: bool = False
    model: str | None = None
    held: Model | None = None
    prompt_tokens: int = 0
    tokens: int = 0
