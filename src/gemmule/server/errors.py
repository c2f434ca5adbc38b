"""Refusals, in the shape that each API's clients expect."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

import gemmule

log = logging.getLogger("gemmule.server")


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return as_json(content).encode()


def as_json(content: Any) -> str:
    """ASCII, since some clients take U+2028 in a stream for the end of a line."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False)


class Refusal(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(status, message, headers)
        self.param, self.code = param, code

    @staticmethod
    def of(error: Exception) -> "Refusal":
        """For an error of a request that has been accepted."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, gemmule.OptionError | gemmule.PromptError):
            return Refusal(400, str(error))
        if isinstance(error, gemmule.StateError | gemmule.OutOfMemoryError | MemoryError):
            return Refusal(503, str(error) or "The server is out of memory.")
        if isinstance(error, gemmule.GemmuleError):
            return Refusal(500, str(error))
        log.error("A request failed unexpectedly.", exc_info=error)
        return Refusal(500, f"The server failed ({type(error).__name__}). Its log has the details.")

    def openai_body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 403: "permission_error", 501: "not_supported_error"}
        kind = kinds.get(self.status_code, "server_error" if self.status_code >= 500 else "invalid_request_error")
        return {"error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}}

    def ollama_body(self) -> dict[str, Any]:
        return {"error": self.detail}

    def response(self, path: str) -> Json:
        body = self.ollama_body() if path.startswith("/api/") else self.openai_body()
        return Json(body, self.status_code, self.headers)
