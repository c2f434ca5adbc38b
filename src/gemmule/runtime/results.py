"""What generation returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gemmule.engine.sampler import TokenLogprob as TokenLogprob

FinishReason = Literal["stop", "length", "tool_calls", "error"]


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str = ""
    thinking: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # with the end token, if one came
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None  # of the prompt's tokens after its first
    finish_reason: FinishReason
    stop_sequence: str | None = None  # the stop string that ended it
    error: str | None = None
    dropped_messages: int = 0  # by `truncate`
    prompt_tokens: int = 0
    cached_tokens: int = 0
    prefill_seconds: float = 0.0  # from the start of work, images included, to the first token
    decode_seconds: float = 0.0  # from the first token to the last


@dataclass(frozen=True, kw_only=True)
class Piece:
    text: str = ""  # whole characters; empty while a character or a stop string is incomplete
    thinking: str = ""
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None  # on the first piece
    completion: Completion | None = None  # on the last piece


@dataclass(frozen=True, kw_only=True)
class Status:
    """What a model is doing at one moment."""

    running: int  # requests
    waiting: int
    preemptions: int  # since it was loaded
    guessed_tokens: int  # by speculation, since it was loaded
    confirmed_tokens: int
    pages: int  # of the cache
    used_pages: int
    reusable_pages: int  # no request uses them, but a later one may
