"""/api/chat and /api/generate."""

import time
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, Literal, get_args

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field, PlainValidator, field_validator

from gemmule.chat.relaxing import not_strict
from gemmule.runtime.results import Completion, Piece
from gemmule.server import thinking as efforts
from gemmule.server.durations import KeepAlive
from gemmule.server.errors import ApiError, Json, as_json, log
from gemmule.server.generation_request import (
    AnyPrompt,
    ChatPrompt,
    GenerationRequest,
    InfillPrompt,
    RawPrompt,
    TokenizedChat,
    message,
)
from gemmule.server.logprobs import described_logprobs
from gemmule.server.ollama import OPTION_NAMES, timestamp
from gemmule.server.ollama.context import shortened
from gemmule.server.ollama.errors import error_body
from gemmule.server.ollama.media import sorted_out
from gemmule.server.protocol import (
    Alternatives,
    Body,
    Image,
    Items,
    Route,
    ServiceDep,
    StateDep,
    TemplateOptions,
    Translatable,
    Whole,
    call_arguments,
    streamed,
)
from gemmule.server.request_state import DROPPED_TOKENS, RequestState
from gemmule.server.sampling_params import HTTP_OPTIONS, MISSING_SAMPLERS, UNLIMITED, SamplingParams, with_options
from gemmule.server.served_model import ServedModel
from gemmule.server.service import InferenceService, RunningRequest

router = APIRouter(route_class=Route)
Effort = Literal["low", "medium", "high", "max"]
# Where a line keeps its text, its thoughts and its calls.
Shape = Callable[[str, str, list[dict[str, Any]]], dict[str, Any]]


@with_options({OPTION_NAMES[each.name]: each for each in HTTP_OPTIONS})
class Options(SamplingParams):
    num_predict: Whole | None = None  # below 0 it is unlimited
    image_tokens: Whole | None = None
    num_ctx: Whole = 0

    unsupported = MISSING_SAMPLERS

    def sampling(self) -> dict[str, Any]:
        sampling = super().sampling() | {"image_tokens": self.image_tokens}
        if self.num_predict is not None and self.num_predict < 0:
            sampling["max_tokens"] = UNLIMITED
        if sampling["seed"] == -1:
            sampling["seed"] = None
        return sampling


def _schema(given: Any) -> Any:
    if given != "json" and not isinstance(given, dict):
        raise ValueError("should be 'json' or a JSON schema")
    return {"type": "object"} if given == "json" else not_strict(given)


def _think(given: Any) -> Any:
    if not isinstance(given, bool) and given not in get_args(Effort):
        raise ValueError(f"should be true, false or one of {', '.join(get_args(Effort))}")
    return given


class Staying(Body):
    keep_alive: KeepAlive | None = None

    @property
    def unloads(self) -> bool:
        return self.keep_alive == 0

    def tell(self, state: RequestState, num_ctx: int) -> None:
        """Before the model is asked for."""
        state.keep_alive = self.keep_alive
        state.context = num_ctx if num_ctx > 0 else None


class Request(Staying):
    model: str | None = None
    stream: bool = True
    options: Options = Options()
    format: Annotated[Any, PlainValidator(_schema, Literal["json"] | dict[str, Any])] = None
    think: Annotated[Any, PlainValidator(_think, bool | Effort)] = None
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    # With `shift`, Ollama forgets the start of a prompt in mid-answer. Here the answer ends, and says why.
    unsupported = dict.fromkeys(("shift", "_debug_render_only"), ())

    def chat(self, messages: list[dict[str, Any]], tools: Any, served: ServedModel) -> ChatPrompt:
        """As in Ollama, a model that can think does so unless it is told not to."""
        unasked = True if "thinking" in served.capabilities else None
        return ChatPrompt(
            messages,
            tools,
            thinking=unasked if self.think is None else bool(self.think),
            must_think=self.think is not None or self.chat_template_kwargs.enable_thinking is not None,
            variables=self.chat_template_kwargs.variables(),
            truncate=self.truncate,
            continues=None,
        )

    def generation_request(self, prompt: AnyPrompt) -> GenerationRequest:
        if self.think and isinstance(prompt, RawPrompt | InfillPrompt):
            raise ApiError(400, "A raw prompt, or one with a suffix, does not support thinking. Leave think out.")
        sampling = self.options.sampling()
        effort = self.think if isinstance(self.think, str) else None
        sampling |= {
            "json_schema": self.format,
            "logprobs": self.top_logprobs if self.logprobs or self.top_logprobs else None,
            "thinking_budget": efforts.budget(sampling["thinking_budget"], effort),
        }
        return GenerationRequest(self.model, [prompt], sampling)


def _lower(role: Any) -> Any:
    return role.lower() if isinstance(role, str) else role


class Message(Translatable):
    role: Annotated[Literal["system", "user", "assistant", "tool"], BeforeValidator(_lower)]
    content: str = ""
    thinking: str = ""
    images: Items[Image] = Field(default_factory=list)
    tool_calls: Items[dict[str, Any]] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def plain(self) -> dict[str, Any]:
        fields = self.fields("tool_calls", "tool_name", "tool_call_id", "thinking")
        return message(self.role, self.content, sorted_out(self.images), **fields, **self.languages())


class ChatRequest(Request):
    messages: Items[Message] = Field(default_factory=list)
    tools: Items[dict[str, Any]] | None = None

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if any(tool.get("type") == "custom" for tool in tools):
            raise ValueError("has a custom tool, whose calls Ollama's API has no form for")
        return tools


class GenerateRequest(Request):
    prompt: str = ""
    system: str | None = None
    images: Items[Image] = Field(default_factory=list)
    raw: bool = False
    context: Annotated[list[int], Field(fail_fast=True)] = Field(default_factory=list)
    suffix: str | None = None
    template: str | None = None


