"""From what a user calls MODEL to a checkpoint."""

import os
import re
from pathlib import Path

from gemmule.checkpoints import hf_text, lora
from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.choice import choose_mmproj, choose_weights
from gemmule.checkpoints.files import Located, identify, reading
from gemmule.checkpoints.gguf_model import read_model
from gemmule.checkpoints.hf_folder import SHARD, read_folder
from gemmule.checkpoints.hf_vision import PROCESSOR_FILES
from gemmule.errors import GemmuleError, ModelFileError, OptionError, UnsupportedError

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
    paths = {"tokenizer": tokenizer, "config": config, "mmproj": mmproj}
    tokenizer, config, mmproj = (None if value is None else as_path(value, name) for name, value in paths.items())
    found = _locate(source, "The model", weights)
    fine_tune = None if adapter is None else _open_adapter(_locate(adapter, "lora", weights))
    if found.path.name == lora.WEIGHTS_FILE:
        if fine_tune:
            raise OptionError(f"{source} is an adapter itself, so it takes no lora. Name its base as the model.")
        fine_tune = _open_adapter(found)
        found = _locate_base(fine_tune, weights)

    processor = None
    if fine_tune:  # it may have been trained with added tokens, a new template or other image settings
        tokenizer = tokenizer or hf_text.find_tokenizer(fine_tune.folder)
        processor = fine_tune.folder if any((fine_tune.folder / name).exists() for name in PROCESSOR_FILES) else None
    file = found.open(found.path)
    if identify(file) == "gguf":
        if config is not None:
            raise OptionError(f"{found.path} describes itself, so it takes no config. Leave the option out.")
        checkpoint = read_model(file, found, tokenizer, mmproj)
    elif mmproj is not None:
        raise OptionError(f"mmproj goes with a GGUF, and {found.path} is none. Leave the option out.")
    else:
        checkpoint = read_folder(file, config, tokenizer, processor, found.open)
    return fine_tune.apply(checkpoint) if fine_tune else checkpoint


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
    with reading(path):
        if path.is_file() and (path.name in ("config.json", lora.CONFIG_FILE) or SHARD.search(path.name)):
            path = path.parent
        if path.is_dir():
            files = [entry.name for entry in path.iterdir()]
            chosen = choose_weights(str(path), files, None)[0]
            return Located.within(path, chosen, choose_mmproj(files, chosen))
        if path.exists():
            return Located(path)
    if text.startswith(("ollama:", "kaggle:")):
        raise UnsupportedError(f"{text}: gemmule cannot read that store. Name a file, a folder or a hub model.")
    name = _HUB_NAME.fullmatch(text)
    if name is None or not isinstance(source, str) or name["repo"].endswith((".gguf", ".safetensors", ".json", ".sbs")):
        raise ModelFileError(f"{path} does not exist. Check the path, or give a hub name such as google/gemma-3-1b-it.")

    from gemmule.checkpoints import hub  # slow to import

    return hub.fetch(name["repo"], name["tag"], weights)
