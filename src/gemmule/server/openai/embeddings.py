"""/v1/embeddings."""

import base64
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BeforeValidator

from gemmule.runtime.embedding import Vectors, as_numbers
from gemmule.server.embedding import NEEDS_EMBEDDER, EmbeddingRequest, Inputs, embedded
from gemmule.server.errors import ApiError, Json
from gemmule.server.protocol import Body, Route, ServiceDep, StateDep, Whole

router = APIRouter(route_class=Route, dependencies=NEEDS_EMBEDDER)


def _listed(given: Any) -> Any:
    """A list of numbers is one input, as token ids."""
    return given if isinstance(given, list) and not (given and type(given[0]) is int) else [given]


class Request(Body):
    model: str | None = None
    input: Annotated[Inputs, BeforeValidator(_listed)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Whole | None = None
    prompt_name: str | None = None
    truncate: bool = False


@router.post("/v1/embeddings")
async def embeddings(body: Request, service: ServiceDep, state: StateDep) -> Json:
    if not body.input or not all(body.input):
        raise ApiError(400, "input must not be empty, nor hold an empty string.", param="input")
    options = body.fields("model", "dimensions", "prompt_name", "truncate")
    result = await embedded(EmbeddingRequest(inputs=body.input, field="input", **options), service, state)
    written = _base64 if body.encoding_format == "base64" else as_numbers

    def response() -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": written(vector)}
            for index, vector in enumerate(result.vectors)
        ]
        usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
        return Json({"object": "list", "data": data, "model": result.model, "usage": usage}, headers=result.headers)

    return await service.compute(response)


def _base64(vector: Vectors) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