def _as_message(text: str, thinking: str, calls: list[dict[str, Any]]) -> dict[str, Any]:
    written = [
        {
            "id": call["id"],
            "function": {"index": index, "name": call["function"]["name"], "arguments": call_arguments(call)},
        }
        for index, call in enumerate(calls)
    ]
    more = {name: value for name, value in (("thinking", thinking), ("tool_calls", written)) if value}
    return {"message": {"role": "assistant", "content": text, **more}}


def _as_response(text: str, thinking: str, _: list[dict[str, Any]]) -> dict[str, Any]:
    return {"response": text, **({"thinking": thinking} if thinking else {})}


@router.post("/api/chat")
async def chat(body: ChatRequest, service: ServiceDep, state: StateDep) -> Response:
    body.tell(state, body.options.num_ctx)
    if not body.messages:
        return await _load_or_unload(body, _as_message, service, state)
    prompt = body.chat([each.plain() for each in body.messages], body.tools, service.manager.find(body.model))
    running = await _start(body, prompt, service, state)
    return await _answer(body, running, _as_message, state, with_context=False)


@router.post("/api/generate")
async def generate(body: GenerateRequest, service: ServiceDep, state: StateDep) -> Response:
    body.tell(state, body.options.num_ctx)
    if body.template:
        raise ApiError(400, "gemmule does not support template. Write the whole prompt, and set raw.")
    if body.suffix and (body.system or body.context):
        raise ApiError(400, "suffix takes no system or context. Write them into the prompt.")
    if body.raw and (body.system or body.context):
        raise ApiError(400, "raw takes no system or context. Write them into the prompt.")
    if not (body.prompt or body.images or body.suffix):
        return await _load_or_unload(body, _as_response, service, state)
    running = await _start(body, await _prompt(body, service, state), service, state)
    return await _answer(body, running, _as_response, state, with_context=not body.raw)


async def _prompt(body: GenerateRequest, service: InferenceService, state: RequestState) -> AnyPrompt:
    media = sorted_out(body.images)
    if body.suffix:
        return InfillPrompt(body.prompt, body.suffix, media=media)
    served = service.manager.find(body.model)
    messages = [*([message("system", body.system)] if body.system else []), message("user", body.prompt, media)]
    plain = body.raw or (served.runs_raw and not body.system and not body.images)
    chat = body.chat(messages, None, served)
    if not body.context or "chat" not in served.capabilities:
        return RawPrompt(body.prompt, media) if plain else chat
    _, model = await service.use(body.model, state)
    ids = await service.compute(lambda: model.tokenize(body.prompt) if plain else chat.tokens(model))
    bos = await service.compute(lambda: model.tokenize(""))
    new = ids[len(bos) :] if ids[: len(bos)] == bos else ids
    context = body.context
    if body.truncate:
        context = shortened(context, bos, new, model.context, body.options.sampling()["max_tokens"])
    dropped = len(body.context) - len(context)
    if dropped > 0:
        state.headers[DROPPED_TOKENS] = str(dropped)
        log.warning("The chat has outgrown the context of %d tokens: dropped the oldest %d.", model.context, dropped)
    return RawPrompt(context + new, media) if plain else TokenizedChat(context + new, media, chat.wants_thought)


async def _start(body: Request, prompt: AnyPrompt, service: InferenceService, state: RequestState) -> RunningRequest:
    running = await service.start(body.generation_request(prompt), state)
    if body.unloads:
        state.cleanup.callback(service.manager.unload_when_idle, running.served)
    return running


async def _load_or_unload(body: Request, shape: Shape, service: InferenceService, state: RequestState) -> Json:
    served = service.manager.find(body.model)
    await (service.manager.unload_when_idle(served) if body.unloads else service.use(body.model, state))
    head = {"model": body.model or served.name, "created_at": timestamp(time.time())}
    return Json(head | shape("", "", []) | {"done": True, "done_reason": "unload" if body.unloads else "load"})


async def _answer(
    body: Request, running: RunningRequest, shape: Shape, state: RequestState, with_context: bool
) -> Response:
    def line(said: Piece | Completion, calls: list[dict[str, Any]]) -> dict[str, Any]:
        head = {"model": body.model or running.served.name, "created_at": timestamp(time.time())}
        scored = described_logprobs(running.model, said.logprobs or ())
        return (
            head | shape(said.text, said.thinking, calls) | ({"logprobs": scored} if scored else {}) | {"done": False}
        )

    def ending(completion: Completion) -> dict[str, Any]:
        seconds = {"total": time.perf_counter() - state.started, "load": running.load_seconds}
        seconds |= {"prompt_eval": completion.prefill_seconds, "eval": completion.decode_seconds}
        context = [token for token in running.streams[0].prompt if token >= 0] + completion.tokens
        return {
            "done": True,
            "done_reason": "length" if completion.finish_reason == "length" else "stop",
            **({"context": context} if with_context else {}),
            "prompt_eval_count": completion.prompt_tokens,
            "eval_count": len(completion.tokens),
            **{f"{name}_duration": max(1, round(value * 1e9)) for name, value in seconds.items()},
        }

    async def lines() -> AsyncIterator[str]:
        async for _, piece in running.pieces():
            calls = piece.completion.tool_calls if piece.completion else []
            content = line(piece, calls)
            if "logprobs" in content or piece.text or piece.thinking or calls:
                yield as_json(content) + "\n"
            if piece.completion:
                yield as_json(line(Piece(), []) | ending(piece.completion)) + "\n"

    if body.stream:
        return streamed(lines(), "application/x-ndjson", lambda error: as_json(error_body(error)) + "\n")
    (completion,) = await running.results()
    return Json(line(completion, completion.tool_calls) | ending(completion))
