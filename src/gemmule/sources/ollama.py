"""Ollama's local store. Its blobs are read where they lie."""

import json
import os
import re
import reprlib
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
    listed = Settings.read(path)
    blobs = [_layer(store, path, layer) for layer in listed.get("layers", list) or []]
    layers = dict(blobs)
    if listed.has("config"):
        _, layers["config"] = _layer(store, path, listed.values["config"])
    if "model" not in layers:
        raise UnsupportedError(f"ollama:{name} has no GGUF weights. Use a plain GGUF model.")
    if sum(kind == "adapter" for kind, _ in blobs) > 1:
        raise UnsupportedError(f"ollama:{name} has more than one ADAPTER. Merge all but one into the model.")
    manifest = _read_modelfile(path, layers)
    return Located(
        layers["model"],
        layers.get("projector"),
        manifest=manifest,
        drafter=layers.get("draft"),
        adapter=layers.get("adapter"),
    )


def _layer(store: Path, manifest: Path, layer: object) -> tuple[str, Path]:
    """Its kind, and its blob."""
    match layer:
        case {"mediaType": str(kind), "digest": str(digest)} if re.fullmatch(r"sha256[:-][0-9a-f]{64}", digest):
            return kind.rpartition(".")[2], store / "blobs" / digest.replace(":", "-")
    raise damaged(manifest, "one of its layers is malformed")


def _read_modelfile(path: Path, layers: dict[str, Path]) -> Manifest:
    """Its PARAMETER, SYSTEM, MESSAGE and RENDERER lines. Its Go template only tells that the model chats."""
    parameters = Settings.read(layers["params"]) if "params" in layers else Settings(path, {})
    template = read_text(layers["template"]) if "template" in layers else ""
    config = Settings.read(layers["config"], optional=True) if "config" in layers else Settings(path, {})
    renderer = config.get("renderer", str) or None
    messages = _read_messages(layers["messages"]) if "messages" in layers else ()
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
        chats=bool(renderer or messages) or template.replace(" ", "").strip() not in ("", "{{.Prompt}}"),
        renderer=renderer,
        messages=messages,
    )


def _read_messages(path: Path) -> tuple[tuple[str, str], ...]:
    try:
        listed = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its messages are not valid JSON ({error})") from error
    return tuple(_message(path, message) for message in (listed if isinstance(listed, list) else [listed]))


def _message(path: Path, message: object) -> tuple[str, str]:
    match message:
        case {"role": "system" | "user" | "assistant" as role, "content": str(text), **rest} if not any(rest.values()):
            return role, text
    raise UnsupportedError(
        f"{path} holds the message {reprlib.repr(message)}, but gemmule takes only text there, of the system, the user "
        "or the assistant. Create the model without it."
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
