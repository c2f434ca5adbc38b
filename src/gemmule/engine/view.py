"""Several models on one engine. They share its queue, its KV cache and its weights, and may each add an adapter."""

import secrets
from collections.abc import Iterable

from gemmule.core.errors import StateError
from gemmule.core.step import Backend
from gemmule.engine.engine import Engine
from gemmule.engine.request import Request, Variant


class EngineView(Engine):
    """Takes an engine's place for one model, and has no loop of its own. Closing it leaves the engine running."""

    def __init__(self, engine: Engine, adapted: Backend | None) -> None:
        self.scheduler = engine.scheduler
        self.speculator = engine.speculator
        self.capacity = engine.capacity
        self._engine = engine
        # An adapter changes keys and values, so its pages must never serve another's prompt.
        self._variant: Variant | None = Variant(adapted, secrets.token_bytes(16) if adapted else b"")

    def submit(self, requests: Iterable[Request]) -> None:
        requests = list(requests)
        for request in requests:
            request.variant = self._open_variant()
        self._engine.submit(requests)

    def backend(self) -> Backend:
        base = self._engine.backend()
        return self._open_variant().backend or base

    @property
    def running(self) -> int:
        return sum(each.request.variant is self._variant for each in list(self.scheduler.running))

    @property
    def waiting(self) -> int:
        return sum(each.variant is self._variant for each in self._engine.waiting_requests())

    def cancel(self, request: Request) -> None:
        self._engine.cancel(request)

    def close(self) -> None:
        self._variant = None

    def _open_variant(self) -> Variant:
        if self._variant is None:
            raise StateError("This model is closed. Load it again.")
        return self._variant
