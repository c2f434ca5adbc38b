"""/v1/responses, without stored state."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field, model_validator

from gemmule.runtime.results import Completion, Piece
from gemmule.server.errors import ApiError, Json, as_json
from gemmule.server.generation_request import ChatPrompt, GenerationRequest, message
from gemmule.server.logprobs import described_logprobs
from gemmule.server.openai.common import Format, Options, event_stream, new_id, thinks
from gemmule.server.openai.messages import Content, plain_parts
from gemmule.server.protocol import Alternatives, Body, Count, Items, Route, ServiceDep, StateDep, TemplateOptions
from gemmule.server.service import RunningRequest

router = APIRouter(route_class=Route)
Event = tuple[str, dict[str, Any]]

_NEEDS = {"message": ("role", "content"), "function_call": ("name", "arguments"), "function_call_output": ("output",)}
_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")


class InputItem(Body):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content | None = None

    @model_validator(mode="before")
    @classmethod
    def _thought_as_text(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("type") != "reasoning":
            return given
        content = given.get("content")
        parts = content if isinstance(content, list) else []
        texts = (part.get("text") for part in parts if isinstance(part, dict))
        return {"type": "reasoning", "content": "".join(text for text in texts if isinstance(text, str))}

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        for needed in _NEEDS.get(self.type, ()):
            if getattr(self, needed) is None:
                raise ValueError(f"needs the field {needed}")
        return self


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class TextOptions(Body):
    format: Format | None = None


class Reasoning(Body):
    effort: str | None = None


class ResponseRequest(Options):
    input: Annotated[Items[InputItem], BeforeValidator(_as_items, json_schema_input_type=str | list[InputItem])]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    tools: Items[dict[str, Any]] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool | None = None
    top_logprobs: Alternatives = 0
    include: Items[str] = Field(default_factory=list)
    metadata: dict[str, str] = Field(default_factory=dict)
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    @model_validator(mode="before")
    @classmethod
    def _is_stateless(cls, given: Any) -> Any:
        for name in _STATEFUL:
            if isinstance(given, dict) and given.get(name):
                raise ValueError(f"has {name}, but this server stores nothing. Send the whole history as input")
        return given

    def chat(self) -> ChatPrompt:
        messages = [message("system", self.instructions)] if self.instructions else []
        thought = ""
        for item in self.input:
            if item.type == "reasoning":
                thought = "".join(part.text or "" for part in item.content or ())
            elif item.type == "message":
                messages.append({"role": item.role, "content": plain_parts(item.content)})
            elif item.type == "function_call_output":
                messages.append({"role": "tool", "content": plain_parts(item.output), "tool_call_id": item.call_id})
            elif item.type == "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append(message("assistant", ""))
                call = {"id": item.call_id, "function": item.fields("name", "arguments")}
                messages[-1].setdefault("tool_calls", []).append(call)
                messages[-1].setdefault("thinking", thought)
                thought = ""
        if not messages:
            raise ApiError(400, "input should have at least one message.", param="input")
        thinking = thinks(self.reasoning.effort)
        variables = self.chat_template_kwargs.variables()
        return ChatPrompt(
            messages, self.tools, self.tool_choice, self.parallel_tool_calls, thinking, variables=variables
        )

    def sampling(self) -> dict[str, Any]:
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return super().sampling() | {
            "max_tokens": self.max_output_tokens,
            "json_schema": self.text.format and self.text.format.wanted("text.format"),
            "logprobs": self.top_logprobs if scored else None,
        }


class _Answer:
    """A response object, and the events that tell how it grows."""

    def __init__(self, body: ResponseRequest, running: RunningRequest) -> None:
        self._running = running
        self._output = list[dict[str, Any]]()
        self.response: dict[str, Any] = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": body.model or running.served.name,
            "output": self._output,
            **body.fields(
                "instructions", "max_output_tokens", "temperature", "top_p", "tools", "tool_choice", "metadata"
            ),
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }
        self._part: dict[str, Any] = {}  # of the item that is open
        self._logprobs: list[Any] = []
        self._thought_tokens = 0

    async def events(self) -> AsyncIterator[Event]:
        """Each must be written out before the next is taken, since they share what goes on changing."""
        yield "created", {"response": self.response}
        yield "in_progress", {"response": self.response}
        async for _, piece in self._running.pieces():
            for event in itertools.chain(self._text(piece), self._end(piece.completion) if piece.completion else ()):
                yield event

    def _text(self, piece: Piece) -> Iterator[Event]:
        logprobs = described_logprobs(self._running.model, piece.logprobs or ())
        self._logprobs += logprobs
        if piece.thinking:
            yield from self._open({"id": new_id("rs_"), "type": "reasoning", "summary": []}, {"type": "reasoning_text"})
            self._part["text"] += piece.thinking
            self._thought_tokens += len(piece.tokens)
            yield "reasoning_text.delta", self._place(content_index=0, delta=piece.thinking)
        if piece.text or (piece.completion and not piece.completion.tool_calls and not self._output):
            part = {"type": "output_text", "annotations": [], "logprobs": []}
            yield from self._open({"id": new_id("msg_"), "type": "message", "role": "assistant"}, part)
        if piece.text:
            self._part["text"] += piece.text
            yield "output_text.delta", self._place(content_index=0, delta=piece.text, logprobs=logprobs)

    def _open(self, item: dict[str, Any], part: dict[str, Any]) -> Iterator[Event]:
        """An item of text, unless the one that is open is of that kind."""
        if self._part.get("type") != part["type"]:
            yield from self._close_text("completed")
            yield self._add(item | {"content": []})
            self._part = part | {"text": ""}
            self._output[-1]["content"].append(self._part)
            yield "content_part.added", self._place(content_index=0, part=self._part)

    def _close_text(self, status: str) -> Iterator[Event]:
        part = self._part
        if part:
            scored = {"logprobs": self._logprobs} if "logprobs" in part else {}
            part |= scored
            yield f"{part['type']}.done", self._place(content_index=0, text=part["text"], **scored)
            yield "content_part.done", self._place(content_index=0, part=part)
            yield self._close(status=status)

    def _end(self, completion: Completion) -> Iterator[Event]:
        cut = completion.finish_reason == "length"
        status = "incomplete" if cut else "completed"
        yield from self._close_text(status)
        for call in completion.tool_calls:
            name = call["function"]["name"]
            arguments = call["function"]["arguments"]
            yield self._add(
                {"id": new_id("fc_"), "type": "function_call", "call_id": call["id"], "name": name, "arguments": ""}
            )
            yield "function_call_arguments.delta", self._place(delta=arguments)
            yield "function_call_arguments.done", self._place(name=name, arguments=arguments)
            yield self._close(status="completed", arguments=arguments)
        usage = {
            "input_tokens": completion.prompt_tokens,
            "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(completion.tokens),
            "output_tokens_details": {"reasoning_tokens": self._thought_tokens},
            "total_tokens": completion.prompt_tokens + len(completion.tokens),
        }
        self.response.update(
            status=status, usage=usage, incomplete_details={"reason": "max_output_tokens"} if cut else None
        )
        yield status, {"response": self.response}

    def failure(self, refusal: ApiError) -> Event:
        self.response.update(status="failed", error={"code": "server_error", "message": refusal.detail})
        return "failed", {"response": self.response}

    def _add(self, item: dict[str, Any]) -> Event:
        self._output.append(item | {"status": "in_progress"})
        return "output_item.added", {"output_index": len(self._output) - 1, "item": self._output[-1]}

    def _close(self, **changes: Any) -> Event:
        self._output[-1].update(changes)
        return "output_item.done", {"output_index": len(self._output) - 1, "item": self._output[-1]}

    def _place(self, **fields: Any) -> dict[str, Any]:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1, **fields}


@router.post("/v1/responses")
async def responses(body: ResponseRequest, service: ServiceDep, state: StateDep) -> Response:
    answer = _Answer(body, await service.start(GenerationRequest(body.model, [body.chat()], body.sampling()), state))
    if not body.stream:
        async for _ in answer.events():
            pass
        return Json(answer.response)
    numbers = itertools.count()

    def written(event: Event) -> str:
        kind = f"response.{event[0]}"
        return f"event: {kind}\ndata: {as_json({'type': kind, 'sequence_number': next(numbers), **event[1]})}\n\n"

    return event_stream(
        (written(event) async for event in answer.events()), lambda error: written(answer.failure(error))
    )
