"""The models that were named at start, and which of them are in memory."""

import asyncio
import gc
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from inspect import signature
from pathlib import Path
from typing import TypeVar

from gemmule.core.capabilities import runs_raw
from gemmule.core.errors import OptionError
from gemmule.runtime.cache_fallback import source_or_cache
from gemmule.runtime.footprint import memory_of, usable_memory
from gemmule.runtime.loading import check_sampling, load
from gemmule.runtime.model import Model
from gemmule.runtime.results import Status
from gemmule.server.errors import ApiError, log
from gemmule.server.settings import ModelSettings, Settings, name_key
from gemmule.tools.inspection import ModelInfo, inspect

Result = TypeVar("Result")

_INSPECT_OPTIONS = signature(inspect).parameters.keys()
_CACHE_OPTIONS = ("precision", "context", "device", "draft")  # the others went into a weights cache when it was made


class ServedModel:
    """One model, in memory or not."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.name = settings.name
        self.info = _inspect(settings)
        try:
            check_sampling(settings.sampling, self.info.vocabulary_size)
            check_sampling({"stop": settings.stop}, self.info.vocabulary_size)
        except OptionError as error:
            raise OptionError(f"The settings of {self.name}: {error}") from None
        self.memory = memory_of(settings.options.get("device") or "cpu")
        self.wanted_bytes = self.info.memory_bytes + self.info.cache_bytes // 2
        self.capabilities = frozenset(self.info.capabilities)
        self.runs_raw = runs_raw(settings.options.get("tuned", self.info.tuned), self.capabilities)
        path = Path(self.info.path)
        self.modified = path.stat().st_mtime if path.exists() else time.time()
        self.model: Model | None = None
        self.share = 0  # of the memory, while it is loaded
        self.last_used = 0.0
        self.users = 0
        self.leaving = False
        self.idle = asyncio.Event()
        self.idle.set()

    @property
    def context(self) -> int:
        return self.model.context if self.model else self.info.context

    def hold(self, until: ExitStack) -> Model:
        assert self.model
        self.users += 1
        self.idle.clear()
        until.callback(self._release)
        return self.model

    def _release(self) -> None:
        self.users -= 1
        self.last_used = time.monotonic()
        if not self.users:
            self.idle.set()


def _inspect(settings: ModelSettings) -> ModelInfo:
    options = {name: value for name, value in settings.options.items() if name in _INSPECT_OPTIONS}
    for_cache = {name: value for name, value in options.items() if name in _CACHE_OPTIONS}
    return source_or_cache(
        settings.options,
        lambda: inspect(settings.source, **options),
        lambda cache: inspect(cache, **for_cache),
    )


class ModelManager:
    """One model is loaded or unloaded at a time. A model that must make room finishes its requests first."""

    def __init__(self, settings: Settings) -> None:
        self.models = [ServedModel(model) for model in settings.models]
        self._budgets = {each.memory: usable_memory(settings.memory, each.memory) for each in self.models}
        self._names = {name_key(each.settings.source.rstrip("/")): each for each in reversed(self.models)}
        self._names |= {name_key(each.name): each for each in self.models}
        self._changing = asyncio.Lock()
        self._tasks: set[asyncio.Future[None]] = set()

    def find(self, name: str | None) -> ServedModel:
        """No name means the first model that writes text."""
        served = self._names.get(name_key(name.rstrip("/"))) if name else self.first_with("completion")
        if served:
            return served
        message = f"The model {name!r:.200} was not found. This server has: {', '.join(m.name for m in self.models)}."
        raise ApiError(404, message, param="model", code="model_not_found")

    def first_with(self, capability: str) -> ServedModel:
        """Or else the very first, which then refuses by name."""
        return next((each for each in self.models if capability in each.capabilities), self.models[0])

    def statuses(self) -> dict[str, Status | None]:
        return {each.name: each.model.status() if each.model else None for each in self.models}

    async def use(self, served: ServedModel, until: ExitStack) -> Model:
        if served.model and not served.leaving:
            return served.hold(until)
        await self._changing.acquire()
        # A load cannot be cut short, so it goes on, and keeps the lock, even if its client leaves.
        loading = self._detach(asyncio.ensure_future(self._load(served)))
        try:
            await asyncio.shield(loading)
            return served.hold(until)
        finally:
            loading.add_done_callback(lambda _: self._changing.release())

    def unload_when_idle(self, served: ServedModel) -> asyncio.Future[None]:
        async def unload() -> None:
            async with self._changing:
                await self._unload(served)

        return asyncio.shield(self._detach(asyncio.ensure_future(unload())))

    def close(self) -> None:
        for served in self.models:
            if served.model:
                served.model.close()

    def _detach(self, task: asyncio.Future[None]) -> asyncio.Future[None]:
        self._tasks.add(task)  # the loop keeps only a weak reference
        task.add_done_callback(self._tasks.discard)
        return task

    async def _load(self, served: ServedModel) -> None:
        if served.model:
            return
        budget = self._budgets[served.memory]
        rivals = [each for each in self.models if each.memory == served.memory]
        options = served.settings.options
        needed = min(budget, served.wanted_bytes)
        if "memory" in options:
            needed = min(budget, usable_memory(options["memory"], served.memory))
        while any(each.model for each in rivals):
            loaded = [each for each in rivals if each.model]
            if needed <= min(budget - sum(each.share for each in loaded), usable_memory(None, served.memory)):
                break
            await self._unload(min(loaded, key=lambda each: (each.users > 0, each.last_used)))
        # What all the models together leave over lets each of them batch more requests.
        spare = max(0, budget - sum(each.wanted_bytes for each in rivals))
        share = needed if "memory" in options else needed + spare // len(rivals)
        start = time.perf_counter()
        served.model = await in_background(lambda: load(served.settings.source, **{**options, "memory": share}))
        served.share = share
        served.last_used = time.monotonic()
        log.info("Loaded %s in %.1f s, with a context of %d.", served.name, time.perf_counter() - start, served.context)

    async def _unload(self, served: ServedModel) -> None:
        if served.model is None:
            return
        served.leaving = True
        await served.idle.wait()
        await in_background(served.model.close)
        served.model = None
        served.leaving = False
        gc.collect()
        log.info("Unloaded %s.", served.name)


async def in_background(work: Callable[[], Result]) -> Result:
    """On a daemon thread: Ctrl-C must not wait for a download to end."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    outcome.set_running_or_notify_cancel()
    threading.Thread(target=run, name="gemmule-loader", daemon=True).start()
    return await asyncio.wrap_future(outcome)
