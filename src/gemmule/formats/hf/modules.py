"""What sentence-transformers adds to a folder: pooling, dense layers and prompts."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from gemmule.codecs.tensor import Tensor
from gemmule.core import file_names
from gemmule.core.files import damaged, read_text
from gemmule.core.pooling import MAX_DENSE_LAYERS, DenseSpec, PoolingSpec
from gemmule.core.settings import Settings
from gemmule.formats.hf.folder import Folder
from gemmule.formats.hf.names import UNREAD
from gemmule.formats.hf.safetensors import read_safetensors

_MODES = {"mean": "mean", "cls": "first", "lasttoken": "last"}
_OLDER_MODES = {"mean_tokens": "mean", "cls_token": "cls"}  # each a flag, after "pooling_mode_"


def read_modules(folder: Folder, pooling: PoolingSpec) -> tuple[PoolingSpec, dict[str, Tensor]]:
    """`pooling` is the family's own. The tensors are those of further dense layers, as dense.N.weight."""
    listing = Settings(folder.path / file_names.MODULES, {})
    tensors: dict[str, Tensor] = {}
    modules = _listed(listing.path)
    kinds = [kind for kind, _ in modules]
    dense_count = kinds.count("Dense")
    usual = ["Transformer", "Pooling", *["Dense"] * dense_count]
    is_usual = kinds in (usual, [*usual, "Normalize"])  # every vector gets unit length
    if not is_usual or len(pooling.dense) + dense_count > MAX_DENSE_LAYERS:
        cure = "gemmule runs a Transformer, a Pooling, a few Dense modules and a Normalize, in that order."
        raise listing.unsupported(f"the chain {', '.join(kinds):.200}", cure)
    for kind, place in modules:
        if kind == "Pooling":
            pooling = _with_mode(pooling, Settings.read(place / file_names.CONFIG))
        elif kind == "Dense":
            stored = read_safetensors(folder.open(place / file_names.WEIGHTS), skip=UNREAD)
            tensors |= {name.replace("linear", f"dense.{len(pooling.dense)}"): each for name, each in stored.items()}
            pooling = replace(pooling, dense=(*pooling.dense, _dense(Settings.read(place / file_names.CONFIG))))
    return _with_prompts(pooling, Settings.read(folder.path / file_names.PROMPTS, optional=True)), tensors


def longest_input(folder: Folder) -> int:
    """Zero if the folder states none."""
    return Settings.read(folder.path / file_names.TRANSFORMER_MODULE, optional=True).count("max_seq_length")


def _listed(path: Path) -> list[tuple[str, Path]]:
    """Each module's class and folder."""
    try:
        modules: Any = json.loads(read_text(path))
        listed = [(each["type"].rpartition(".")[2], each["path"]) for each in modules]
        if all(not name or file_names.MODULE_FOLDER.fullmatch(name) for _, name in listed):
            return [(kind, path.parent / name) for kind, name in listed]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise damaged(path, "it is no list of modules, each with a type and a folder such as 1_Pooling")


def _with_mode(pooling: PoolingSpec, config: Settings) -> PoolingSpec:
    flagged = [_OLDER_MODES.get(name, name) for name, on in config.under("pooling_mode_").values.items() if on]
    stated = config.values.get("pooling_mode") or flagged or "mean"
    name = "+".join(map(str, stated)) if isinstance(stated, list) else str(stated)
    if name not in _MODES:
        raise config.unsupported(f"the pooling {name!r:.100}", f"gemmule has: {', '.join(_MODES)}.")
    mode: Any = _MODES[name]
    return replace(pooling, mode=mode, includes_prompt=config.get("include_prompt", bool) is not False)


def _dense(config: Settings) -> DenseSpec:
    activation = (config.get("activation_function", str) or "Tanh").rpartition(".")[2]
    if activation not in ("Identity", "Tanh") or config.get("use_residual", bool):
        raise config.unsupported("this dense layer", "gemmule has those with Identity or Tanh, and no residual.")
    return DenseSpec(config.size("out_features"), config.get("bias", bool) is not False, activation == "Tanh")


def _with_prompts(pooling: PoolingSpec, config: Settings) -> PoolingSpec:
    if not config.has("prompts"):
        return pooling
    listed = config.section("prompts")
    prompts = {name: listed.get(name, str) or "" for name in listed.values}
    default = config.get("default_prompt_name", str)
    if default is not None and default not in prompts:
        raise config.invalid("default_prompt_name", "the name of one of its prompts")
    return replace(pooling, prompts=tuple(sorted(prompts.items())), default_prompt=default)
