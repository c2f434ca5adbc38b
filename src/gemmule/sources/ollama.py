"""Ollama's local store. Its blobs are read where they lie."""

import os
import re
from pathlib import Path
from typing import Any

from gemmule.core.errors import ModelFileError, UnsupportedError
from gemmule.core.files import damaged, read_text, reading
from gemmule.core.settings import Settings
from gemmule.sources.located import Located, Manifest

_SYSTEM_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
_SAME_NAMES = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "stop",
    "repeat_last_n",
    "presence_penalty",
    "frequency_penalty",
)
_OPTIONS = {name: name for name in _SAME_NAMES} | {"repeat_penalty": "repetition_penalty"}
_OPTIONS_UNLESS_NEGATIVE = {"num_predict": "max_tokens", "seed": "seed"}


def find(name: str) -> Located:
    store, path = _find_manifest(name)
    layers: dict[str, Path] = {}
    for layer in Settings.read(path).get("layers", list) or []:
        match layer:
            case {"mediaType": str(kind), "digest": str(digest)} if re.fullmatch(r"sha256[:-][0-9a-f]{64}", digest):
                layers[kind.rpartition(".")[2]] = store / "blobs" / digest.replace(":", "-")
            case _:
                raise damaged(path, "one of its layers is malformed")
    if "model" not in layers or "adapter" in layers:
        cause = "has an ADAPTER" if "adapter" in layers else "has no GGUF weights"
        raise UnsupportedError(f"ollama:{name} {cause}. Use a plain GGUF model, and --lora for a PEFT adapter.")
    manifest = _read_modelfile(path, layers)
    return Located(layers["model"], layers.get("projector"), manifest=manifest, drafter=layers.get("draft"))


def _read_modelfile(path: Path, layers: dict[str, Path]) -> Manifest:
    """Its PARAMETER and SYSTEM lines. Its Go template only tells that the model chats."""
    parameters = Settings.read(layers["params"]) if "params" in layers else Settings(path, {})
    template = read_text(layers["template"]) if "template" in layers else ""
    sampling: dict[str, Any] = {ours: parameters.values[key] for key, ours in _OPTIONS.items() if parameters.has(key)}
    for key, ours in _OPTIONS_UNLESS_NEGATIVE.items():
        value = parameters.get(key, int)
        if value and value > 0:
            sampling[ours] = value
    return Manifest(
        path,
        sampling,
        system=read_text(layers["system"]) if "system" in layers else None,
        context=parameters.size("num_ctx") if parameters.has("num_ctx") else None,
        chats=template.replace(" ", "").strip() not in ("", "{{.Prompt}}"),
    )


def _find_manifest(name: str) -> tuple[Path, Path]:
    """Names ignore case, and may leave out the host, the namespace and the tag."""
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = [Path(chosen)] if chosen else [Path.home() / ".ollama" / "models", *map(Path, _SYSTEM_STORES)]
    known = {}
    for store in reversed(stores):
        with reading(store):
            for path in (store / "manifests").glob("*/*/*/*") if os.access(store, os.R_OK) else ():
                host, namespace, model, tag = path.parts[-4:]
                known[_short(f"{host}/{namespace}/{model}:{tag}")] = store, path
    has_tag = ":" in name.rpartition("/")[2]
    wanted = _short(name if has_tag else f"{name}:latest")
    if wanted not in known:
        there = f"It has: {', '.join(sorted(known))}" if known else "It is empty or missing: check OLLAMA_MODELS"
        raise ModelFileError(f"Ollama's store in {stores[0]} has no {name}. {there}. Or run `ollama pull {name}`.")
    return known[wanted]


def _short(name: str) -> str:
    return name.lower().removeprefix("registry.ollama.ai/").removeprefix("library/")
