"""Gemma 4 in GGUF, by llama.cpp's conventions: its keys and its tensors, read and written."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gemmule.checkpoints import families
from gemmule.checkpoints.checkpoint import Checkpoint, claim_tensors
from gemmule.checkpoints.families import GEMMA4, IMAGE_DEFAULTS
from gemmule.checkpoints.files import damaged
from gemmule.checkpoints.gemma4 import layers, names
from gemmule.checkpoints.gemma4.layers import LayerSizes
from gemmule.checkpoints.settings import Settings
from gemmule.codecs.tensor import Origin, Tensor
from gemmule.core.errors import ModelFileError
from gemmule.core.spec import (
    EXPERT_MATRICES,
    MAX_EXPERTS,
    VISION,
    ExpertsSpec,
    ImageSetup,
    ModelSpec,
    RopeSpec,
    VisionSpec,
)

PROJECTORS = {"gemma4v": "rotary", "gemma4uv": "direct"}
STILL = 1e30  # the divisor of a frequency that does not turn
# llama.cpp has no keys for these two, and ignores ours.
_TWO_WAY, _BUDGET = "gemmule.two_way_images", "gemmule.image_tokens"
_AUDIO = ("a.", "mm.a.")


def as_loaded(stored: Mapping[str, Tensor], metadata: Settings) -> dict[str, Tensor]:
    halves = (names.PER_LAYER[name][1] for name in EXPERT_MATRICES[:2])
    count, one = metadata.size("gemma4.block_count", most=families.MAX_LAYERS), np.ones(1, np.float32)
    gains = {f"blk.{i}.{names.PER_LAYER['gain'][1]}": Tensor.computed((1,), one.copy, Origin()) for i in range(count)}
    split = layers.with_split_experts(stored, names.FUSED_EXPERTS[1], *halves)
    return gains | {name: layers.as_rows(name, tensor) for name, tensor in split.items() if not name.startswith(_AUDIO)}


def read_spec(
    metadata: Settings, stored: Mapping[str, Tensor], windows: list[int | None], divisors: Tensor | None
) -> ModelSpec:
    keys = metadata.under("gemma4.")

    def per_layer(key: str, index: int) -> int:
        if not isinstance(values := keys.values.get(key), np.ndarray):
            return keys.size(key)
        if len(values) != len(windows):
            raise keys.invalid(key, f"a number for each of {len(windows)} layers")
        return Settings(keys.path, {key: values[index].item()}, keys.prefix).size(key)

    def count(key: str) -> int:
        return keys.size(key) if keys.optional_number(key) else 0

    head_sizes = {
        slides: keys.size(f"attention.key_length{'_swa' * slides}", most=families.MAX_HEAD_SIZE)
        for slides in (False, True)
    }
    ropes = {
        True: RopeSpec(keys.number("rope.freq_base_swa", 1e4)),
        False: _global_rope(keys, head_sizes[False], divisors),
    }
    sizes = [
        LayerSizes(
            *(window, head_sizes[bool(window)], per_layer("attention.head_count_kv", index)),
            *(per_layer("feed_forward_length", index), ropes[bool(window)]),
            key_as_value=not window and f"blk.{index}.attn_v.weight" not in stored,
        )
        for index, window in enumerate(windows)
    ]
    experts = None
    if count("expert_count"):
        size = keys.size("expert_feed_forward_length")
        experts = ExpertsSpec(keys.size("expert_count", most=MAX_EXPERTS), keys.size("expert_used_count"), size)
    table = stored.get("per_layer_token_embd.weight", stored["token_embd.weight"])
    return layers.build_spec(
        keys,
        sizes,
        vocabulary_size=stored["token_embd.weight"].shape[0],
        hidden_size=keys.size("embedding_length"),
        heads=keys.size("attention.head_count", most=families.MAX_HEADS),
        shared_layers=count("attention.shared_kv_layers"),
        experts=experts,
        input_size=count("embedding_length_per_layer_input"),
        table_rows=table.shape[0],
        pad_token=next(iter(metadata.token_ids("tokenizer.ggml.padding_token_id")), 0),
        activation="gelu_tanh",
        bias=False,
        context=keys.size("context_length"),
        norm_epsilon=keys.number("attention.layer_norm_rms_epsilon", 1e-6),
        logit_cap=keys.optional_number("final_logit_softcapping"),
        tied_head="output.weight" not in stored,
    )


def _global_rope(keys: Settings, head_size: int, divisors: Tensor | None) -> RopeSpec:
    if divisors is None or divisors.shape != (head_size // 2,):
        raise damaged(keys.path, f"it lacks a rope_freqs.weight of shape [{head_size // 2}]")
    values, base = divisors.values(), keys.number("rope.freq_base", 1e6)
    still = int(np.cumprod(values[::-1] > STILL / 1e10).sum())
    plain = (values[: len(values) - still] == 1).all()
    return RopeSpec(base, divisors=None if plain else tuple(values.tolist()), still=still)


def written_keys(spec: ModelSpec) -> dict[str, Any]:
    attentions = [layer.attention for layer in spec.layers]
    kinds, experts = {bool(each.window): each for each in attentions}, spec.layers[0].experts
    keys: dict[str, Any] = {
        "feed_forward_length": [layer.mlp_size for layer in spec.layers],
        "attention.head_count_kv": [each.kv_heads for each in attentions],
        "attention.sliding_window": max(each.window or 1 for each in attentions),
        "attention.sliding_window_pattern": [bool(each.window) for each in attentions],
        "attention.shared_kv_layers": layers.shared_layers(spec),
        "embedding_length_per_layer_input": spec.layers[0].input_size,
        "final_logit_softcapping": spec.logit_cap or 0.0,
    }
    for slides in (False, True):
        attention, end = kinds.get(slides, attentions[0]), "_swa" * slides
        lengths = (f"attention.key_length{end}", f"attention.value_length{end}", f"rope.dimension_count{end}")
        keys |= {**dict.fromkeys(lengths, attention.head_size), f"rope.freq_base{end}": attention.rope.base}
    if experts:
        keys |= {"expert_count": experts.count, "expert_used_count": experts.chosen}
        keys["expert_feed_forward_length"] = experts.size
    return keys


def as_stored(name: str, tensor: Tensor, spec: ModelSpec) -> Tensor:
    """One of gemmule's weights in the shape that GGUF gives it."""
    vision, experts, width = spec.vision, spec.layers[0].experts, tensor.shape[-1]
    if name.endswith(EXPERT_MATRICES) and experts:
        return tensor.reshaped(experts.count, tensor.rows // experts.count, width)
    if name == VISION + "positions":
        return tensor.reshaped(2, tensor.rows // 2, width)
    if vision and _is_by_pixel(name):
        side = vision.patch_side
        shape = (tensor.rows, 3, side, side) if vision.design == "rotary" else tensor.shape
        return tensor.permuted((-1, side * side, 3), (0, 2, 1), shape)
    return tensor


def _is_by_pixel(name: str) -> bool:
    """Their columns go channel by channel in GGUF, and pixel by pixel in gemmule."""
    return name == VISION + "patches" or name.startswith(VISION + "pixel_norm")


def with_vision(checkpoint: Checkpoint, metadata: Settings, tensors: Mapping[str, Tensor], design: str) -> Checkpoint:
    path, keys, spec = metadata.path, metadata.under("clip.vision."), checkpoint.spec
    stored = {name: layers.as_rows(name, t).flattened() for name, t in tensors.items() if not name.startswith(_AUDIO)}

    def rows(name: str) -> int:
        if name not in stored:
            raise damaged(path, f"it lacks the tensor {name}")
        return stored[name].shape[0]

    if checkpoint.family is not GEMMA4 or rows("mm.input_projection.weight") != spec.hidden_size:
        raise ModelFileError(
            f"{path} is a gemma4 projector of width {rows('mm.input_projection.weight')}, but {checkpoint.path} is a "
            f"{checkpoint.family.name} model of width {spec.hidden_size}. Use this model's own mmproj."
        )
    shape = (keys.size("patch_size"), keys.size("projector.scale_factor", 3), rows("v.patch_embd.weight"))
    epsilon = keys.number("attention.layer_norm_epsilon", 1e-6)
    vision = layers.vision_spec(keys, *shape, epsilon, rows("v.position_embd.weight") // 2)
    if design == "rotary":
        vision = replace(
            vision,
            mlp_size=rows("v.blk.0.ffn_up.weight"),
            layers=keys.size("block_count", most=families.MAX_LAYERS),
            heads=keys.size("attention.head_count", most=families.MAX_HEADS),
            head_size=(head_size := rows("v.blk.0.attn_q_norm.weight")),
            kv_heads=max(1, rows("v.blk.0.attn_k.weight") // head_size),
            clamps="v.blk.0.attn_q.input_min" in stored,
            standardised="v.std_bias" in stored,
        )
        vision = layers.checked_rotary(keys, vision)
    shapes = vision.weight_shapes(spec.hidden_size)
    claimed = claim_tensors(path, shapes, stored, lambda name: names.vision_names(name, vision)[1])
    for name in filter(_is_by_pixel, shapes):
        claimed[name] = claimed[name].permuted((-1, 3, vision.patch_side**2), (0, 2, 1), shapes[name])

    # Of the published models, those with a second table are the ones that read images causally.
    two_way = metadata.get(_TWO_WAY, bool) if metadata.has(_TWO_WAY) else not spec.layer_table_rows
    budget = layers.checked_budget(metadata, _BUDGET)
    setup = replace(IMAGE_DEFAULTS["gemma4"], token_budget=budget, token_pixels=vision.patch_size * vision.merge)
    spec = replace(spec, vision=vision, two_way="images" if two_way else None)
    return replace(checkpoint, spec=spec, tensors={**checkpoint.tensors, **claimed}, images=setup)


def written_vision_keys(vision: VisionSpec, images: ImageSetup, two_way: bool) -> dict[str, Any]:
    kind = next(name for name, design in PROJECTORS.items() if design == vision.design)
    return {"clip.vision.projector_type": kind, _TWO_WAY: two_way, _BUDGET: images.token_budget}
