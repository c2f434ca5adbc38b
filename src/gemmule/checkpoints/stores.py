"""Models that other tools keep: Ollama's local store, and Kaggle."""

import contextlib
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.files import Located, damaged, read_text, reading
from gemmule.checkpoints.settings import Settings
from gemmule.core.errors import HubError, ModelFileError, UnsupportedError
from gemmule.tokenizer.base import TextSetup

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


class OllamaModel:
    """A manifest, and the blobs that it names, which are read where they lie."""

    def __init__(self, name: str) -> None:
        self._store, self.manifest = _find_manifest(name)
        self._layers: dict[str, Path] = {}
        for layer in Settings.read(self.manifest).get("layers", list) or []:
            match layer:
                case {"mediaType": str(kind), "digest": str(digest)} if re.fullmatch(r"sha256[:-][0-9a-f]{64}", digest):
                    self._layers[kind.rpartition(".")[2]] = self._store / "blobs" / digest.replace(":", "-")
                case _:
                    raise damaged(self.manifest, "one of its layers is malformed")
        if "model" not in self._layers or "adapter" in self._layers:
            cause = "has an ADAPTER" if "adapter" in self._layers else "has no GGUF weights"
            raise UnsupportedError(f"ollama:{name} {cause}. Use a plain GGUF model, and --lora for a PEFT adapter.")

    @property
    def located(self) -> Located:
        return Located(self._layers["model"], self._layers.get("projector"))

    def with_parameters(self, checkpoint: Checkpoint) -> Checkpoint:
        """The Modelfile's PARAMETER and SYSTEM lines. Its Go template only tells that the model chats."""
        given = Settings.read(self._layers["params"]) if "params" in self._layers else Settings(self.manifest, {})
        system, template = (
            read_text(self._layers[kind]) if kind in self._layers else "" for kind in ("system", "template")
        )
        options: dict[str, Any] = {ours: given.values[key] for key, ours in _OPTIONS.items() if given.has(key)}
        options |= {
            ours: value for key, ours in _OPTIONS_UNLESS_NEGATIVE.items() if (value := given.get(key, int) or -1) > 0
        }

        def load_text() -> TextSetup:
            text = checkpoint.load_text()
            return replace(text, sampling={**text.sampling, **options}, system=system or None)

        chats = template.replace(" ", "").strip() not in ("", "{{.Prompt}}")
        spec = replace(checkpoint.spec, context=given.size("num_ctx", checkpoint.spec.context))
        return replace(checkpoint, spec=spec, load_text=load_text, tuned=chats or checkpoint.tuned)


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
    if (wanted := _short(name if ":" in name.rpartition("/")[2] else f"{name}:latest")) not in known:
        there = f"It has: {', '.join(sorted(known))}" if known else "It is empty or missing: check OLLAMA_MODELS"
        raise ModelFileError(f"Ollama's store in {stores[0]} has no {name}. {there}. Or run `ollama pull {name}`.")
    return known[wanted]


def _short(name: str) -> str:
    return name.lower().removeprefix("registry.ollama.ai/").removeprefix("library/")


def download_from_kaggle(handle: str) -> Path:
    try:
        import kagglehub
    except ImportError as error:
        raise UnsupportedError(
            'Kaggle models need the kaggle extra. In gemmule\'s clone, run: pip install ".[kaggle]"'
        ) from error
    try:
        with contextlib.redirect_stdout(sys.stderr):  # kagglehub prints its progress where our results go
            folder = Path(kagglehub.model_download(handle))
    except Exception as error:
        raise HubError(
            f"kaggle:{handle} could not be downloaded ({str(error).partition(chr(10))[0]}). A handle looks like "
            "google/gemma-2/gemmaCpp/2.0-2b-it-sfp. Accept the model's licence on Kaggle, and set KAGGLE_API_TOKEN."
        ) from error
    while folder.is_dir() and len(entries := list(folder.iterdir())) == 1 and entries[0].is_dir():
        folder = entries[0]
    return folder
