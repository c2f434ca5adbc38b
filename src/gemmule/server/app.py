"""The ASGI application."""

from contextlib import ExitStack

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

import gemmule
from gemmule.server import geometry, site, tokens
from gemmule.server.access import Access
from gemmule.server.errors import Json, Refusal
from gemmule.server.gate import Gate
from gemmule.server.jobs import Service
from gemmule.server.ollama import generation
from gemmule.server.ollama import models as ollama_models
from gemmule.server.openai import chat, completions, models, responses
from gemmule.server.settings import Settings
from gemmule.server.shelf import Shelf
from gemmule.server.wire import refusal_of


class Application:
    """Making one checks every model's headers. It answers from then on, and is healthy once `start` has returned."""

    def __init__(self, settings: Settings) -> None:
        self._service, self._masks = Service(Shelf(settings), settings.max_queue), geometry.Masks(settings.mask_decoder)
        # FastAPI's own pages of documentation load their scripts from a CDN.
        api = self._api = FastAPI(title="gemmule", version=gemmule.__version__, docs_url=None, redoc_url=None)
        api.state.service, api.state.masks, api.state.ready = self._service, self._masks, False
        for module in (chat, completions, responses, models, geometry, generation, ollama_models, tokens, site):
            api.include_router(module.router, responses={"4XX": {"description": "The error names the cause."}})
        for kind in (HTTPException, RequestValidationError, Exception):
            api.add_exception_handler(kind, _refuse)
        self._gate = Gate(api, Access(settings), self._service.metrics)

    async def start(self) -> None:
        shelf = self._service.shelf
        if any(served.is_paligemma for served in shelf.models):
            self._masks.fetch_if_missing()
        with ExitStack() as loaded:
            await shelf.use(shelf.models[0], loaded)
        self._api.state.ready = True

    def close(self) -> None:
        self._service.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._live(receive, send) if scope["type"] == "lifespan" else self._gate(scope, receive, send))

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        try:
            await self.start()
            await send({"type": "lifespan.startup.complete"})
            await receive()
        except gemmule.GemmuleError as error:
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            raise
        finally:
            self.close()
        await send({"type": "lifespan.shutdown.complete"})


async def _refuse(request: Request, error: Exception) -> Json:
    path = request.scope["path"]
    if isinstance(error, RequestValidationError):
        error = refusal_of(error.errors())
    elif isinstance(error, HTTPException) and not isinstance(error, Refusal):
        text = f"{path[:200]} does not take {request.method}." if error.status_code == 405 else error.detail
        error = (
            site.unknown_path(path)
            if error.status_code == 404
            else Refusal(error.status_code, text, headers=error.headers)
        )
    return Refusal.of(error).response(path)
