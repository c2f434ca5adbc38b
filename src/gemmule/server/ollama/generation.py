"""/api/chat and /api/generate."""

import json
import re
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field, PlainValidator

from gemmule.runtime.results import Completion, Piece
from gemmule.server.errors import ApiError, Json, as_json
from gemmule.server.generation_request import AnyPrompt, ChatPrompt, GenerationRequest, InfillPrompt, RawPrompt, message
from gemmule.server.logprobs import described_logprobs
from gemmule.server.ollama import OPTION_NAMES, timestamp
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
    streamed,
)
from gemmule.server.request_state import RequestState
from gemmule.server.sampling_params import HTTP_OPTIONS, SamplingParams, with_options
from gemmule.server.service import InferenceService, RunningRequest

router = APIRouter(route_class=Route)
# Where a line keeps its text, its thoughts and its calls.
Shape = Callable[[str, str, list[dict[str, Any]]], dict[str, Any]]

_DURATION = re.compile(r"[-+]?(?:(?:(?:\d+(?:\.\d*)?|\.\d+)(?:ns|us|µs|ms|s|m|h))+|\d+)")
_NOT_IN_OLLAMA = ("logit_bias", "ignore_eos", "speculate")


@with_options({OPTION_NAMES[each.name]: each for each in HTTP_OPTIONS if each.name not in _NOT_IN_OLLAMA})
class Options(SamplingParams):
    num_predict: Whole | None = None  # below 0 it is unlimited
    image_tokens: Whole | None = None

    def sampling(self) -> dict[str, Any]:
        sampling = super().sampling() | {"image_tokens": self.image_tokens}
        if self.num_predict is not None and self.num_predict < 0:
            sampling["max_tokens"] = 2**62
        if sampling["seed"] == -1:
            sampling["seed"] = None
        return sampling


def _schema(given: Any) -> Any:
    if given != "json" and not isinstance(given, dict):
        raise ValueError("should be 'json' or a JSON schema")
    return {"type": "object"} if given == "json" else given


def _is_zero(duration: Any) -> bool:
    if type(duration) in (int, float):
        return bool(duration == 0)
    if not (isinstance(duration, str) and len(duration) < 64 and _DURATION.fullmatch(duration)):
        raise ValueError("should be seconds, or a duration such as '5m'")
    return not re.search("[1-9]", duration)


Unloads = Annotated[bool, PlainValidator(_is_zero, float | str), Field(alias="keep_alive")]


class Request(Body):
    model: str | None = None
    stream: bool = True
    options: Options = Options()
    format: Annotated[Any, PlainValidator(_schema, Literal["json"] | dict[str, Any])] = None
    unloads: Unloads = False
    think: Any = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: TemplateOptions = TemplateOptions()

    def generation_request(self, prompt: AnyPrompt) -> GenerationRequest:
        if isinstance(prompt, ChatPrompt):
            thinking = None if self.think is None else bool(self.think)
            prompt = replace(
                prompt, thinking=thinking, must_think=True, variables=self.chat_template_kwargs.variables()
            )
        elif self.think:
            raise ApiError(
                400, "A raw prompt, or one with a context or a suffix, does not support thinking. Leave think out."
            )
        scores = self.top_logprobs if self.logprobs or self.top_logprobs else None
        return GenerationRequest(
            self.model, [prompt], self.options.sampling() | {"json_schema": self.format, "logprobs": scores}
        )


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
        {"id": call["id"], "function": {"index": index, "name": function["name"], "arguments": _arguments(function)}}
        for index, (call, function) in enumerate((call, call["function"]) for call in calls)
    ]
    more = {name: value for name, value in (("thinking", thinking), ("tool_calls", written)) if value}
    return {"message": {"role": "assistant", "content": text, **more}}


def _arguments(function: dict[str, Any]) -> Any:
    """A number too large for a float, or for Python to print, stays text."""

    def number(text: str) -> Any:
        return json.loads(text) if len(text) < 300 and abs(float(text)) < float("inf") else text

    return json.loads(function["arguments"], parse_float=number, parse_int=number)


def _as_response(text: str, thinking: str, _: list[dict[str, Any]]) -> dict[str, Any]:
    return {"response": text, **({"thinking": thinking} if thinking else {})}


@router.post("/api/chat")
async def chat(body: ChatRequest, service: ServiceDep, state: StateDep) -> Response:
    if not body.messages:
        return await _load_or_unload(body, _as_message, service, state)
    running = await _start(body, ChatPrompt([each.plain() for each in body.messages], body.tools), service, state)
    return await _answer(body, running, _as_message, state, with_context=False)


@router.post("/api/generate")
async def generate(body: GenerateRequest, service: ServiceDep, state: StateDep) -> Response:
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
    if not body.context or "chat" not in served.capabilities:
        return RawPrompt(body.prompt, media) if plain else ChatPrompt(messages)
    _, model = await service.use(body.model, state)
    chat = ChatPrompt(messages, variables=body.chat_template_kwargs.variables())
    ids = await service.compute(lambda: model.tokenize(body.prompt) if plain else chat.tokens(model), bool(body.images))
    bos = await service.compute(lambda: model.tokenize(""))
    return RawPrompt(body.context + (ids[len(bos) :] if ids[: len(bos)] == bos else ids), media)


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
