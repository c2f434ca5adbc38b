"""/infill, as llama-server has it for editors' plug-ins."""

from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Response
from pydantic import Field

from gemmule.runtime.results import Completion
from gemmule.server.errors import Json, as_json
from gemmule.server.generation_request import GenerationRequest, InfillPrompt
from gemmule.server.protocol import Body, Items, Route, ServiceDep, StateDep, Whole, streamed
from gemmule.server.sampling_params import HTTP_OPTIONS, SamplingParams, with_options
from gemmule.server.service import RunningRequest

router = APIRouter(route_class=Route)


class File(Body):
    filename: str = ""
    text: str


@with_options({name: each for each in HTTP_OPTIONS for name in (each.name, *each.aliases)})
class InfillRequest(SamplingParams):
    model: str | None = None
    input_prefix: str
    input_suffix: str
    input_extra: Items[File] = Field(default_factory=list)
    prompt: str = ""  # the start of the cursor's line, which llama-server adds to the prefix
    n_predict: Whole | None = None  # below 0 it is unlimited
    stream: bool = False

    def infill(self) -> InfillPrompt:
        files = [(file.filename, file.text) for file in self.input_extra]
        return InfillPrompt(self.input_prefix + self.prompt, self.input_suffix, files)

    def sampling(self) -> dict[str, Any]:
        sampling = super().sampling()
        if self.n_predict is not None:
            sampling["max_tokens"] = 2**62 if self.n_predict < 0 else self.n_predict
        if sampling["seed"] == -1:
            sampling["seed"] = None
        return sampling


@router.post("/infill")
async def infill(body: InfillRequest, service: ServiceDep, state: StateDep) -> Response:
    inserters = (each.name for each in service.manager.models if "insert" in each.capabilities)
    request = GenerationRequest(body.model or next(inserters, None), [body.infill()], body.sampling())
    running = await service.start(request, state)

    async def events() -> AsyncIterator[str]:
        async for _, piece in running.pieces():
            if piece.text:
                yield _event({"index": 0, "content": piece.text, "tokens": piece.tokens, "stop": False})
            if piece.completion:
                yield _event(_ending(running, piece.completion) | {"content": "", "tokens": []})

    if body.stream:
        return streamed(
            events(),
            "text/event-stream",
            lambda error: _event({"error": {"code": error.status_code, "message": error.detail}}),
        )
    (completion,) = await running.results()
    return Json(_ending(running, completion) | {"content": completion.text, "tokens": completion.tokens})


def _event(content: dict[str, Any]) -> str:
    return f"data: {as_json(content)}\n\n"


def _ending(running: RunningRequest, completion: Completion) -> dict[str, Any]:
    ends_in_text = completion.tokens and running.model.token_bytes(completion.tokens[-1])
    return {
        "index": 0,
        "stop": True,
        "stop_type": "limit" if completion.finish_reason == "length" else "word" if ends_in_text else "eos",
        "model": running.served.name,
        "truncated": False,  # a prompt that does not fit is refused
        "tokens_predicted": len(completion.tokens),
        "tokens_evaluated": completion.prompt_tokens,
        "tokens_cached": completion.cached_tokens,
        "timings": {
            "cache_n": completion.cached_tokens,
            **_timings("prompt", completion.prompt_tokens - completion.cached_tokens, completion.prefill_seconds),
            **_timings("predicted", len(completion.tokens), completion.decode_seconds),
        },
    }


def _timings(phase: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": 1000 * seconds,
        f"{phase}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{phase}_per_second": tokens / seconds if seconds else 0.0,
    }
