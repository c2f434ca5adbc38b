"""Hugging Face folders: config.json beside one safetensors file, or beside shards and their index."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath

from gemmule.checkpoints import hf_config, hf_text
from gemmule.checkpoints.checkpoint import Checkpoint, claim_tensors, translate, tuned_by_name
from gemmule.checkpoints.files import WeightFile, damaged, identify
from gemmule.checkpoints.safetensors_file import read_safetensors
from gemmule.checkpoints.settings import Settings
from gemmule.codecs.tensor import Tensor
from gemmule.errors import ModelFileError

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.safetensors$)")

# Buffers that old versions of transformers saved, and the vision half of a multimodal checkpoint.
_HARMLESS = re.compile(
    r"\.rotary_emb(_local)?\.(original_)?inv_freq$|\.embed_scale$|^(model\.)?(vision_tower|multi_modal_projector)\."
)
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.|language_model\.|model\.)+")
_WHOLE = {"embedding": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"}
_PER_LAYER = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention_out": "self_attn.o_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
# From Gemma 2 on, `post_attention_layernorm` names another norm than it did before.
_WITH_OUTPUT_NORMS = _PER_LAYER | {
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}


def read_folder(
    weights: WeightFile, config_path: Path | None, tokenizer: Path | None, open_file: Callable[[Path], WeightFile]
) -> Checkpoint:
    """`weights` is a safetensors file or an index."""
    folder = weights.path.parent
    stored = _read_shards(weights.path, open_file) if identify(weights) == "json" else _read(weights)
    if config_path is None and not (folder / "config.json").exists():
        raise ModelFileError(
            f"{folder} has no config.json to describe {weights.path.name}. "
            "Copy it there, or name it with --config (config= in Python)."
        )
    config = Settings.read(config_path or folder / "config.json")
    family = hf_config.read_family(config)
    spec = hf_config.read_spec(config, family, has_head="lm_head.weight" in stored)
    per_layer = _WITH_OUTPUT_NORMS if family.output_norms else _PER_LAYER
    tensors = claim_tensors(weights.path, spec, stored, lambda name: translate(name, _WHOLE, "model.layers", per_layer))
    if family.is_gemma:
        tensors |= {name: replace(tensor, shift=1.0) for name, tensor in tensors.items() if name.endswith("_norm")}
    tuned = True if hf_text.read_template(folder) else tuned_by_name(folder.absolute().name)
    return Checkpoint(
        folder, "hf", family, spec, tensors, lambda: hf_text.read_text_setup(folder, config, family, tokenizer), tuned
    )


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
    """The tensors under the names that a text-only model of today would give them."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in read_safetensors(file, skip=_HARMLESS).items():
        bare = _WRAPPERS.sub("", name)
        in_model = bare.startswith(("embed_tokens.", "layers.", "norm."))
        _add(tensors, {f"model.{bare}" if in_model else bare if bare == "lm_head.weight" else name: tensor}, file.path)
    return tensors


def _add(tensors: dict[str, Tensor], more: Mapping[str, Tensor], path: Path) -> None:
    if twice := tensors.keys() & more.keys():
        raise damaged(path, f"the tensor {min(twice)} is stored twice")
    tensors |= more
