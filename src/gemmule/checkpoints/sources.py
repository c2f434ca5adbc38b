"""From what a user calls MODEL to a checkpoint."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.choice import choose_weights
from gemmule.checkpoints.files import WeightFile, identify, reading
from gemmule.checkpoints.gguf_model import read_model
from gemmule.checkpoints.hf_folder import SHARD, read_folder
from gemmule.errors import ModelFileError, OptionError, UnsupportedError

PathLike = str | os.PathLike[str]

_HUB_NAME = re.compile(
    r"(?:(?:https?://)?(?:huggingface|hf)\.co/)?(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:/|:(?P<tag>[\w./-]+))?", re.ASCII
)


def open_checkpoint(
    source: PathLike, *, tokenizer: PathLike | None = None, config: PathLike | None = None, weights: bool = True
) -> Checkpoint:
    """With `weights` false, the caller reads no tensor, and so none is downloaded."""
    path, open_file = _locate(source, weights)
    file = open_file(path)
    tokenizer_path = None if tokenizer is None else _path(tokenizer, "tokenizer")
    if identify(file) == "gguf":
        if config is not None:
            raise OptionError(f"{path} describes itself, so it takes no config. Leave the option out.")
        return read_model(file, tokenizer_path, open_file)
    return read_folder(file, None if config is None else _path(config, "config"), tokenizer_path, open_file)


def _path(value: PathLike, option: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise OptionError(f"{option} must be a path or a name, not {value!r}.")
    return Path(os.path.expanduser(value))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def _locate(source: PathLike, weights: bool) -> tuple[Path, Callable[[Path], WeightFile]]:
    path, text = _path(source, "The model"), str(source).strip()
    with reading(path):
        if path.is_file() and (path.name == "config.json" or SHARD.search(path.name)):
            path = path.parent
        if path.is_dir():
            return path / choose_weights(str(path), [entry.name for entry in path.iterdir()], None)[0], WeightFile.open
        if path.exists():
            return path, WeightFile.open
    if text.startswith(("ollama:", "kaggle:")):
        raise UnsupportedError(f"{text}: gemmule cannot read that store. Name a file, a folder or a hub model.")
    name = _HUB_NAME.fullmatch(text)
    if name is None or not isinstance(source, str) or name["repo"].endswith((".gguf", ".safetensors", ".json", ".sbs")):
        raise ModelFileError(f"{path} does not exist. Check the path, or give a hub name such as google/gemma-3-1b-it.")

    from gemmule.checkpoints import hub  # slow to import

    return hub.fetch(name["repo"], name["tag"], weights)
