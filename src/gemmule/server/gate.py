"""What every request passes: the access checks, the limit on its body, the watch on its client, and the log."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NoReturn
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gemmule import Model
from gemmule.server.access import Access, Cors
from gemmule.server.errors import Refusal, log
from gemmule.server.metrics import Metrics

MAX_BODY_BYTES = 64 << 20
STALL_SECONDS = 60  # for a client that stops sending its request, or stops reading the answer
CLIENT_LEFT = 499  # nginx's code


@dataclass
class Exchange:
    """One request and its response."""

    started: float = field(default_factory=time.perf_counter)
    cleanup: ExitStack = field(default_factory=ExitStack)  # runs however the exchange ends
    status: int = CLIENT_LEFT
    answered: bool = False
    model: str | None = None
    held: Model | None = None
    prompt_tokens: int = 0
    tokens: int = 0


class Gate:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange = scope["exchange"] = Exchange()

        async def patient_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                MutableHeaders(scope=message)["x-content-type-options"] = "nosniff"
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)
            exchange.answered = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            with exchange.cleanup:
                await self._answer(scope, receive, patient_send, exchange)
        except (TimeoutError, ConnectionError):
            pass
        finally:
            self._record(scope, exchange)
        return None

    async def _answer(self, scope: Scope, receive: Receive, send: Send, exchange: Exchange) -> None:
        headers = Headers(scope=scope)
        try:
            self._access.check(scope["method"], scope["path"], headers)
            unread = [{"type": "http.request", "body": await _body(headers, receive)}]
        except Refusal as refusal:
            await Cors(refusal.response(scope["path"]), self._access)(scope, receive, send)
            return
        MutableHeaders(scope=scope)["content-type"] = "application/json"  # whatever `curl -d` says

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        work = asyncio.ensure_future(Cors(self._app, self._access)(scope, replay, send))
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            if work.done() or exchange.answered:
                await work
        finally:
            leaving.cancel()
            if work.cancel():
                await asyncio.wait([work])

    def _record(self, scope: Scope, exchange: Exchange) -> None:
        status = exchange.status if exchange.answered else CLIENT_LEFT
        route = getattr(scope.get("route"), "path", "other")  # a label must not grow with what clients send
        self._metrics.requests.labels(route, status).inc()
        work = f" model={exchange.model} prompt={exchange.prompt_tokens} answer={exchange.tokens}" * bool(
            exchange.model
        )
        client, seconds = (scope.get("client") or "-")[0], time.perf_counter() - exchange.started
        log.info("%s %s %s %d %.3fs%s", client, scope["method"], quote(scope["path"][:200]), status, seconds, work)


async def _body(headers: Headers, receive: Receive) -> bytes:
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        _too_large()
    body = bytearray()
    while True:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await receive()
        except TimeoutError:
            raise Refusal(408, f"The request's body stopped coming for {STALL_SECONDS} seconds.") from None
        if message["type"] == "http.disconnect":
            raise ConnectionError
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            _too_large()
        if not message.get("more_body"):
            return bytes(body)


def _too_large() -> NoReturn:
    raise Refusal(413, f"The request is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send fewer or smaller images.")
