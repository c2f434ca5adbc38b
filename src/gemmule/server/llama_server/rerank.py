"""/v1/rerank, in the shape that Jina and Cohere gave it. A score is the cosine of a document and the query."""

from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import AliasChoices, Field

from gemmule.runtime.embedding import ranked
from gemmule.server.embedding import NEEDS_EMBEDDER, EmbeddingRequest, Input, Inputs, embedded
from gemmule.server.errors import ApiError, Json
from gemmule.server.protocol import Body, Route, ServiceDep, StateDep, Whole

router = APIRouter(route_class=Route, dependencies=NEEDS_EMBEDDER)


class Request(Body):
    model: str | None = None
    query: Input
    documents: Inputs
    top_n: Annotated[Whole | None, Field(ge=1, validation_alias=AliasChoices("top_n", "top_k"))] = None
    return_documents: bool = False
    truncate: bool = False


@router.post("/v1/rerank")
@router.post("/v1/reranking", include_in_schema=False)
@router.post("/rerank", include_in_schema=False)
async def rerank(body: Request, service: ServiceDep, state: StateDep) -> Json:
    if not body.documents:
        raise ApiError(400, "documents must not be empty.", param="documents")
    request = EmbeddingRequest(inputs=body.documents, field="documents", **body.fields("model", "query", "truncate"))
    result = await embedded(request, service, state)
    results: list[dict[str, Any]] = []
    for index, score in ranked(result.vectors[-1], result.vectors[:-1])[: body.top_n]:
        results.append({"index": index, "relevance_score": score})
        if body.return_documents:
            document = body.documents[index]
            results[-1]["document"] = {"text": document.get("text") if isinstance(document, dict) else document}
    usage = {"prompt_tokens": result.tokens, "total_tokens": result.tokens}
    return Json({"model": result.model, "object": "list", "usage": usage, "results": results}, headers=result.headers)
