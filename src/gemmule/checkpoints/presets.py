"""The published models, for files that describe nothing."""

from pathlib import Path
from typing import Any

from gemmule.checkpoints.settings import Settings
from gemmule.core.errors import OptionError

_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}


def _text(model_type: str, *sizes: int, **more: Any) -> dict[str, Any]:
    return {"model_type": model_type, **dict(zip(_KEYS, sizes, strict=True)), **more}


def _gemma3(window: int, context: int, *sizes: int, **more: Any) -> dict[str, Any]:
    return _text(
        "gemma3_text", *sizes, vocab_size=262144, sliding_window=window, max_position_embeddings=context, **more
    )


def _gemma3_with_images(*sizes: int, **more: Any) -> dict[str, Any]:
    text = _gemma3(1024, 131072, *sizes, rope_scaling={"rope_type": "linear", "factor": 8.0}, **more)
    return {
        "model_type": "gemma3",
        "text_config": text,
        "vision_config": _TOWER | {"patch_size": 14, "image_size": 896},
    }


def _paligemma(text: str, pixels: int) -> dict[str, Any]:
    return {
        "model_type": "paligemma",
        "image_token_index": 257152,
        "text_config": PRESETS[text] | {"vocab_size": 257152},
        "vision_config": _TOWER | {"patch_size": 14, "image_size": pixels},
    }


PRESETS = {
    "gemma-2b": _text("gemma", 18, 2048, 16384, 8, 1, 256),
    "gemma-7b": _text("gemma", 28, 3072, 24576, 16, 16, 256),
    "gemma2-2b": _text("gemma2", 26, 2304, 9216, 8, 4, 256),
    "gemma2-9b": _text("gemma2", 42, 3584, 14336, 16, 8, 256),
    "gemma2-27b": _text("gemma2", 46, 4608, 36864, 32, 16, 128, query_pre_attn_scalar=144),
    "gemma3-270m": _gemma3(512, 32768, 18, 640, 2048, 4, 1, 256),
    "gemma3-1b": _gemma3(512, 32768, 26, 1152, 6912, 4, 1, 256),
    "gemma3-4b": _gemma3_with_images(34, 2560, 10240, 8, 4, 256),
    "gemma3-12b": _gemma3_with_images(48, 3840, 15360, 16, 8, 256),
    "gemma3-27b": _gemma3_with_images(62, 5376, 21504, 32, 16, 128, query_pre_attn_scalar=168),
}
_PALIGEMMAS = {
    "paligemma-3b": "gemma-2b",
    "paligemma2-3b": "gemma2-2b",
    "paligemma2-10b": "gemma2-9b",
    "paligemma2-28b": "gemma2-27b",
}
PRESETS |= {
    f"{name}-{pixels}": _paligemma(text, pixels) for name, text in _PALIGEMMAS.items() for pixels in (224, 448, 896)
}


def preset(name: str) -> Settings:
    return Settings(Path(name), PRESETS[name])


def read_config(place: Path) -> Settings:
    """A config.json, its folder, or the name of a preset."""
    if place.exists():
        return Settings.read(place / "config.json" if place.is_dir() else place)
    name = str(place).lower().replace("gemma1", "gemma").replace("gemma-2-", "gemma2-").replace("gemma-3-", "gemma3-")
    if name not in PRESETS:
        raise OptionError(f"config={place} is neither a file nor a preset. The presets are: {', '.join(PRESETS)}.")
    return preset(name)
