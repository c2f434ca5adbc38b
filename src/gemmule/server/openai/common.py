"""What OpenAI's endpoints share."""

import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.responses import StreamingResponse

from gemmule.chat.relaxing import not_strict
from gemmule.core.sampling import without_unset
from gemmule.core.version import __version__
from gemmule.server import thinking
from gemmule.server.errors import ApiError, as_json
from gemmule.server.extra_params import ExtraParams
from gemmule.server.openai.errors import error_body
from gemmule.server.protocol import Body, Count, Whole, new_id, streamed
from gemmule.server.sampling_params import HTTP_OPTIONS, UNLIMITED, with_options
from gemmule.server.service import MAX_ANSWERS, RunningRequest

ANY_OBJECT = {"type": "object"}

_SHARED_OPTIONS = [
    each for each in HTTP_OPTIONS if each.name != "max_tokens"
]  # each endpoint has its own name for that


class Format(Body):
    """Chats keep the schema one level deeper than responses do."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None
    inline: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool = False

    def wanted(self, field: str) -> Any:
        schema = (self.json_schema or {}).get("schema", self.inline)
        if self.type == "json_schema" and not isinstance(schema, dict):
            raise ApiError(400, f"{field} of type json_schema needs a schema, which is an object.", param=field)
        if self.type == "text" or not isinstance(schema, dict):
            return None if self.type == "text" else ANY_OBJECT if schema is None else schema
        return schema if self.strict or (self.json_schema or {}).get("strict") is True else not_strict(schema)


class Reasoning(Body):
    """Responses have `effort`. The others are OpenRouter's, whose clients send them in chats."""

    effort: str | None = None
    enabled: bool | None = None
    max_tokens: Count | None = None

    def thinks(self) -> bool | None:
        if self.enabled is not None:
            return self.enabled
        return True if self.max_tokens else thinking.thinks(self.effort)

    def budget(self, stated: int | None) -> int | None:
        return thinking.budget(self.max_tokens if stated is None else stated, self.effort)


@with_options({name: each for each in _SHARED_OPTIONS for name in (each.name, *each.aliases)})
class Options(ExtraParams):
    model: str | None = None
    stream: bool = False
    image_tokens: Count | None = None

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"image_tokens": self.image_tokens}

    def sampling_with(self, max_tokens: int | None, format: Format | None, field: str) -> dict[str, Any]:
        """With what each endpoint has its own fields for."""
        sampling = Options.sampling(self)
        schema = format and format.wanted(field)
        if schema is not None and self.json_schema is not None:
            raise ApiError(400, f"{field} and json_schema both shape the answer. Give one of them.", param=field)
        return sampling | without_unset({"max_tokens": max_tokens, "json_schema": schema})


class StreamOptions(Body):
    include_usage: bool = False


class ChoiceOptions(Options):
    n: Annotated[int, Field(ge=1, le=MAX_ANSWERS)] = 1
    max_tokens: Annotated[Whole, Field(ge=-1)] | None = None  # llama-server's -1 is unlimited
    max_completion_tokens: Count | None = None
    response_format: Format | None = None
    stream_options: StreamOptions = StreamOptions()

    def sampling(self) -> dict[str, Any]:
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        return self.sampling_with(UNLIMITED if most == -1 else most, self.response_format, "response_format")


def envelope(prefix: str, kind: str, options: Options, running: RunningRequest) -> dict[str, Any]:
    return {
        "id": new_id(prefix),
        "object": kind,
        "created": int(time.time()),
        "model": options.model or running.served.name,
        "system_fingerprint": f"gemmule-{__version__}",
    }


def usage(running: RunningRequest, copies: int) -> dict[str, Any]:
    """A prompt counts once, however many answers it got."""
    firsts = [completion for index, completion in running.completions.items() if index % copies == 0]
    read = sum(each.prompt_tokens for each in firsts)
    written = sum(len(each.tokens) for each in running.completions.values())
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
    }


def event_stream(
    events: AsyncIterator[str], failure: Callable[[ApiError], str], heartbeat: Callable[[], str] | None = None
) -> StreamingResponse:
    return streamed(events, "text/event-stream", failure, heartbeat)


def choice_stream(
    head: dict[str, Any], choices: AsyncIterator[dict[str, Any]], options: ChoiceOptions, running: RunningRequest
) -> StreamingResponse:
    def event(content: dict[str, Any]) -> str:
        return f"data: {as_json(content)}\n\n"

    async def events() -> AsyncIterator[str]:
        counted = options.stream_options.include_usage
        async for choice in choices:
            yield event(head | {"choices": [choice]} | ({"usage": None} if counted else {}))
        if counted:
            yield event(head | {"choices": [], "usage": usage(running, options.n)})
        yield "data: [DONE]\n\n"

    return event_stream(events(), lambda error: event(error_body(error)))
