"""/tokenize, /detokenize and /apply-template, as llama-server has them."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from gemmule.server.errors import Json
from gemmule.server.openai.chat import ChatRequest
from gemmule.server.protocol import Body, Route, ServiceDep, StateDep

router = APIRouter(route_class=Route)

MAX_CHARACTERS = 4_000_000


class TokenizeRequest(Body):
    model: str | None = None
    content: Annotated[str, Field(max_length=MAX_CHARACTERS)]
    add_special: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, service: ServiceDep, state: StateDep) -> Json:
    _, model = await service.use(body.model, state)
    tokens, bos = await service.compute(lambda: (model.tokenize(body.content), model.tokenize("")))
    typed = bos and body.content.startswith(model.detokenize(bos, control_tokens=True))
    return Json({"tokens": tokens if body.add_special or typed else tokens[len(bos) :]})


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, service: ServiceDep, state: StateDep) -> Json:
    _, model = await service.use(body.model, state)
    return Json({"content": await service.compute(lambda: model.detokenize(body.tokens, control_tokens=True))})


@router.post("/apply-template")
async def apply_template(body: ChatRequest, service: ServiceDep, state: StateDep) -> Json:
    _, model = await service.use(body.model, state)
    ids = await service.tokens(body.model, body.chat(), state)
    return Json({"prompt": await service.compute(lambda: model.detokenize(ids, control_tokens=True))})
