"""/v1/completions."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import PlainValidator

import gemmule
from gemmule.server.errors import Json, Refusal
from gemmule.server.jobs import Job, Raw, Run
from gemmule.server.logprobs import LogprobColumns
from gemmule.server.openai.common import ChoiceOptions, choice_stream, envelope, usage
from gemmule.server.wire import Alternatives, Image, Items, Route, TheExchange, TheService

router = APIRouter(route_class=Route)


def _prompts(given: Any) -> Any:
    """The model checks the ids."""
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if not all(isinstance(prompt, str | list) for prompt in prompts):
        raise ValueError("should be a string, a list of token ids, or a list of either")
    return prompts


class CompletionRequest(ChoiceOptions):
    prompt: Annotated[list[Any], PlainValidator(_prompts, str | list[str] | list[int] | list[list[int]])]
    images: Items[Image] = []  # noqa: RUF012 (pydantic copies it)
    echo: bool = False
    logprobs: Alternatives | None = None
    suffix: str | None = None
    best_of: int | None = None

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}


class _Choice:
    def __init__(self, body: CompletionRequest, run: Run, index: int) -> None:
        self._index, self._columns = index, LogprobColumns(run.model)
        self._first_token, prompt = run.streams[index].prompt[0], body.prompt[index // body.n]
        # Image slots are given as ids too, but may lie past the tokenizer's last.
        ids = (token for token in run.streams[index].prompt if token >= 0)
        self._echo = "" if not body.echo else prompt if isinstance(prompt, str) else run.model.detokenize(ids)

    def next(self, part: gemmule.Piece | gemmule.Completion, reason: str | None) -> dict[str, Any]:
        text, self._echo = self._echo + part.text, ""
        echoed: list[Any] = [] if part.prompt_logprobs is None else [self._first_token, *part.prompt_logprobs]
        logprobs = None if part.logprobs is None else self._columns.columns([*echoed, *part.logprobs])
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}


@router.post("/v1/completions")
async def completions(body: CompletionRequest, service: TheService, exchange: TheExchange) -> Response:
    if body.suffix:
        raise Refusal(400, "suffix is not supported. Write the model's own fill-in tokens into prompt.", param="suffix")
    if body.best_of not in (None, body.n):
        raise Refusal(400, "best_of is not supported. Ask for n answers with logprobs, and choose.", param="best_of")
    prompts = [Raw(prompt, body.images) for prompt in body.prompt]
    run = await service.start(Job(body.model, prompts, body.sampling(), body.n), exchange)
    head, choices = (
        envelope("cmpl-", "text_completion", body, run),
        [_Choice(body, run, i) for i in range(len(run.streams))],
    )

    async def deltas() -> AsyncIterator[dict[str, Any]]:
        async for index, piece in run.pieces():
            choice = choices[index].next(piece, piece.completion.finish_reason if piece.completion else None)
            if choice["text"] or choice["logprobs"] or choice["finish_reason"]:
                yield choice

    if body.stream:
        return choice_stream(head, deltas(), body, run)
    results = await run.results()
    whole = await service.compute(
        lambda: [each.next(r, r.finish_reason) for each, r in zip(choices, results, strict=True)]
    )
    return Json(head | {"choices": whole, "usage": usage(run, body.n)})
