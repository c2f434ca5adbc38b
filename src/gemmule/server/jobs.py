"""The one kind of request that every API is translated to, and its way through the queue to a model."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import gemmule
from gemmule.server.errors import Refusal, log
from gemmule.server.gate import Exchange
from gemmule.server.metrics import Metrics
from gemmule.server.shelf import Served, Shelf

Result = TypeVar("Result")

MAX_ANSWERS = 256  # to one request: its prompts times `n`
MAX_IMAGES = 128


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Mapping[str, Any]]  # their images are bytes or pixels, never paths
    tools: Sequence[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    thinking: bool | None = None
    must_think: bool = False  # otherwise a model that cannot just answers

    @property
    def images(self) -> list[Any]:
        return [part["image"] for message in self.messages for part in message["content"] if part["type"] == "image"]

    def stream(self, model: gemmule.Model, sampling: Mapping[str, Any]) -> gemmule.Stream:
        tools: dict[str, Any] = {"tool_choice": self.tool_choice, "parallel_tool_calls": self.parallel_tool_calls}
        thinking = self.thinking if model.can_think or self.must_think else None
        return model.stream_chat(self.messages, tools=self.tools, thinking=thinking, **tools, **sampling)


@dataclass(frozen=True)
class Raw:
    prompt: str | Sequence[int]
    images: Sequence[bytes] = ()

    def stream(self, model: gemmule.Model, sampling: Mapping[str, Any]) -> gemmule.Stream:
        return model.stream(self.prompt, images=self.images, **sampling)


def message(role: str, text: str, images: Sequence[Any] = (), **more: Any) -> dict[str, Any]:
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": role, "content": parts, **more}


@dataclass(frozen=True)
class Job:
    model: str | None
    prompts: Sequence[Chat | Raw]
    sampling: Mapping[str, Any] = field(default_factory=dict)  # None is unset
    copies: int = 1  # answers to each prompt


@dataclass
class Run:
    """A job that has started. Its answers are numbered prompt by prompt."""

    served: Served
    model: gemmule.Model
    streams: list[gemmule.Stream]
    load_seconds: float
    _exchange: Exchange
    _metrics: Metrics
    completions: dict[int, gemmule.Completion] = field(default_factory=dict)

    async def pieces(self) -> AsyncIterator[tuple[int, gemmule.Piece]]:
        name, exchange, begun = self.served.name, self._exchange, set[int]()
        tokens = self._metrics.tokens.labels(name)
        async for index, piece in self._merged():
            if index not in begun:
                begun.add(index)
                self._metrics.first_token.labels(name).observe(time.perf_counter() - exchange.started)
            exchange.tokens += len(piece.tokens)
            tokens.inc(len(piece.tokens))
            if piece.completion:
                self.completions[index] = piece.completion
                self._metrics.finished(name, piece.completion)
            yield index, piece

    async def results(self) -> list[gemmule.Completion]:
        async for _ in self.pieces():
            pass
        return [self.completions[index] for index in range(len(self.streams))]

    async def _merged(self) -> AsyncIterator[tuple[int, gemmule.Piece]]:
        arrivals: asyncio.Queue[tuple[int, gemmule.Piece] | Exception] = asyncio.Queue()

        async def forward(index: int) -> None:
            try:
                async for piece in self.streams[index]:
                    arrivals.put_nowait((index, piece))
            except Exception as error:
                arrivals.put_nowait(error)

        for index in range(len(self.streams)):
            self._exchange.cleanup.callback(asyncio.ensure_future(forward(index)).cancel)
        while len(self.completions) < len(self.streams):
            if isinstance(arrival := await arrivals.get(), Exception):
                raise Refusal.of(arrival) from None
            yield arrival


class Service:
    def __init__(self, shelf: Shelf, max_queue: int) -> None:
        self.shelf, self.metrics = shelf, Metrics(shelf.statuses)
        self._max_queue, self._queued = max_queue, 0
        self.metrics.queue.set_function(lambda: self._queued)
        # Apart, so that text never waits for the seconds that an image takes.
        self._threads = {images: ThreadPoolExecutor(2, "gemmule-prompts") for images in (False, True)}

    async def use(self, name: str | None, exchange: Exchange) -> tuple[Served, gemmule.Model]:
        """The model stays in memory until the exchange ends."""
        served = self.shelf.find(name)
        if exchange.held:  # asking again could wait for an unload, which waits for this exchange
            return served, exchange.held
        exchange.model = served.name
        try:
            exchange.held = await self.shelf.use(served, exchange.cleanup)
            return served, exchange.held
        except (gemmule.GemmuleError, MemoryError) as error:
            log.warning("%s could not be loaded: %s", served.name, error)
            raise Refusal(503, f"{served.name} could not be loaded. {error}", code="model_not_loaded") from None

    async def compute(self, work: Callable[[], Result], images: bool = False) -> Result:
        """Off the event loop. Whatever gemmule refuses here is the request's fault."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads[images], work)
        except (gemmule.StateError, gemmule.OutOfMemoryError, MemoryError) as error:
            raise Refusal.of(error) from None
        except gemmule.GemmuleError as error:
            code = "context_length_exceeded" if isinstance(error, gemmule.ContextError) else None
            raise Refusal(400, str(error), code=code) from None

    async def start(self, job: Job, exchange: Exchange) -> Run:
        """Everything that can be refused is refused here, before a response begins."""
        if (answers := len(job.prompts) * job.copies) > MAX_ANSWERS:
            raise Refusal(400, f"The request asks for {answers} answers, and the limit is {MAX_ANSWERS}.", param="n")
        if (images := sum(len(prompt.images) for prompt in job.prompts)) > MAX_IMAGES:
            raise Refusal(400, f"The request has {images} images, and the limit is {MAX_IMAGES}. Send fewer.")
        self._join_queue(answers, exchange)
        asked = time.perf_counter()
        served, model = await self.use(job.model, exchange)
        load_seconds = time.perf_counter() - asked
        # If the client leaves meanwhile, the streams are dropped, which cancels them.
        streams = await self.compute(lambda: _streams(job, served, model), images > 0)
        for stream in streams:
            exchange.cleanup.callback(stream.cancel)
        exchange.prompt_tokens = sum(len(stream.prompt) for stream in streams[:: job.copies])
        self.metrics.prompt_tokens.labels(served.name).inc(exchange.prompt_tokens * job.copies)
        return Run(served, model, streams, load_seconds, exchange, self.metrics)

    def close(self) -> None:
        self.shelf.close()
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)

    def _join_queue(self, answers: int, exchange: Exchange) -> None:
        if self._queued >= self._max_queue:
            text = f"The server is busy: its queue of {self._max_queue} is full. Try again, or raise --max-queue."
            raise Refusal(503, text, code="queue_full", headers={"Retry-After": "1"})
        self._queued += answers
        exchange.cleanup.callback(self._leave_queue, answers)

    def _leave_queue(self, answers: int) -> None:
        self._queued -= answers


def _streams(job: Job, served: Served, model: gemmule.Model) -> list[gemmule.Stream]:
    sampling = {
        **served.settings.sampling,
        **{name: value for name, value in job.sampling.items() if value is not None},
    }
    if served.settings.stop:
        own = sampling.get("stop", [])
        sampling["stop"] = [*served.settings.stop, *([own] if isinstance(own, str) else own)]
    seed, streams = sampling.get("seed"), []
    try:
        for prompt in job.prompts:
            for copy in range(job.copies):
                streams.append(prompt.stream(model, sampling if seed is None else {**sampling, "seed": seed + copy}))
    except BaseException:
        for stream in streams:
            stream.cancel()
        raise
    return streams
