"""The names of the weights that Gemma 4 adds, as pairs: in a folder, and in GGUF."""

import re

from gemmule.core.spec import CLAMPS, VISION, VisionSpec

Names = tuple[str, str]

FUSED_EXPERTS = ("experts.gate_up_proj", "ffn_gate_up_exps.weight")
VISION_PREFIXES = ("embed_vision.", "vision_embedder.")

_WHOLE = {
    "layer_embedding": ("model.embed_tokens_per_layer.weight", "per_layer_token_embd.weight"),
    "layer_projection": ("model.per_layer_model_projection.weight", "per_layer_model_proj.weight"),
    "layer_projection_norm": ("model.per_layer_projection_norm.weight", "per_layer_proj_norm.weight"),
}
PER_LAYER = {
    "gain": ("layer_scalar", "layer_output_scale.weight"),
    "input_gate": ("per_layer_input_gate.weight", "inp_gate.weight"),
    "input_out": ("per_layer_projection.weight", "proj.weight"),
    "input_out_norm": ("post_per_layer_input_norm.weight", "post_norm.weight"),
    "router": ("router.proj.weight", "ffn_gate_inp.weight"),
    "router_norm": ("router.scale", "ffn_gate_inp.scale"),
    "expert_scales": ("router.per_expert_scale", "ffn_down_exps.scale"),
    "experts_norm": ("pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"),
    "experts_out_norm": ("post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"),
    "dense_out_norm": ("post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"),
    "expert_gate": ("experts.gate_proj", "ffn_gate_exps.weight"),  # in a folder, these two are fused
    "expert_up": ("experts.up_proj", "ffn_up_exps.weight"),
    "expert_down": ("experts.down_proj", "ffn_down_exps.weight"),
}
_PROJECTOR = ("embed_vision.embedding_projection", "mm.input_projection")
_DIRECT = {
    "patches": ("vision_embedder.patch_dense", "v.patch_embd"),
    "pixel_norm": ("vision_embedder.patch_ln1", "v.patch_norm.1"),
    "patch_norm": ("vision_embedder.patch_ln2", "v.patch_norm.2"),
    "final_norm": ("vision_embedder.pos_norm", "v.patch_norm.3"),
    "projector": _PROJECTOR,
}
_ROTARY = {"patches": ("vision_tower.patch_embedder.input_proj", "v.patch_embd"), "projector": _PROJECTOR}
_POSITIONS = {
    "direct": "vision_embedder.pos_embedding",
    "rotary": "vision_tower.patch_embedder.position_embedding_table",
}
_STANDARD = {"centre": ("vision_tower.std_bias", "v.std_bias"), "spread": ("vision_tower.std_scale", "v.std_scale")}
_VISION_PER_LAYER = {
    "attention_norm": ("input_layernorm", "ln1"),
    "query": ("self_attn.q_proj", "attn_q"),
    "key": ("self_attn.k_proj", "attn_k"),
    "value": ("self_attn.v_proj", "attn_v"),
    "query_norm": ("self_attn.q_norm", "attn_q_norm"),
    "key_norm": ("self_attn.k_norm", "attn_k_norm"),
    "attention_out": ("self_attn.o_proj", "attn_out"),
    "attention_out_norm": ("post_attention_layernorm", "attn_post_norm"),
    "mlp_norm": ("pre_feedforward_layernorm", "ln2"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
    "mlp_out_norm": ("post_feedforward_layernorm", "ffn_post_norm"),
}


def text_names(name: str) -> Names | None:
    """None for a weight that the older families have too."""
    if (found := re.fullmatch(r"layers\.(\d+)\.(\w+)", name)) and (names := PER_LAYER.get(found[2])):
        return f"model.layers.{found[1]}.{names[0]}", f"blk.{found[1]}.{names[1]}"
    return _WHOLE.get(name)


def vision_names(name: str, spec: VisionSpec) -> Names:
    part, *rest = name.removeprefix(VISION).split(".")
    if part == "positions":
        return _POSITIONS[spec.design], "v.position_embd.weight"
    if part in _STANDARD:
        return _STANDARD[part]
    if part != "layers":
        (folder, gguf), suffix = (_DIRECT if spec.design == "direct" else _ROTARY)[part], rest[0] if rest else "weight"
        return f"{folder}.{suffix}", f"{gguf}.{suffix}"
    index, part, suffix = [*rest, "weight"][:3]
    (folder, gguf), inner = _VISION_PER_LAYER[part], "" if "norm" in part or suffix in CLAMPS else "linear."
    return f"vision_tower.encoder.layers.{index}.{folder}.{inner}{suffix}", f"v.blk.{index}.{gguf}.{suffix}"


def as_published(name: str) -> str:
    """transformers renames the direct encoder's weights in memory, and a state dict keeps those names."""
    name = name.replace("embed_vision.multimodal_embedder.", "embed_vision.")
    return re.sub(r"^embed_vision\.(?=patch_|pos_)", "vision_embedder.", name)
