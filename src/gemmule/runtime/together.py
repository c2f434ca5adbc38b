"""For front ends: several answers to several prompts, as one request."""

from collections.abc import Callable, Sequence

from gemmule.core.turns import keep, pause
from gemmule.runtime.requests import Generation
from gemmule.runtime.runner import GATHERED, Runner
from gemmule.runtime.stream import Stream


def start_together(model: Runner, prompts: Sequence[Callable[[], Stream]], copies: int) -> list[Stream]:
    """Each prompt is prepared once, by a call that starts a stream of this model. All then share one turn.

    The answers come prompt by prompt. A copy's seed is the first one's plus its number.
    """
    requests: list[Generation] = []
    streams = []
    token = GATHERED.set(requests)
    try:
        for prompt in prompts:
            pause()
            streams.append(prompt())
            first = requests[-1]
            keep(copies * first.byte_count)
            for number in range(1, copies):
                pause()
                streams += model._start([first.copy(number)])
    finally:
        GATHERED.reset(token)
    pause()  # the client may have left
    model._engine.submit(requests)
    return streams
