"""From what a user calls MODEL to a checkpoint."""

import contextlib
import os
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from gemmule.checkpoints import hf_text, lora, presets
from gemmule.checkpoints.checkpoint import Checkpoint, tuned_by_name
from gemmule.checkpoints.choice import choose_mmproj, choose_weights
from gemmule.checkpoints.files import Located, identify, reading
from gemmule.checkpoints.gguf_model import read_model
from gemmule.checkpoints.hf_folder import SHARD, read_folder
from gemmule.checkpoints.hf_vision import PROCESSOR_FILES
from gemmule.checkpoints.sbs.reader import read_raw, read_sbs
from gemmule.checkpoints.settings import Settings
from gemmule.checkpoints.stores import OllamaModel, download_from_kaggle
from gemmule.checkpoints.weights_cache import read_cache, read_index
from gemmule.core.errors import GemmuleError, ModelFileError, OptionError

PathLike = str | os.PathLike[str]

_HUB_NAME = re.compile(
    r"(?:(?:https?://)?(?:huggingface|hf)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/|:(?P<tag>[\w./-]+))?", re.ASCII
)


def open_checkpoint(
    source: PathLike,
    *,
    tokenizer: PathLike | None = None,
    config: PathLike | None = None,
    mmproj: PathLike | None = None,
    adapter: PathLike | None = None,
    weights: bool = True,
) -> Checkpoint:
    """With `weights` false, the caller reads no tensor, and so none is downloaded."""
    given = {"tokenizer": tokenizer, "config": config, "mmproj": mmproj}
    tokenizer, config, mmproj = (None if value is None else as_path(value, name) for name, value in given.items())
    ollama = (
        OllamaModel(source.removeprefix("ollama:"))
        if isinstance(source, str) and source.startswith("ollama:")
        else None
    )
    found = ollama.located if ollama else _locate(source, "The model", weights)
    fine_tune = None if adapter is None else _open_adapter(_locate(adapter, "lora", weights))
    if found.path.name == lora.WEIGHTS_FILE:
        if fine_tune:
            raise OptionError(f"{source} is an adapter itself, so it takes no lora. Name its base as the model.")
        fine_tune = _open_adapter(found)
        found = _locate_base(fine_tune, weights)

    places = [tokenizer, config, mmproj, found.mmproj, fine_tune and fine_tune.folder, ollama and ollama.manifest]
    processor = None
    if fine_tune:  # it may have been trained with added tokens, a new template or other image settings
        tokenizer = tokenizer or hf_text.find_tokenizer(fine_tune.folder)
        processor = fine_tune.folder if any((fine_tune.folder / name).exists() for name in PROCESSOR_FILES) else None
    checkpoint = _read(found, presets.read_config(config) if config else None, tokenizer, mmproj, processor)
    checkpoint = replace(
        checkpoint,
        places=(*checkpoint.places, *(place for place in places if isinstance(place, Path))),
        find_sentencepiece=partial(_find_sentencepiece, found, tokenizer),
    )
    checkpoint = ollama.with_parameters(checkpoint) if ollama else checkpoint
    if checkpoint.tuned is None:
        checkpoint = replace(checkpoint, tuned=tuned_by_name(Path(source).name, found.path.name), tuned_is_guess=True)
    return fine_tune.apply(checkpoint) if fine_tune else checkpoint


def _read(
    found: Located, config: Settings | None, tokenizer: Path | None, mmproj: Path | None, processor: Path | None
) -> Checkpoint:
    file = found.open(found.path)
    if raw := read_raw(file, config, tokenizer):
        return raw
    kind = identify(file)
    if mmproj and kind != "gguf":
        raise OptionError(f"mmproj goes with a GGUF, and {found.path} is none. Leave the option out.")
    if kind in ("gguf", "cache") and config:
        raise OptionError(f"{found.path} describes itself, so it takes no config. Leave the option out.")
    if kind == "gguf":
        return read_model(file, found, tokenizer, mmproj)
    if kind == "cache":
        return replace(read_cache(file, read_index(file), check=False), places=(file.path,))
    if kind == "sbs":
        return read_sbs(file, config, tokenizer)
    return read_folder(file, config, tokenizer, processor, found.open)


def _find_sentencepiece(found: Located, tokenizer: Path | None) -> Path | None:
    """Beside the tokenizer in use, beside the weights, or with the base that a fine-tune's config names."""
    for name in hf_text.SENTENCEPIECE_FILES:
        found.fetch(name)
    base = Settings.read(found.path.with_name("config.json"), optional=True).values.get("_name_or_path")
    folders = [*([tokenizer if tokenizer.is_dir() else tokenizer.parent] if tokenizer else []), found.path.parent]
    folders += [Path(base), found.path.parent.parent / base] if base and isinstance(base, str) else []
    if path := next(
        filter(os.path.isfile, (each / name for each in folders for name in hf_text.SENTENCEPIECE_FILES)), None
    ):
        return path
    if isinstance(base, str) and (match := _HUB_NAME.fullmatch(base)):
        from gemmule.checkpoints import hub  # slow to import

        with contextlib.suppress(GemmuleError):
            return hub.fetch_file(match["repo"], "tokenizer.model")
    return None


def as_path(value: PathLike, option: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise OptionError(f"{option} must be a path or a name, not {value!r}.")
    return Path(os.path.expanduser(value))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def _open_adapter(found: Located) -> lora.Adapter:
    if not found.path.with_name(lora.CONFIG_FILE).exists():
        raise ModelFileError(f"{found.path.parent} has no {lora.CONFIG_FILE}. Name the folder of a PEFT adapter.")
    return lora.Adapter.open(found.open(found.path))


def _locate_base(adapter: lora.Adapter, weights: bool) -> Located:
    """A relative path was saved from wherever training ran, so the adapter's surroundings are tried too."""
    cure = f"Name the base as the model, and the adapter with --lora {adapter.folder}."
    if adapter.base is None:
        raise ModelFileError(f"{adapter.config.path} names no base model. {cure}")
    try:
        nearby = [place / adapter.base for place in (Path(), adapter.folder, adapter.folder.absolute().parent)]
        found = _locate(next(filter(os.path.exists, nearby), adapter.base), "The base model", weights)
    except GemmuleError as error:
        raise type(error)(f"The base of the adapter {adapter.folder} cannot be opened. {error} Or: {cure}") from error
    if found.path.name == lora.WEIGHTS_FILE:
        raise ModelFileError(f"The base of the adapter {adapter.folder} is an adapter too. {cure}")
    return found


def _locate(source: PathLike, option: str, weights: bool) -> Located:
    path, text = as_path(source, option), str(source).strip()
    if text.startswith("kaggle:"):
        path = download_from_kaggle(text.removeprefix("kaggle:"))
    with reading(path):
        if path.is_file() and (path.name in ("config.json", lora.CONFIG_FILE) or SHARD.search(path.name)):
            path = path.parent
        if path.is_dir():
            files = [entry.name for entry in path.iterdir()]
            chosen = choose_weights(str(path), files, None)[0]
            return Located.within(path, chosen, choose_mmproj(files, chosen))
        if path.exists():
            return Located(path)
    name = _HUB_NAME.fullmatch(text)
    if name is None or not isinstance(source, str) or name["repo"].endswith((".gguf", ".safetensors", ".json", ".sbs")):
        raise ModelFileError(f"{path} does not exist. Check the path, or give a hub name such as google/gemma-3-1b-it.")

    from gemmule.checkpoints import hub  # slow to import

    return hub.fetch(name["repo"], name["tag"], weights)
