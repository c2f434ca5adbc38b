"""/v1/chat/completions."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, ClassVar, Literal, Self

from fastapi import APIRouter, Response
from pydantic import Field, model_validator

from gemmule.runtime.results import Completion, TokenLogprob
from gemmule.server.errors import ApiError, Json
from gemmule.server.generation_request import ChatPrompt, GenerationRequest
from gemmule.server.logprobs import described_logprobs
from gemmule.server.openai.common import ChoiceOptions, Reasoning, choice_stream, envelope, usage
from gemmule.server.openai.messages import Content, plain_parts
from gemmule.server.protocol import (
    Alternatives,
    Items,
    Route,
    ServiceDep,
    StateDep,
    TemplateOptions,
    Translatable,
    Unsupported,
)
from gemmule.server.service import RunningRequest

router = APIRouter(route_class=Route)


class Message(Translatable):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[dict[str, Any]] | None = None
    function_call: dict[str, Any] | None = None
    tool_call_id: str | None = None
    prefix: bool = False  # Mistral's and DeepSeek's continue_final_message

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role in ("system", "developer", "user"):
            raise ValueError("needs the field content")
        return self

    def plain(self) -> dict[str, Any]:
        return vars(self) | {"content": plain_parts(self.content)}


class ChatRequest(ChoiceOptions):
    messages: Annotated[Items[Message], Field(min_length=1)]
    tools: Items[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    functions: Items[dict[str, Any]] | None = None  # the older names of tools and tool_choice
    function_call: Any = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    reasoning_effort: str | None = None
    reasoning: Reasoning | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"

    unsupported: ClassVar[Unsupported] = {
        **ChoiceOptions.unsupported,
        **dict.fromkeys(("audio", "moderation", "echo"), ()),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    @model_validator(mode="before")
    @classmethod
    def _does_not_search(cls, given: Any) -> Any:
        """Even an empty object asks for it."""
        if isinstance(given, dict) and given.get("web_search_options") is not None:
            raise ValueError("has web_search_options, but gemmule does not search the web. Offer a function that does")
        return given

    @property
    def effort(self) -> Reasoning:
        return self.reasoning or Reasoning(effort=self.reasoning_effort)

    @property
    def wants_function_call(self) -> bool:
        return bool(self.functions) and not self.tools

    def chat(self) -> ChatPrompt:
        messages = [message.plain() for message in self.messages]
        continues = self.continue_final_message or self.messages[-1].prefix
        if not (self.add_generation_prompt or continues):
            text = "add_generation_prompt can be false only with continue_final_message."
            raise ApiError(400, text, param="add_generation_prompt")
        older = self.wants_function_call
        return ChatPrompt(
            messages,
            self.functions if older else self.tools,
            self.function_call if older else self.tool_choice,
            False if older else self.parallel_tool_calls,
            self.effort.thinks(),
            variables=self.chat_template_kwargs.variables(),
            continues=continues,
            truncate=self.truncation == "auto",
        )

    def sampling(self) -> dict[str, Any]:
        sampling = super().sampling()
        return sampling | {
            "logprobs": self.top_logprobs if self.logprobs or self.top_logprobs else None,
            "thinking_budget": self.effort.budget(sampling["thinking_budget"]),
        }


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, service: ServiceDep, state: StateDep) -> Response:
    running = await service.start(GenerationRequest(body.model, [body.chat()], body.sampling(), body.n), state)
    if body.stream:
        return choice_stream(
            envelope("chatcmpl-", "chat.completion.chunk", body, running), _deltas(body, running), body, running
        )
    choices = [
        {
            "index": index,
            "message": {"role": "assistant", "content": _content(each), "refusal": None}
            | _thought(each.thinking)
            | _calls(body, each),
            "logprobs": _logprobs(running, each.logprobs),
            "finish_reason": _reason(body, each),
        }
        for index, each in enumerate(await running.results())
    ]
    return Json(
        envelope("chatcmpl-", "chat.completion", body, running) | {"choices": choices, "usage": usage(running, body.n)}
    )


async def _deltas(body: ChatRequest, running: RunningRequest) -> AsyncIterator[dict[str, Any]]:
    def choice(index: int, delta: dict[str, Any], logprobs: Any = None, reason: str | None = None) -> dict[str, Any]:
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    for index in range(body.n):
        yield choice(index, {"role": "assistant", "content": ""})
    async for index, piece in running.pieces():
        logprobs = _logprobs(running, piece.logprobs)
        if piece.text or piece.thinking or (logprobs and logprobs["content"]):
            yield choice(index, {"content": piece.text, **_thought(piece.thinking)}, logprobs)
        if piece.completion:
            calls = _calls(body, piece.completion)
            if calls:
                yield choice(index, calls)
            yield choice(index, {}, reason=_reason(body, piece.completion))


def _content(completion: Completion) -> str | None:
    return None if completion.tool_calls and not completion.text.strip() else completion.text


def _thought(text: str) -> dict[str, str]:
    """Clients know one name or the other."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _calls(body: ChatRequest, completion: Completion) -> dict[str, Any]:
    if not completion.tool_calls:
        return {}
    if body.wants_function_call:
        return {"function_call": completion.tool_calls[0]["function"]}
    return {"tool_calls": [call | {"index": index} for index, call in enumerate(completion.tool_calls)]}


def _reason(body: ChatRequest, completion: Completion) -> str:
    reason = completion.finish_reason
    return "function_call" if reason == "tool_calls" and body.wants_function_call else reason


def _logprobs(running: RunningRequest, logprobs: list[TokenLogprob] | None) -> dict[str, Any] | None:
    return None if logprobs is None else {"content": described_logprobs(running.model, logprobs), "refusal": None}
