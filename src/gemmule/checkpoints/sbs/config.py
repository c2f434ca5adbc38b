"""gemma.cpp's model config, to and from ours. What its record leaves unsaid follows from the model's number."""

import math
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from gemmule.checkpoints import hf_config
from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.families import GEMMA, GEMMA3
from gemmule.checkpoints.hf_vision import describe
from gemmule.checkpoints.presets import PRESETS, preset
from gemmule.checkpoints.sbs.records import LayerRecord, ModelRecord, VitRecord
from gemmule.checkpoints.settings import Settings
from gemmule.core.errors import UnsupportedError
from gemmule.core.spec import ModelSpec

TUNED, PRETRAINED, GEMMA3_VLM, PALIGEMMA = range(4)  # values of `wrapping`

# gemma.cpp's number and name for each preset.
_MODELS = {
    "gemma-2b": (1, "Gemma2B"),
    "gemma-7b": (2, "Gemma7B"),
    "gemma2-9b": (3, "Gemma2_9B"),
    "gemma2-27b": (4, "Gemma2_27B"),
    "gemma2-2b": (7, "Gemma2_2B"),
    "paligemma-3b-224": (8, "PaliGemma_224"),
    "paligemma-3b-448": (9, "PaliGemma_448"),
    "paligemma2-3b-224": (10, "PaliGemma2_3B_224"),
    "paligemma2-3b-448": (11, "PaliGemma2_3B_448"),
    "paligemma2-10b-224": (12, "PaliGemma2_10B_224"),
    "paligemma2-10b-448": (13, "PaliGemma2_10B_448"),
    "gemma3-4b": (14, "Gemma3_4B"),
    "gemma3-1b": (15, "Gemma3_1B"),
    "gemma3-12b": (16, "Gemma3_12B"),
    "gemma3-27b": (17, "Gemma3_27B"),
    "gemma3-270m": (18, "Gemma3_270M"),
}
_NUMBER_OF_FAMILY = {"gemma": 1, "gemma2": 7, "gemma3": 15, "paligemma": 8, "paligemma2": 10}
_PALIGEMMAS, _SCALED_ROPE, _GEMMA3_4B, _GEMMA3_27B, _GEMMA3_270M = range(8, 14), (14, 16, 17), 14, 17, 18
_GEMMA3_CONTEXT = 32768
_SCALED_TENSORS = "att_ein qkv_ein gr_lin_x_w gr_lin_y_w gr_lin_out_w gr_gate_w gating_ein linear_w"


