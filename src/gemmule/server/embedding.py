"""An embedding request's way through the queue to a model, for every dialect."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends
from pydantic import Field, PlainValidator, TypeAdapter

from gemmule.core.turns import pausing
from gemmule.runtime.embedding import Embedder, Prepared, Vectors, blaming
from gemmule.runtime.model import embedder_of
from gemmule.server.errors import ApiError, log
from gemmule.server.protocol import Body, Image, ServiceDep, Sound, Video
from gemmule.server.request_state import RequestState
from gemmule.server.service import MAX_MEDIA, InferenceService

MAX_INPUTS = 2048  # as OpenAI has it
TRUNCATED_HEADER = "X-Gemmule-Truncated"


class _Mixed(Body):
    text: str | None = None
    image: Image | None = None
    audio: Sound | None = None
    video: Video | None = None


_MIXED = TypeAdapter(_Mixed)


def _input(given: Any) -> Any:
    """Text, token ids, or an object whose files are base64."""
    if isinstance(given, str) or (isinstance(given, list) and all(type(each) is int for each in given)):
        return given
    if not isinstance(given, dict) or not given or given.keys() - _Mixed.model_fields.keys():
        raise ValueError("should be a string, or an object with text, image, audio or video")
    mixed = _MIXED.validate_python(given)
    return {key: getattr(mixed, key) for key in given}


Input = Annotated[Any, PlainValidator(_input, str)]
Inputs = Annotated[list[Input], Field(fail_fast=True, max_length=MAX_INPUTS)]


@dataclass(frozen=True, kw_only=True)
class EmbeddingRequest:
    model: str | None
    inputs: Sequence[Any]
    field: str  # that holds them, for messages
    prompt_name: str | None = None
    query: Any = None  # with one, the inputs are documents to search, and its vector comes last
    dimensions: int | None = None
    truncate: bool = False
    most_tokens: int | None = None


@dataclass(frozen=True)
class Embedded:
    model: str
    vectors: Vectors
    tokens: int
    load_seconds: float
    headers: dict[str, str]


async def _has_embedder(service: ServiceDep) -> None:
    """Clients probe for a 501, with any body. A store may get an embedder at any time."""
    manager = service.manager
    if not manager.has_store and not any("embedding" in each.capabilities for each in manager.models):
        raise ApiError(501, "Embeddings are not implemented: gemmule was started with no embedding model. Name one.")


NEEDS_EMBEDDER = [Depends(_has_embedder)]


async def embedded(request: EmbeddingRequest, service: InferenceService, state: RequestState) -> Embedded:
    media = sum(len(each.keys() - {"text"}) for each in (*request.inputs, request.query) if isinstance(each, dict))
    if media > MAX_MEDIA:
        raise ApiError(400, f"The request has {media} pictures, sounds and videos, and the limit is {MAX_MEDIA}.")
    service.join_queue(1, state)
    asked = time.perf_counter()
    served, model = await service.use(request.model or service.manager.first_with("embedding").name, state)
    load_seconds = time.perf_counter() - asked
    embedder = await service.compute(lambda: embedder_of(model))
    await service.compute(lambda: embedder.check(request.prompt_name, request.dimensions))
    prepared = await service.compute(lambda: [work() for work in pausing(_preparations(request, embedder))])
    job = embedder.submit(prepared)
    state.cleanup.callback(job.cancel)
    try:
        vectors = embedder.finished(await asyncio.wrap_future(job), request.dimensions)
    except Exception as error:
        raise ApiError.of(error) from None
    tokens = sum(each.token_count for each in prepared)
    state.prompt_tokens += tokens
    service.metrics.prompt_tokens.labels(served.name).inc(tokens)
    cut = sum(each.was_cut for each in prepared)
    if cut:
        log.warning("Cut %d of %d inputs to the context of %s.", cut, len(prepared), served.name)
    return Embedded(served.name, vectors, tokens, load_seconds, {TRUNCATED_HEADER: str(cut)} if cut else {})


def _preparations(request: EmbeddingRequest, embedder: Embedder) -> list[Callable[[], Prepared]]:
    def preparation(item: Any, place: str, role: str) -> Callable[[], Prepared]:
        name = request.prompt_name if request.query is None else embedder.search_prompt(item, role)

        def prepare() -> Prepared:
            with blaming(place):
                if isinstance(item, list):
                    return embedder.prepare_ids(item)
                return embedder.prepare(item, name, request.truncate, request.most_tokens)

        return prepare

    listed = [preparation(item, f"{request.field}[{index}]", "document") for index, item in enumerate(request.inputs)]
    return listed if request.query is None else [*listed, preparation(request.query, "query", "query")]
