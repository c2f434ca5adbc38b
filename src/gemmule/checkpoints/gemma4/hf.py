"""Gemma 4 in a Hugging Face folder: its config and its tensors, read and written."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gemmule.checkpoints import families, hf_config, hf_names
from gemmule.checkpoints.families import GEMMA4
from gemmule.checkpoints.gemma4 import layers, names
from gemmule.checkpoints.gemma4.layers import LayerSizes
from gemmule.checkpoints.settings import Settings
from gemmule.codecs.tensor import Tensor, stacked
from gemmule.core.spec import CLAMPS, EXPERT_MATRICES, MAX_EXPERTS, ExpertsSpec, ModelSpec, RopeSpec, VisionSpec

_KINDS = {True: "sliding_attention", False: "full_attention"}
_HALVES = (names.FUSED_EXPERTS[0], names.PER_LAYER["expert_gate"][0], names.PER_LAYER["expert_up"][0])
_DEFAULTS = {"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30}
_DEFAULTS |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512}
_ENCODER_DEFAULTS = {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256}
_UNIFIED_DEFAULTS = {"max_position_embeddings": 262144, "sliding_window": 1024, "use_bidirectional_attention": "vision"}
_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}


def _is_unified(config: Settings) -> bool:
    return "unified" in config.values["model_type"]


def _text(config: Settings) -> Settings:
    own: Mapping[str, Any] = _UNIFIED_DEFAULTS if _is_unified(config) else _ENCODER_DEFAULTS
    return hf_config.text_config(config).with_defaults({**_DEFAULTS, **own})


def _count(text: Settings, key: str) -> int:
    return text.size(key) if text.optional_number(key) else 0


def read_spec(config: Settings, has_head: bool) -> ModelSpec:
    text = _text(config)
    windows = [*hf_config.read_windows(text, GEMMA4)[:-1], None]
    shared, ropes = _count(text, "num_kv_shared_layers"), text.section("rope_parameters").with_defaults(_ROPES)
    key_as_value, wide = (bool(text.get(key, bool)) for key in ("attention_k_eq_v", "use_double_wide_mlp"))
    changes, sizes = _layer_changes(text, windows, key_as_value), []
    for index, window in enumerate(windows):
        own = Settings(text.path, {**text.values, **changes.get(index, {})}, text.prefix)
        head_size = own.size("head_dim", most=families.MAX_HEAD_SIZE)
        mlp_size = own.size("intermediate_size") * (2 if wide and index >= len(windows) - shared else 1)
        rope, kv_heads = _rope(ropes.section(_KINDS[bool(window)]), head_size), own.size("num_key_value_heads")
        sizes.append(LayerSizes(window, head_size, kv_heads, mlp_size, rope, key_as_value and not window))
    experts = None
    if text.get("enable_moe_block", bool):
        size = text.size("moe_intermediate_size" if text.has("moe_intermediate_size") else "expert_intermediate_size")
        experts = ExpertsSpec(text.size("num_experts", most=MAX_EXPERTS), text.size("top_k_experts"), size)
    return layers.build_spec(
        text,
        sizes,
        vocabulary_size=text.size("vocab_size"),
        hidden_size=text.size("hidden_size"),
        heads=text.size("num_attention_heads", most=families.MAX_HEADS),
        shared_layers=shared,
        experts=experts,
        input_size=(input_size := _count(text, "hidden_size_per_layer_input")),
        table_rows=text.size("vocab_size_per_layer_input", 262144) if input_size else 0,
        pad_token=next(iter(text.token_ids("pad_token_id")), 0),
        activation=hf_config.read_activation(text, "hidden_activation", "gelu_tanh"),
        bias=bool(text.get("attention_bias", bool)),
        context=text.size("max_position_embeddings"),
        norm_epsilon=text.number("rms_norm_eps", 1e-6),
        logit_cap=text.optional_number("final_logit_softcapping"),
        tied_head=not has_head and config.get("tie_word_embeddings", bool) is not False,
    )


def _layer_changes(text: Settings, windows: list[int | None], key_as_value: bool) -> dict[int, Mapping[str, Any]]:
    """Published configs have keys for the global layers. Newer ones list each layer that differs."""
    if "per_layer_config" not in text.values:
        change = {"head_dim": text.size("global_head_dim")}
        if key_as_value and text.has("num_global_key_value_heads"):
            change["num_key_value_heads"] = text.size("num_global_key_value_heads")
        return {index: change for index, window in enumerate(windows) if not window}
    listed = text.section("per_layer_config")
    for key in listed.values:
        if not key.isdecimal() or listed.section(key).values.keys() - {
            "head_dim",
            "num_key_value_heads",
            "intermediate_size",
        }:
            raise text.unsupported(f"per_layer_config.{key}", "Only the sizes of heads and MLPs may differ by layer.")
    return {int(key[-9:]): change or {} for key, change in listed.values.items()}


def _rope(rope: Settings, head_size: int) -> RopeSpec:
    if (kind := rope.get("rope_type", str) or "default") not in ("default", "linear", "proportional"):
        raise rope.unsupported(f"RoPE scaling of type {kind!r}", "gemmule has: default, linear, proportional.")
    share = min(1.0, rope.number("partial_rotary_factor", 1)) if kind == "proportional" else 1
    factor = 1.0 if kind == "default" else rope.number("factor", 1)
    return RopeSpec(rope.number("rope_theta"), factor, still=head_size // 2 - int(share * head_size // 2))


def with_vision(spec: ModelSpec, config: Settings) -> ModelSpec:
    keys, unified = config.section("vision_config"), _is_unified(config)
    width = keys.size("mm_embed_dim", 3840) if unified else keys.size("hidden_size", 768)
    positions = keys.size("mm_posemb_size", 1120) if unified else keys.size("position_embedding_size", 10240)
    shape = (keys.size("patch_size", 16), keys.size("pooling_kernel_size", 3), width)
    vision = layers.vision_spec(keys, *shape, keys.number("rms_norm_eps", 1e-6), positions)
    if not unified:
        vision = replace(
            vision,
            mlp_size=keys.size("intermediate_size", 3072),
            layers=keys.size("num_hidden_layers", 16, most=families.MAX_LAYERS),
            heads=keys.size("num_attention_heads", 12, most=families.MAX_HEADS),
            kv_heads=keys.size("num_key_value_heads", 12),
            head_size=keys.size("head_dim", 64),
            activation=hf_config.read_activation(keys, "hidden_activation", "gelu_tanh"),
            rope_base=keys.section("rope_parameters").number("rope_theta", 100),
            clamps=bool(keys.get("use_clipped_linears", bool)),
            standardised=bool(keys.get("standardize", bool)),
        )
        vision = layers.checked_rotary(keys, vision)
    two_way = _text(config).values.get("use_bidirectional_attention") == "vision"
    return replace(spec, vision=vision, two_way="images" if two_way else None)


def as_loaded(stored: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    unused = {hf_names.stored_name(name, spec, GEMMA4) for name in layers.unused_weights(spec)}
    loaded = {}
    for name, tensor in layers.with_split_experts(stored, *_HALVES).items():
        if name.endswith(".pos_embedding") and len(tensor.shape) == 3:  # [place, axis, width]
            tensor = tensor.permuted(tensor.shape, (1, 0, 2), tensor.shape)
        if name not in unused:
            loaded[name] = layers.as_rows(name, tensor)
    return loaded


def as_stored(tensors: Mapping[str, Tensor], spec: ModelSpec) -> dict[str, Tensor]:
    """The inverse of `as_loaded`. The two halves of the experts have one type."""
    stored, count = {}, spec.layers[0].experts.count if spec.layers[0].experts else 0
    (fused, gate, up), down = _HALVES, names.PER_LAYER[EXPERT_MATRICES[2]][0]
    for name, tensor in tensors.items():
        width = tensor.shape[-1]
        if name.endswith(gate):
            halves, size = (tensor, tensors[name.removesuffix(gate) + up]), tensor.rows // count
            parts = [half.part(start, start + size) for start in range(0, tensor.rows, size) for half in halves]
            stored[name.removesuffix(gate) + fused] = stacked(parts).reshaped(count, 2 * size, width)
        elif name.endswith((down, "position_embedding_table")):
            groups = count if name.endswith(down) else 2
            stored[name] = tensor.reshaped(groups, tensor.rows // groups, width)
        elif name.endswith(".pos_embedding"):
            stored[name] = tensor.permuted((2, -1, width), (1, 0, 2), (tensor.rows // 2, 2, width))
        elif not name.endswith(up):
            stored[name] = tensor.reshaped() if name.endswith(CLAMPS) else tensor
    return stored


def written_config(spec: ModelSpec, shared: Mapping[str, Any], image_ids: Mapping[str, int]) -> dict[str, Any]:
    first, last, vision = spec.layers[0], spec.layers[-1], spec.vision
    kinds = {bool(layer.attention.window): layer.attention for layer in reversed(spec.layers)}
    local, full = kinds.get(True, last.attention), kinds.get(False, last.attention)
    kind = "gemma4_unified" if vision and vision.design == "direct" else "gemma4"
    ropes = {
        _KINDS[slides]: {
            "rope_type": "proportional" if each.rope.still or each.rope.linear_factor != 1 else "default",
            "rope_theta": each.rope.base,
            **({"partial_rotary_factor": 1 - each.rope.still / (each.head_size // 2)} if each.rope.still else {}),
            **({"factor": each.rope.linear_factor} if each.rope.linear_factor != 1 else {}),
        }
        for slides, each in kinds.items()
    }
    text = {
        **shared,
        "model_type": f"{kind}_text",
        "vocab_size": spec.vocabulary_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": first.mlp_size,
        "use_double_wide_mlp": last.mlp_size != first.mlp_size,
        "num_hidden_layers": len(spec.layers),
        "layer_types": [_KINDS[bool(layer.attention.window)] for layer in spec.layers],
        "sliding_window": local.window or spec.context,
        "num_attention_heads": local.heads,
        "num_key_value_heads": local.kv_heads,
        "num_global_key_value_heads": full.kv_heads,
        "head_dim": local.head_size,
        "global_head_dim": full.head_size,
        "attention_k_eq_v": full.key_as_value,
        "attention_bias": full.bias,
        "num_kv_shared_layers": layers.shared_layers(spec),
        "hidden_size_per_layer_input": first.input_size,
        "vocab_size_per_layer_input": spec.layer_table_rows or spec.vocabulary_size,
        "pad_token_id": spec.pad_token,
        "rope_parameters": ropes,
        "hidden_activation": hf_config.ACTIVATION_NAMES[first.activation],
        "max_position_embeddings": spec.context,
        "rms_norm_eps": float(f"{spec.norm_epsilon:.7g}"),
        "final_logit_softcapping": spec.logit_cap,
        "use_bidirectional_attention": "vision" if spec.two_way else None,
        "enable_moe_block": bool(experts := first.experts),
        "num_experts": experts and experts.count,
        "top_k_experts": experts and experts.chosen,
        "moe_intermediate_size": experts and experts.size,
    }
    if vision is None:
        return text | {"architectures": ["Gemma4ForCausalLM"]}
    whole = {"architectures": [f"{kind.title().replace('_', '')}ForConditionalGeneration"], "model_type": kind}
    ids = {f"{name}_id": token for name, token in image_ids.items()}
    return {
        **whole,
        **shared,
        **ids,
        "text_config": text,
        "vision_config": _vision_config(vision),
        "audio_config": None,
    }


def _vision_config(spec: VisionSpec) -> dict[str, Any]:
    width, epsilon = spec.hidden_size, float(f"{spec.norm_epsilon:.7g}")
    common = {"patch_size": spec.patch_size, "pooling_kernel_size": spec.merge, "rms_norm_eps": epsilon}
    if spec.design == "direct":
        return common | {"mm_embed_dim": width, "output_proj_dims": width, "mm_posemb_size": spec.positions}
    return {
        **common,
        "hidden_size": width,
        "intermediate_size": spec.mlp_size,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_size,
        "hidden_activation": hf_config.ACTIVATION_NAMES[spec.activation],
        "position_embedding_size": spec.positions,
        "rope_parameters": {"rope_type": "axial", "rope_theta": spec.rope_base},
        "use_clipped_linears": spec.clamps,
        "standardize": spec.standardised,
    }
