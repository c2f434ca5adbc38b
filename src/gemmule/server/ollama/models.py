"""/api/tags, /api/ps, /api/show and /api/version."""

import hashlib
import json
import math
import time
from collections import Counter
from typing import Any

from fastapi import APIRouter

from gemmule.core.version import __version__
from gemmule.server.errors import Json
from gemmule.server.model_manager import ServedModel
from gemmule.server.ollama import CAPABILITIES, OPTION_NAMES, timestamp
from gemmule.server.protocol import Body, Route, ServiceDep
from gemmule.tools.inspection import ModelInfo

router = APIRouter(route_class=Route)

API_VERSION = "0.24.0"  # of Ollama: clients choose their features by it
FOREVER_SECONDS = 100 * 365 * 86400  # a model stays until its memory is needed


class ShowRequest(Body):
    model: str | None = None
    name: str | None = None


@router.get("/api/version")
async def version() -> Json:
    return Json({"version": API_VERSION, "gemmule": __version__})


@router.get("/api/tags")
async def tags(service: ServiceDep) -> Json:
    return Json(
        {"models": [_listed(each) | {"modified_at": timestamp(each.modified)} for each in service.manager.models]}
    )


@router.get("/api/ps")
async def loaded(service: ServiceDep) -> Json:
    state = {"expires_at": timestamp(time.time() + FOREVER_SECONDS), "size_vram": 0}
    models = [_listed(each) | state | {"context_length": each.context} for each in service.manager.models if each.model]
    return Json({"models": models})


@router.post("/api/show")
async def show(body: ShowRequest, service: ServiceDep) -> Json:
    served = service.manager.find(body.model or body.name)
    info = served.info
    settings = served.settings
    pairs = [(OPTION_NAMES.get(name, name), value) for name, value in settings.sampling.items()]
    parameters = [
        f"{name} {json.dumps(value)}" for name, value in (*pairs, *(("stop", stop) for stop in settings.stop))
    ]
    sizes = {
        "context_length": served.context,
        "embedding_length": info.dimensions or info.hidden_size,
        "block_count": info.layers,
        "feed_forward_length": info.mlp_size,
        "vocab_size": info.vocabulary_size,
        "attention.head_count": info.heads,
        "attention.head_count_kv": info.kv_heads,
        "attention.key_length": info.head_size,
        "attention.sliding_window": info.sliding_window,
        "vision.image_size": info.image_size,
    }
    general = {"general.architecture": info.family, "general.parameter_count": info.parameters}
    return Json(
        {
            "modelfile": "\n".join([f"FROM {_tagged(served)}", *(f"PARAMETER {line}" for line in parameters), ""]),
            "parameters": "\n".join(parameters),
            "template": "{{ .Prompt }}",  # Ollama's own answer for a model whose format is not a Go template
            "details": _details(info),
            "model_info": general | {f"{info.family}.{key}": value for key, value in sizes.items() if value},
            "tensors": [vars(tensor) for tensor in info.tensors],
            "capabilities": [each for each in CAPABILITIES if each in served.capabilities],
            "modified_at": timestamp(served.modified),
        }
    )


def _tagged(served: ServedModel) -> str:
    return served.name if ":" in served.name.rpartition("/")[2] else f"{served.name}:latest"


def _listed(served: ServedModel) -> dict[str, Any]:
    """The digest tells models apart, without reading gigabytes of weights."""
    digest = hashlib.sha256(repr((served.settings, served.modified)).encode()).hexdigest()
    name = _tagged(served)
    info = served.info
    return {"name": name, "model": name, "size": info.weight_bytes, "digest": digest, "details": _details(info)}


def _details(info: ModelInfo) -> dict[str, Any]:
    weights = Counter[str]()
    for tensor in info.tensors:
        weights[tensor.type] += math.prod(tensor.shape)
    count = info.parameters
    return {
        "parent_model": "",
        "format": "safetensors" if info.format == "hf" else info.format,
        "family": info.family,
        "families": [info.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": weights.most_common(1)[0][0],
    }
