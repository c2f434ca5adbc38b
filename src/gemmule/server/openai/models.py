"""/v1/models."""

from typing import Any

from fastapi import APIRouter

from gemmule.server.errors import Json
from gemmule.server.shelf import Served
from gemmule.server.wire import TheService

router = APIRouter()


@router.get("/v1/models")
async def list_models(service: TheService) -> Json:
    return Json({"object": "list", "data": [_described(served) for served in service.shelf.models]})


@router.get("/v1/models/{name:path}")
async def get_model(name: str, service: TheService) -> Json:
    return Json(_described(service.shelf.find(name)))


def _described(served: Served) -> dict[str, Any]:
    standard = {"id": served.name, "object": "model", "created": int(served.modified), "owned_by": "gemmule"}
    return standard | {
        "family": served.info.family,
        "capabilities": served.capabilities,
        "context_length": served.context,
    }
