"""The image encoder and the image processor of a Hugging Face folder."""

import math
from dataclasses import replace
from pathlib import Path

from gemmule.checkpoints import families
from gemmule.checkpoints.families import GEMMA4, IMAGE_DEFAULTS, Family
from gemmule.checkpoints.gemma4 import hf as gemma4
from gemmule.checkpoints.gemma4.layers import checked_budget
from gemmule.checkpoints.hf_config import read_activation, read_spec
from gemmule.checkpoints.settings import Settings
from gemmule.core.spec import ImageSetup, ModelSpec, VisionSpec

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
STYLES = {"paligemma": "paligemma", "gemma3": "gemma3", "idefics3": "idefics3", "smolvlm": "idefics3"}
STYLES |= {"gemma4": "gemma4", "gemma4_unified": "gemma4"}

_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "patch_size")
_SIGLIP_DEFAULTS, _IDEFICS_DEFAULTS = (768, 3072, 12, 12, 16), (1152, 3072, 12, 16, 32)
_PALIGEMMA_WITHOUT_SECTION = (1152, 4096, 27, 16, 14)
_SLOT_TOKENS = {"paligemma": 256000, "gemma3": 262144, "idefics3": 128257, "gemma4": 258880}


def describe(config: Settings, family: Family, has_head: bool = False) -> ModelSpec:
    """The whole model that a config describes."""
    spec, style = read_decoder(config, family, has_head), style_of(config)
    return with_vision(spec, config, style) if style else spec


def read_decoder(config: Settings, family: Family, has_head: bool) -> ModelSpec:
    return gemma4.read_spec(config, has_head) if family is GEMMA4 else read_spec(config, family, has_head)


def style_of(config: Settings) -> str | None:
    style = STYLES.get(config.values["model_type"])
    return None if style == "gemma4" and config.values.get("vision_config") is None else style


def with_vision(spec: ModelSpec, config: Settings, style: str) -> ModelSpec:
    if style == "gemma4":
        return gemma4.with_vision(spec, config)
    return families.with_images(spec, read_vision_spec(config, style), style)


def read_vision_spec(config: Settings, style: str) -> VisionSpec:
    defaults = _IDEFICS_DEFAULTS if style == "idefics3" else _SIGLIP_DEFAULTS
    if style == "paligemma" and not config.has("vision_config"):
        defaults = _PALIGEMMA_WITHOUT_SECTION
    vision = config.section("vision_config").with_defaults(dict(zip(_KEYS, defaults, strict=True)))
    image_size, patch_size = vision.size("image_size", 224, most=families.MAX_IMAGE_SIZE), vision.size("patch_size")
    merge = config.size("scale_factor", 2) if style == "idefics3" else 1
    if style == "gemma3":
        merge = image_size // patch_size // math.isqrt(config.size("mm_tokens_per_image", 256))
    spec = VisionSpec(
        image_size,
        patch_size,
        hidden_size=vision.size("hidden_size"),
        mlp_size=vision.size("intermediate_size"),
        layers=vision.size("num_hidden_layers", most=families.MAX_LAYERS),
        heads=vision.size("num_attention_heads", most=families.MAX_HEADS),
        norm_epsilon=vision.number("layer_norm_eps", 1e-6),
        activation=read_activation(vision, "hidden_act", "gelu_tanh"),
        projector=families.PROJECTORS[style],
        merge=merge,
    )
    return families.checked_vision(vision, spec)


def read_image_setup(folder: Path | None, config: Settings, style: str, vision: VisionSpec) -> ImageSetup:
    """Newer folders nest the image processor's settings in the processor's."""
    old, new = (
        Settings.read(folder / name, optional=True) if folder else Settings(config.path, {}) for name in PROCESSOR_FILES
    )
    processor = new.section("image_processor") if new.has("image_processor") else old
    setup, size_key = IMAGE_DEFAULTS[style], "max_image_size" if style == "idefics3" else "size"
    image_size = vision.image_size
    if style == "gemma4":
        budget = checked_budget(processor, "max_soft_tokens")
        setup = replace(setup, token_budget=budget, token_pixels=vision.patch_size * vision.merge)
    elif isinstance(processor.values.get(size_key), dict):
        stated = processor.section(size_key)
        for key in filter(stated.has, stated.values):
            if stated.size(key) != image_size:
                raise stated.invalid(key, f"{image_size}, the size that the model's config gives")

    def on(key: str) -> bool:
        return processor.get(key, bool) is not False

    def token(name: str, default: int | None) -> int | None:
        return next(iter(config.token_ids(f"{name}_token_index") + config.token_ids(f"{name}_token_id")), default)

    resample = processor.get("resample", int)
    if resample not in (None, *range(6)):
        raise processor.invalid("resample", "one of Pillow's filters, from 0 to 5")
    longest = processor.section("size").size("longest_edge", 4 * image_size) if style == "idefics3" else None
    return replace(
        setup,
        slot_token=token("image", _SLOT_TOKENS[style]),
        begin_token=token("boi", None),
        end_token=token("eoi", None),
        resample=setup.resample if resample is None else resample,
        rescale=processor.number("rescale_factor", setup.rescale) if on("do_rescale") else 1.0,
        mean=processor.per_channel("image_mean", setup.mean) if on("do_normalize") else (0.0,) * 3,
        std=processor.per_channel("image_std", setup.std, nonzero=True) if on("do_normalize") else (1.0,) * 3,
        pan_and_scan=style == "gemma3" and bool(processor.get("do_pan_and_scan", bool)),
        min_crop_size=processor.size("pan_and_scan_min_crop_size", setup.min_crop_size),
        max_crops=processor.size("pan_and_scan_max_num_crops", setup.max_crops, most=64),
        min_crop_ratio=processor.number("pan_and_scan_min_ratio_to_activate", setup.min_crop_ratio),
        longest_edge=longest if on("do_resize") else None,
        tiles=setup.tiles and on("do_image_splitting"),
    )
