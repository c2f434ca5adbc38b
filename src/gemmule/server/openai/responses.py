"""/v1/responses."""

import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field

from gemmule.runtime.results import Completion, Piece
from gemmule.server.errors import ApiError, Json
from gemmule.server.generation_request import ChatPrompt, GenerationRequest, message
from gemmule.server.logprobs import described_logprobs
from gemmule.server.openai.common import Format, Options, Reasoning, event_stream
from gemmule.server.openai.response_items import InputItem, as_messages
from gemmule.server.openai.response_store import StoreDep
from gemmule.server.openai.response_tools import ResponseTools
from gemmule.server.protocol import (
    Alternatives,
    Body,
    Count,
    Items,
    Route,
    ServiceDep,
    StateDep,
    TemplateOptions,
    Unsupported,
    named_event,
    new_id,
)
from gemmule.server.service import RunningRequest

router = APIRouter(route_class=Route)
Event = tuple[str, dict[str, Any]]


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class TextOptions(Body):
    format: Format | None = None

    unsupported: ClassVar[Unsupported] = {"verbosity": ("medium",)}


class ResponseRequest(Options):
    input: Annotated[Items[InputItem], BeforeValidator(_as_items, json_schema_input_type=str | list[InputItem])] = (
        Field(default_factory=list)
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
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

    unsupported: ClassVar[Unsupported] = {
        **Options.unsupported,
        **dict.fromkeys(("conversation", "prompt", "background", "context_management", "moderation"), ()),
    }

    def chat(self, history: Sequence[InputItem], tools: ResponseTools) -> ChatPrompt:
        """As with OpenAI, an earlier response's instructions and tools do not carry over."""
        messages = [*([message("system", self.instructions)] if self.instructions else []), *as_messages(history)]
        if not messages:
            raise ApiError(400, "input should have at least one message.", param="input")
        return ChatPrompt(
            messages,
            tools.offered,
            self.tool_choice,
            self.parallel_tool_calls,
            self.reasoning.thinks(),
            variables=self.chat_template_kwargs.variables(),
            truncate=self.truncation == "auto",
        )

    def sampling(self) -> dict[str, Any]:
        sampling = self.sampling_with(self.max_output_tokens, self.text.format, "text.format")
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return sampling | {
            "logprobs": self.top_logprobs if scored else None,
            "thinking_budget": self.reasoning.budget(sampling["thinking_budget"]),
        }


class _Answer:
    """A response object, and the events that tell how it grows."""

    def __init__(
        self,
        body: ResponseRequest,
        running: RunningRequest,
        tools: ResponseTools,
        on_end: Callable[[dict[str, Any]], None],
    ) -> None:
        self._tools = tools
        self._on_end = on_end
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
            **body.fields("store", "previous_response_id", "truncation"),
            **dict.fromkeys(("error", "incomplete_details", "usage")),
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
            yield from self._call(call)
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
        self._on_end(self.response)  # before the client hears of the end, and asks for more
        yield status, {"response": self.response}

    def _call(self, call: dict[str, Any]) -> Iterator[Event]:
        is_custom = call["type"] == "custom"
        prefix, kind, field = (
            ("ctc_", "custom_tool_call", "input") if is_custom else ("fc_", "function_call", "arguments")
        )
        names = self._tools.names(call[call["type"]]["name"])
        text = call[call["type"]][field]
        yield self._add({"id": new_id(prefix), "type": kind, "call_id": call["id"], **names, field: ""})
        yield f"{kind}_{field}.delta", self._place(delta=text)
        yield f"{kind}_{field}.done", self._place(name=names["name"], **{field: text})
        yield self._close(status="completed", **{field: text})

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
async def responses(body: ResponseRequest, service: ServiceDep, state: StateDep, store: StoreDep) -> Response:
    history = store.history(body.previous_response_id, body.input, body.store)
    tools = ResponseTools(body.tools)
    for name in tools.left_out:
        state.leave_out(name)
    running = await service.start(GenerationRequest(body.model, [body.chat(history, tools)], body.sampling()), state)
    answer = _Answer(body, running, tools, lambda response: store.add(response, history) if body.store else None)
    if not body.stream:
        async for _ in answer.events():
            pass
        return Json(answer.response)
    numbers = itertools.count()

    def written(event: Event) -> str:
        return named_event(f"response.{event[0]}", {"sequence_number": next(numbers), **event[1]})

    return event_stream(
        (written(event) async for event in answer.events()),
        lambda error: written(answer.failure(error)),
        heartbeat=lambda: written(("in_progress", {"response": answer.response})),
    )


@router.post("/v1/responses/input_tokens")
async def input_tokens(body: ResponseRequest, service: ServiceDep, state: StateDep, store: StoreDep) -> Json:
    chat = body.chat(store.history(body.previous_response_id, body.input, to_store=False), ResponseTools(body.tools))
    return Json({"object": "response.input_tokens", "input_tokens": len(await service.tokens(body.model, chat, state))})


@router.get("/v1/responses/{response_id}")
async def stored_response(response_id: str, store: StoreDep, stream: bool = False) -> Response:
    if stream:
        raise ApiError(400, "A stored response comes whole. Leave stream out.", param="stream")
    return Response(store.find(response_id).json, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
async def delete_response(response_id: str, store: StoreDep) -> Json:
    store.delete(response_id)
    return Json({"id": response_id, "object": "response.deleted", "deleted": True})