def to_settings(path: Path, record: ModelRecord) -> Settings:
    """The config.json that says the same."""
    layer, windows = (record.layers or [LayerRecord()])[0], set(record.windows) - {record.max_seq_len}
    unusual = layer.type or layer.activation or layer.post_qk or layer.ff_biases or record.absolute_pe
    if unusual or len(set(record.layers)) > 1 or len(windows) > 1 or len(set(record.vit.layers)) > 1:
        raise UnsupportedError(
            f"{path} holds a model whose layers gemmule lacks, such as RecurrentGemma. Use a Gemma or a PaliGemma."
        )
    model_type = "gemma3_text" if layer.use_qk_norm else "gemma2" if layer.post_norm else "gemma"
    # gemma.cpp takes the head size for Gemma 3 27B too, and has no RoPE scaling. transformers decides.
    by_width = record.query_scale == 1 or record.model == _GEMMA3_27B
    text: dict[str, Any] = {
        "model_type": model_type,
        "vocab_size": record.vocab_size,
        "hidden_size": record.model_dim,
        "intermediate_size": layer.ff_hidden_dim,
        "num_hidden_layers": len(record.layers),
        "num_attention_heads": layer.heads,
        "num_key_value_heads": layer.kv_heads,
        "head_dim": layer.qkv_dim,
        "max_position_embeddings": record.max_seq_len,
        "query_pre_attn_scalar": record.model_dim // max(1, layer.heads) if by_width else layer.qkv_dim,
        "attn_logit_softcapping": record.att_cap,
        "final_logit_softcapping": record.final_cap,
        "sliding_window": min(windows, default=None),
        "layer_types": ["sliding_attention" if size in windows else "full_attention" for size in record.windows],
        "rope_scaling": {"rope_type": "linear", "factor": 8.0} if record.model in _SCALED_ROPE else None,
        "eos_token_id": [record.eos_id, record.secondary_eos_id],
    }
    if not record.vit.layers:
        return Settings(path, text)
    vit = record.vit
    vision = {
        "hidden_size": vit.model_dim,
        "intermediate_size": vit.layers[0].ff_hidden_dim,
        "num_hidden_layers": len(vit.layers),
        "num_attention_heads": vit.layers[0].heads,
        "patch_size": vit.patch_width,
        "image_size": vit.image_size,
    }
    whole = {"text_config": text, "vision_config": vision, "image_token_index": record.vocab_size}
    tokens = (math.isqrt(vit.seq_len) // max(1, vit.pool_dim)) ** 2
    return Settings(
        path, whole | {"model_type": "gemma3" if layer.use_qk_norm else "paligemma", "mm_tokens_per_image": tokens}
    )


def is_tuned(record: ModelRecord) -> bool | None:
    return None if record.model in _PALIGEMMAS else record.wrapping != PRETRAINED


@cache
def preset_spec(name: str) -> ModelSpec:
    config = preset(name)
    return describe(config, hf_config.read_family(config))


def _published(spec: ModelSpec) -> str | None:
    def sizes(spec: ModelSpec) -> object:
        pixels = spec.vision.image_size if spec.vision and spec.two_way == "prefix" else None
        return spec.hidden_size, len(spec.layers), spec.layers[0].weight_shapes(spec.hidden_size), pixels

    return next((name for name in _MODELS if sizes(preset_spec(name)) == sizes(spec)), None)


def is_published(spec: ModelSpec) -> bool:
    """Whether a file that describes nothing would be recognised as this model."""
    return any(replace(preset_spec(name), vocabulary_size=spec.vocabulary_size) == spec for name in PRESETS)


def to_record(checkpoint: Checkpoint, weight_type: int, end_of_turn: int) -> ModelRecord:
    """The nearest record. Whether it says all there is to say is for the caller to check."""
    spec, family = checkpoint.spec, checkpoint.family
    layer, attention = spec.layers[0], spec.layers[0].attention
    if name := _published(spec):
        number, display_name = _MODELS[name]
    else:
        scaled = any(each.attention.rope.linear_factor != 1 for each in spec.layers)
        number, display_name = _GEMMA3_4B if scaled else _NUMBER_OF_FAMILY[checkpoint.name], checkpoint.name
    if spec.two_way == "prefix":
        wrapping = PALIGEMMA
    elif not checkpoint.tuned:
        wrapping = PRETRAINED
    else:
        wrapping = GEMMA3_VLM if family is GEMMA3 and number != _GEMMA3_270M else TUNED

    context = min(spec.context, _GEMMA3_CONTEXT) if name and family is GEMMA3 else spec.context
    shape = (attention.heads, attention.kv_heads, attention.head_size)
    text_layer = replace(
        LayerRecord(spec.hidden_size, 0, layer.mlp_size, *shape),
        optimized_gating=family is GEMMA3,
        post_norm=family is not GEMMA,
        use_qk_norm=attention.qk_norm,
    )
    vit = VitRecord()
    if vision := spec.vision:
        shape = (vision.heads, vision.heads, vision.hidden_size // vision.heads)
        layers = [LayerRecord(vision.hidden_size, 0, vision.mlp_size, *shape, ff_biases=1, type=1)] * vision.layers
        sizes = (vision.hidden_size, vision.patches, 4 * vision.layers, vision.patch_size, vision.image_size)
        vit = VitRecord(*sizes, layers, vision.merge)
    return ModelRecord(
        display_name=display_name,
        model=number,
        wrapping=wrapping,
        weight=weight_type,
        num_layers=len(spec.layers),
        model_dim=spec.hidden_size,
        vocab_size=spec.vocabulary_size,
        max_seq_len=context,
        att_cap=attention.soft_cap or 0.0,
        final_cap=spec.logit_cap or 0.0,
        query_scale=number != _GEMMA3_27B and not math.isclose(attention.scale, attention.head_size**-0.5),
        layers=[text_layer] * len(spec.layers),
        windows=[each.attention.window or context for each in spec.layers],
        vit=vit,
        secondary_eos_id=end_of_turn,
        scale_base_names=_SCALED_TENSORS.split(),
    )
