"""Hugging Face folders: config.json beside one safetensors file, or beside shards and their index."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from gemmule.checkpoints import hf_config, hf_names, hf_text, hf_vision
from gemmule.checkpoints.checkpoint import Checkpoint, claim_tensors
from gemmule.checkpoints.families import GEMMA4
from gemmule.checkpoints.files import WeightFile, damaged, identify
from gemmule.checkpoints.gemma4 import hf as gemma4
from gemmule.checkpoints.hf_names import stored_name
from gemmule.checkpoints.safetensors_file import read_safetensors
from gemmule.checkpoints.settings import Settings
from gemmule.codecs.tensor import Tensor
from gemmule.core.errors import GemmuleError, ModelFileError
from gemmule.core.spec import ModelSpec

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.safetensors$)")


def read_folder(
    weights: WeightFile,
    config: Settings | None,
    tokenizer: Path | None,
    processor: Path | None,
    open_file: Callable[[Path], WeightFile],
) -> Checkpoint:
    """`weights` is a safetensors file or an index. The paths stand in for the folder's own files."""
    folder = weights.path.parent
    stored = _read_shards(weights.path, open_file) if identify(weights) == "json" else _read(weights)
    if config is None and not (folder / "config.json").exists():
        raise ModelFileError(
            f"{folder} has no config.json to describe {weights.path.name}. "
            "Copy it there, or name it with --config (config= in Python)."
        )
    config = config or Settings.read(folder / "config.json")
    family = hf_config.read_family(config)
    spec = hf_vision.read_decoder(config, family, has_head="lm_head.weight" in stored)
    stored = gemma4.as_loaded(stored, spec) if family is GEMMA4 else stored
    stored = {name: hf_names.as_loaded(name, tensor, family) for name, tensor in stored.items()}
    style = hf_vision.style_of(config)
    encoder = {name: stored.pop(name) for name in list(stored) if style and name.startswith(hf_names.VISION_PREFIXES)}

    def claim(spec: ModelSpec, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return claim_tensors(weights.path, spec.weight_shapes(), stored, lambda name: stored_name(name, spec, family))

    load_text = partial(hf_text.read_text_setup, folder, config, family, tokenizer)
    tuned = True if hf_text.read_template(folder) else None
    text = Checkpoint(folder, "hf", family, spec, claim(spec, stored), load_text, tuned, places=(weights.path, folder))
    if style is None:
        return text
    try:
        spec = hf_vision.with_vision(spec, config, style)
        assert spec.vision
        images = hf_vision.read_image_setup(processor or folder, config, style, spec.vision)
        return replace(text, spec=spec, tensors=claim(spec, stored | encoder), images=images)
    except GemmuleError as error:
        if style not in ("gemma3", "gemma4"):  # whose fine-tunes for text often keep the config and drop the encoder
            raise
        return replace(text, vision_fault=str(error))


def shard_names(index_path: Path) -> list[str]:
    weight_map = Settings.read(index_path).get("weight_map", dict)
    if not weight_map:
        raise ModelFileError(f"{index_path} is JSON, but no index of safetensors shards. Name the model's folder.")
    for name in weight_map.values():
        if not isinstance(name, str) or name != PurePosixPath(name).name or re.search(r"[\\:\0]|^\.*$", name):
            raise damaged(index_path, f"it lists the shard {name!r}, which is not a file of the same folder")
    return sorted(set(weight_map.values()))


def _read_shards(index_path: Path, open_file: Callable[[Path], WeightFile]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name in shard_names(index_path):
        _add(tensors, _read(open_file(index_path.parent / name)), index_path)
    return tensors


def _read(file: WeightFile) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, tensor in read_safetensors(file, skip=hf_names.HARMLESS).items():
        _add(tensors, {hf_names.usual_spelling(name): tensor}, file.path)
    return tensors


def _add(tensors: dict[str, Tensor], more: Mapping[str, Tensor], path: Path) -> None:
    if twice := tensors.keys() & more.keys():
        raise damaged(path, f"the tensor {min(twice)} is stored twice")
    tensors |= more
