"""The names that transformers gives to weights, in all their historical spellings."""

import re
from dataclasses import replace

from gemmule.checkpoints.checkpoint import translate
from gemmule.checkpoints.families import Family
from gemmule.checkpoints.gemma4 import names as gemma4
from gemmule.codecs.tensor import Tensor
from gemmule.core.spec import VISION, ModelSpec

# Buffers that old versions of transformers saved, SigLIP's pooling head, which no decoder reads, and audio.
HARMLESS = re.compile(
    r"\.rotary_emb(_local)?\.(original_)?inv_freq$|\.embed_scale$|\.position_ids$|vision_(model|tower)\.head\."
    r"|\b(audio_tower|embed_audio)\."
)
VISION_PREFIXES = ("vision_tower.", "multi_modal_projector.", "connector.", *gemma4.VISION_PREFIXES)

_WRAPPERS = re.compile(r"^((_orig_mod|module|base_model|model|language_model|text_model)\.)+")
_TOWER = re.compile(r"^((vision_tower|vision_model)\.)+")
_WHOLE = {"embedding": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"}
_PROJECTIONS = {"query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj"}
_PER_LAYER = _PROJECTIONS | {
    "attention_norm": "input_layernorm",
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
_VISION_WHOLE = {
    "patches": "vision_tower.embeddings.patch_embedding",
    "positions": "vision_tower.embeddings.position_embedding",
    "final_norm": "vision_tower.post_layernorm",
    "projector_norm": "multi_modal_projector.mm_soft_emb_norm",
}
_VISION_PER_LAYER = _PROJECTIONS | {
    "attention_norm": "layer_norm1",
    "attention_out": "self_attn.out_proj",
    "mlp_norm": "layer_norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
}
_PROJECTORS = {"linear": "multi_modal_projector.linear", "stack": "connector.modality_projection.proj"}
TRANSPOSED = "multi_modal_projector.mm_input_projection_weight"


def usual_spelling(name: str) -> str:
    """A stored name without the wrappers that differ between versions and training tools."""
    bare = gemma4.as_published(_TOWER.sub("vision_tower.", _WRAPPERS.sub("", name)))
    return f"model.{bare}" if bare.startswith(("embed_tokens", "layers.", "norm.", "per_layer_")) else bare


def stored_name(name: str, spec: ModelSpec, family: Family) -> str:
    """The usual spelling of one of gemmule's names."""
    if added := gemma4.text_names(name):
        return added[0]
    if not (name.startswith(VISION) and spec.vision):
        return translate(name, _WHOLE, "model.layers", _WITH_OUTPUT_NORMS if family.output_norms else _PER_LAYER)
    if spec.vision.design != "siglip":
        return gemma4.vision_names(name, spec.vision)[0]
    if name == VISION + "projector" and spec.vision.projector == "pool":
        return TRANSPOSED
    whole = _VISION_WHOLE | {"projector": _PROJECTORS.get(spec.vision.projector, "")}
    return translate(name.removeprefix(VISION), whole, "vision_tower.encoder.layers", _VISION_PER_LAYER)


def as_loaded(name: str, tensor: Tensor, family: Family) -> Tensor:
    """A tensor under its usual spelling, in gemmule's layout."""
    if name == TRANSPOSED:
        return tensor.transposed()
    return replace(tensor.flattened(), shift=shift_of(name, family))


def shift_of(name: str, family: Family) -> float:
    return family.norm_shift * (name.endswith("norm.weight") and not name.startswith("vision_tower."))
