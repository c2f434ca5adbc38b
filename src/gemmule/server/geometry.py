"""/v1/detect and /v1/segment."""

import asyncio
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Request
from pydantic import BeforeValidator, Field

import gemmule
from gemmule.runtime.detection import GEOMETRY_SAMPLING, MaskDecoder, load_mask_decoder, read_detections, task_prompt
from gemmule.server.errors import Json, Refusal, log
from gemmule.server.jobs import Chat, Job, message
from gemmule.server.shelf import in_background
from gemmule.server.wire import Body, Count, Image, Items, Route, TheExchange, TheService, listed

router = APIRouter(route_class=Route)


class Masks:
    """The mask decoder. It is read or fetched when the server starts, never because of a request."""

    def __init__(self, path: Path | None) -> None:
        self._decoder = None if path is None else load_mask_decoder(path)
        self._fault = ""
        self._fetching: asyncio.Future[None] | None = None

    def fetch_if_missing(self) -> None:
        if self._decoder is None:
            self._fetching = asyncio.ensure_future(self._fetch())

    async def _fetch(self) -> None:
        try:
            self._decoder = await in_background(lambda: load_mask_decoder(None))
        except gemmule.GemmuleError as error:
            self._fault = str(error)
            log.warning("/v1/segment is off. %s", error)

    async def decoder(self) -> MaskDecoder:
        if self._fetching:
            await asyncio.shield(self._fetching)
        if self._decoder is None:
            raise Refusal(501, self._fault)
        return self._decoder


class LocateRequest(Body):
    model: str | None = None
    image: Image
    labels: Annotated[Items[str], BeforeValidator(listed, json_schema_input_type=str | list[str]), Field(min_length=1)]
    max_tokens: Count | None = None


@router.post("/v1/detect")
@router.post("/v1/segment")
async def locate(body: LocateRequest, request: Request, service: TheService, exchange: TheExchange) -> Json:
    shelf, task = service.shelf, request.url.path.rpartition("/")[2]
    served = shelf.find(body.model or next((each.name for each in shelf.models if each.is_paligemma), None))
    if not served.is_paligemma:
        raise Refusal(400, f"{served.name} is not PaliGemma, so it gives no boxes or masks.", param="model")
    masks = await request.app.state.masks.decoder() if task == "segment" else None
    prompt, size = await service.compute(
        lambda: (task_prompt(task, body.labels), gemmule.open_image(body.image).size), True
    )
    sampling = GEOMETRY_SAMPLING | dict(served.settings.sampling) | {"temperature": 0}
    sampling |= {} if body.max_tokens is None else {"max_tokens": body.max_tokens}
    run = await service.start(Job(served.name, [Chat([message("user", prompt, [body.image])])], sampling), exchange)
    (completion,) = await run.results()
    found = await service.compute(lambda: read_detections(completion.text, size, masks).as_json(), True)
    return Json({"model": body.model or served.name, **found, "finish_reason": completion.finish_reason})
