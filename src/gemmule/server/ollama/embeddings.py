"""/api/embed, and the older /api/embeddings."""

import time
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import BeforeValidator

from gemmule.runtime.embedding import as_numbers
from gemmule.server.embedding import NEEDS_EMBEDDER, Embedded, EmbeddingRequest, Inputs, embedded
from gemmule.server.errors import Json
from gemmule.server.ollama.generation import Staying
from gemmule.server.protocol import Body, Count, Route, ServiceDep, StateDep, Whole, listed
from gemmule.server.request_state import RequestState
from gemmule.server.service import InferenceService

router = APIRouter(route_class=Route, dependencies=NEEDS_EMBEDDER)


class Options(Body):
    num_ctx: Whole = 0


class Request(Staying):
    model: str | None = None
    options: Options = Options()
    prompt_name: str | None = None


class EmbedRequest(Request):
    input: Annotated[Inputs, BeforeValidator(lambda given: listed(given) if given != "" else [])] = []  # noqa: RUF012
    truncate: bool = True
    dimensions: Count = 0


class OlderRequest(Request):
    prompt: str = ""


@router.post("/api/embed")
async def embed(body: EmbedRequest, service: ServiceDep, state: StateDep) -> Json:
    options = {"truncate": body.truncate, "dimensions": body.dimensions or None}
    result = await _embedded(body, service, state, inputs=body.input, field="input", **options)

    def response() -> Json:
        figures = {
            "total_duration": round(1e9 * (time.perf_counter() - state.started)),
            "load_duration": round(1e9 * result.load_seconds),
            "prompt_eval_count": result.tokens,
        }
        vectors = list(map(as_numbers, result.vectors))
        return Json({"model": body.model or result.model, "embeddings": vectors, **figures}, headers=result.headers)

    return await service.compute(response)


@router.post("/api/embeddings")
async def embed_one(body: OlderRequest, service: ServiceDep, state: StateDep) -> Json:
    result = await _embedded(body, service, state, inputs=[body.prompt] if body.prompt else [], field="prompt")
    return Json({"embedding": as_numbers(result.vectors.ravel())})


async def _embedded(body: Request, service: InferenceService, state: RequestState, **fields: Any) -> Embedded:
    """Without inputs, it only loads the model."""
    state.keep_alive = body.keep_alive
    most_tokens = body.options.num_ctx if body.options.num_ctx > 0 else None
    request = EmbeddingRequest(model=body.model, prompt_name=body.prompt_name, most_tokens=most_tokens, **fields)
    result = await embedded(request, service, state)
    if body.unloads:
        state.cleanup.callback(service.manager.unload_when_idle, service.manager.find(result.model))
    return result
