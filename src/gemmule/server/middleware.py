"""What every request passes: the access checks, the limit on its body, the watch on its client, and the log."""

import asyncio
import re
import time
from functools import partial
from typing import NoReturn
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gemmule.server.access import Access, Cors
from gemmule.server.dialects import error_response
from gemmule.server.errors import ApiError, log
from gemmule.server.metrics import Metrics
from gemmule.server.request_state import CLIENT_LEFT, RequestState

MAX_BODY_BYTES = 64 << 20
FORM_PATHS = ("/v1/audio/transcriptions",)  # every other body is JSON
UPLOAD_PATH = re.compile(r".*/api/blobs/[^/]+")  # its body goes to the disk as it comes
STALL_SECONDS = 60  # for a client that stops sending its request, or stops reading the answer


class RequestMiddleware:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics) -> None:
        self._app = app
        self._access = access
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        state = scope["gemmule.request_state"] = RequestState()

        async def patient_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                state.status = message["status"]
                MutableHeaders(scope=message)["x-content-type-options"] = "nosniff"
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)
            state.answered = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            with state.cleanup:
                await self._answer(scope, receive, patient_send, state)
        except (TimeoutError, ConnectionError):
            pass
        finally:
            self._record(scope, state)
        return None

    async def _answer(self, scope: Scope, receive: Receive, send: Send, state: RequestState) -> None:
        headers = Headers(scope=scope)
        try:
            self._access.check(scope["method"], scope["path"], headers)
            is_upload = UPLOAD_PATH.fullmatch(scope["path"])
            unread = [] if is_upload else [{"type": "http.request", "body": await _body(headers, receive)}]
        except ApiError as error:
            await Cors(error_response(error, scope["path"]), self._access)(scope, receive, send)
            return
        if is_upload:
            await Cors(self._app, self._access)(scope, partial(_patiently, receive), send)
            return
        if not scope["path"].endswith(FORM_PATHS):
            MutableHeaders(scope=scope)["content-type"] = "application/json"  # whatever `curl -d` says

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        work = asyncio.ensure_future(Cors(self._app, self._access)(scope, replay, send))
        leaving = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        try:
            await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
            if work.done() or state.answered:
                await work
        finally:
            leaving.cancel()
            if work.cancel():
                await asyncio.wait([work])

    def _record(self, scope: Scope, state: RequestState) -> None:
        status = state.status if state.answered else CLIENT_LEFT
        route = getattr(scope.get("route"), "path", "other")  # a label must not grow with what clients send
        self._metrics.requests.labels(route, status).inc()
        work = f" model={state.model} prompt={state.prompt_tokens} answer={state.tokens}" if state.model else ""
        client = (scope.get("client") or "-")[0]
        seconds = time.perf_counter() - state.started
        log.info("%s %s %s %d %.3fs%s", client, scope["method"], quote(scope["path"][:200]), status, seconds, work)


async def _patiently(receive: Receive) -> Message:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            return await receive()
    except TimeoutError:
        raise ApiError(408, f"The request's body stopped coming for {STALL_SECONDS} seconds.") from None


async def _body(headers: Headers, receive: Receive) -> bytes:
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        _too_large()
    body = bytearray()
    while True:
        message = await _patiently(receive)
        if message["type"] == "http.disconnect":
            raise ConnectionError
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            _too_large()
        if not message.get("more_body"):
            return bytes(body)


def _too_large() -> NoReturn:
    raise ApiError(413, f"The request is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send fewer or smaller files.")
