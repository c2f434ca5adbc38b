"""Rows through one model, many at a time."""

import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, field
from typing import Any

import gemmule
from gemmule.batch.embedding import EmbeddingOptions, RowEmbedder
from gemmule.batch.rows import Row
from gemmule.runtime.detection import GEOMETRY_SAMPLING, read_detections
from gemmule.runtime.images import MAX_IMAGES
from gemmule.runtime.loading import keep_few_pages

ROWS_AT_ONCE = 96  # more than a step takes, so that a row is ready whenever another ends
IMAGE_GROUP = 8
IDLE_PAGES = 256  # for a prefix that rows share. The rest of a finished row is of no more use


@dataclass(frozen=True)
class JobConfig:
    """All that is the same for every row."""

    source: str
    load_options: Mapping[str, Any]
    sampling: Mapping[str, Any]
    system: str | None = None
    raw: bool = False
    thinking: bool | None = None
    embedding: EmbeddingOptions = field(default_factory=EmbeddingOptions)


@dataclass(frozen=True)
class RowResult:
    result: dict[str, Any]  # a line of the output
    digest: bytes
    cached_tokens: int = 0


class Worker:
    def __init__(self, config: JobConfig) -> None:
        self._config = config
        self._model = gemmule.load(config.source, **config.load_options)
        keep_few_pages(self._model, IDLE_PAGES)
        embeds = "embedding" in self._model.capabilities
        self._embedder = RowEmbedder(self._model, config.embedding) if embeds else None
        self._encoding = threading.Lock()  # one decoded image is in memory at a time
        self._group = threading.Condition()
        self._unencoded = 0  # rows whose images wait for the encoder
        self._encoded = 0  # rows that wait for the rest of their group
        self._is_closed = False

    def answers(self, rows: Iterable[Row]) -> Iterator[RowResult]:
        """As they end. An error that every row would have is raised, and closes the model."""
        unread = iter(rows)
        with ThreadPoolExecutor(ROWS_AT_ONCE, "gemmule-row") as threads:
            try:
                running = {threads.submit(self._answer, row) for row in itertools.islice(unread, ROWS_AT_ONCE)}
                while running:
                    ended, running = wait(running, return_when=FIRST_COMPLETED)
                    yield from (each.result() for each in ended)
                    running |= {threads.submit(self._answer, row) for row in itertools.islice(unread, len(ended))}
            except BaseException:
                self.close()  # or the threads would finish their rows first
                raise

    def close(self) -> None:
        self._is_closed = True
        self._model.close()

    def _answer(self, row: Row) -> RowResult:
        digest = row.digest()
        if self._embedder:
            return RowResult(self._embedder.result(row), digest)
        stream = size = None
        try:
            if row.fault:
                raise gemmule.PromptError(row.fault)
            stream, size = self._start(row)
            completion = stream.result()
        except (gemmule.StateError, gemmule.OutOfMemoryError):
            raise
        except gemmule.GemmuleError as error:
            is_the_rows = isinstance(error, gemmule.PromptError) or (row.images and not self._model.takes_images)
            if not (stream or is_the_rows):
                raise
            completion = gemmule.Completion(finish_reason="error", error=str(error))
        result = {"id": row.id, "text": completion.text}
        if self._config.thinking:
            result["thinking"] = completion.thinking
        if size and not completion.error:
            found = read_detections(completion.text, size, None).as_json()
            result["detections"] = [{"label": each["label"], "box": each["box"]} for each in found["detections"]]
        if completion.logprobs is not None:
            result["logprobs"] = [asdict(each) for each in completion.logprobs]
        result |= {"finish_reason": completion.finish_reason, "prompt_tokens": completion.prompt_tokens}
        result |= {"completion_tokens": len(completion.tokens), "error": completion.error}
        return RowResult(result, digest, completion.cached_tokens)

    def _features(self, row: Row) -> list[gemmule.ImageFeatures]:
        """Rows leave in groups. One by one, each would write its answer alone while the next image is encoded."""
        with self._group:
            self._unencoded += 1
        try:
            with self._encoding:
                if self._is_closed:
                    raise gemmule.StateError("The job has ended.")
                return [self._model.encode_image(image) for image in row.images[: MAX_IMAGES + 1]]
        finally:
            with self._group:
                self._unencoded -= 1
                self._encoded += 1
                if self._unencoded and self._encoded < IMAGE_GROUP:
                    self._group.wait()
                else:
                    self._encoded = 0
                    self._group.notify_all()

    def _start(self, row: Row) -> tuple[gemmule.Stream, tuple[int, int] | None]:
        """With the image's size, if the answer will be boxes."""
        model = self._model
        config = self._config
        images = self._features(row) if row.images else []
        sampling = config.sampling
        size = None
        asks_for_boxes = row.prompt.split()[:1] in (["detect"], ["segment"])
        if "detection" in model.capabilities and images and asks_for_boxes:
            sampling = {**GEOMETRY_SAMPLING, **sampling}
            size = images[-1].size
        if config.raw:
            return model.stream(row.prompt, images=images, **sampling), size
        messages = [{"role": "system", "content": config.system}] if config.system else []
        messages.append({"role": "user", "content": row.prompt})
        return model.stream_chat(messages, images=images, thinking=config.thinking, **sampling), size
