"""An image encoder in GGUF: a separate mmproj file, or the vision tensors that Ollama keeps in the model's own."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gemmule.checkpoints import families
from gemmule.checkpoints.checkpoint import Checkpoint, claim_tensors, translate
from gemmule.checkpoints.families import GEMMA, GEMMA2, GEMMA3, IMAGE_DEFAULTS, LLAMA
from gemmule.checkpoints.files import damaged
from gemmule.checkpoints.gemma4 import gguf as gemma4
from gemmule.checkpoints.settings import Settings
from gemmule.codecs.tensor import Tensor
from gemmule.core.errors import ModelFileError
from gemmule.core.spec import VISION, VisionSpec

VISION_PREFIXES = ("v.", "mm.")

_DECODERS = {"paligemma": (GEMMA, GEMMA2), "gemma3": (GEMMA3,), "idefics3": (LLAMA,)}
_PROJECTORS = {"paligemma": "mm.0", "gemma3": "mm.input_projection", "idefics3": "mm.model.fc"}
_WHOLE = {
    "patches": "v.patch_embd",
    "positions": "v.position_embd",
    "final_norm": "v.post_ln",
    "projector_norm": "mm.soft_emb_norm",
}
_PER_LAYER = {
    "attention_norm": "ln1",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "attention_out": "attn_out",
    "mlp_norm": "ln2",
    "up": "ffn_up",
    "down": "ffn_down",
}
_FROM_OLLAMA = {
    "_embedding.": "_embd.",
    "post_layernorm": "post_ln",
    "layer_norm": "ln",
    "attn_output": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "mm.mm_": "mm.",
}
_SO400M_LAYERS, _SO400M_WIDTH = 27, 1152


def with_vision(checkpoint: Checkpoint, metadata: Settings, tensors: Mapping[str, Tensor]) -> Checkpoint:
    if design := gemma4.PROJECTORS.get(_kind(metadata) or ""):
        return gemma4.with_vision(checkpoint, metadata, tensors, design)
    path, ollama = metadata.path, re.compile("|".join(map(re.escape, _FROM_OLLAMA)))
    stored = {ollama.sub(lambda match: _FROM_OLLAMA[match[0]], name): t.flattened() for name, t in tensors.items()}
    style = _style(metadata, stored)
    keys = metadata.under(f"{metadata.get('general.architecture', str)}.vision.")
    for name in (f"{_PROJECTORS[style]}.weight", "v.blk.0.ffn_up.weight", "v.blk.0.ffn_down.weight"):
        if name not in stored:
            raise damaged(path, f"it lacks the tensor {name}")
    projector = stored[name := f"{_PROJECTORS[style]}.weight"]
    stored[name] = projector = projector.transposed() if style == "gemma3" else projector
    if checkpoint.family not in _DECODERS[style] or projector.shape[0] != checkpoint.spec.hidden_size:
        raise ModelFileError(
            f"{path} is a {style} projector of width {projector.shape[0]}, but {checkpoint.path} is a "
            f"{checkpoint.family.name} model of width {checkpoint.spec.hidden_size}. Use this model's own mmproj."
        )

    width = keys.size("embedding_length")
    # Older converters swapped the names of the MLP's two matrices.
    swapped = stored["v.blk.0.ffn_up.weight"].shape[-1] != width
    per_layer = _PER_LAYER | ({"up": "ffn_down", "down": "ffn_up"} if swapped else {})
    image_size, patch_size = keys.size("image_size", most=families.MAX_IMAGE_SIZE), keys.size("patch_size")
    merge = {"paligemma": 1, "gemma3": 4, "idefics3": 2}[style]
    if metadata.has("gemma3.mm.tokens_per_image"):
        merge = image_size // patch_size // math.isqrt(metadata.size("gemma3.mm.tokens_per_image"))
    vision = VisionSpec(
        image_size,
        patch_size,
        hidden_size=width,
        mlp_size=stored[f"v.blk.0.{per_layer['up']}.weight"].shape[0],
        layers=_drop_spare_layer(stored, width)
        if style == "paligemma"
        else keys.size("block_count", most=families.MAX_LAYERS),
        heads=keys.size("attention.head_count", most=families.MAX_HEADS),
        norm_epsilon=keys.number("attention.layer_norm_epsilon", 1e-6),
        activation="gelu_tanh",
        projector=families.PROJECTORS[style],
        merge=keys.size("projector.scale_factor", merge),
    )
    spec = families.with_images(checkpoint.spec, families.checked_vision(keys, vision), style)
    claimed = claim_tensors(
        path,
        vision.weight_shapes(spec.hidden_size),
        stored,
        lambda name: stored_name(name, style, per_layer),
    )
    setup = IMAGE_DEFAULTS[style]
    setup = replace(
        setup,
        mean=keys.per_channel("image_mean", setup.mean),
        std=keys.per_channel("image_std", setup.std, nonzero=True),
        longest_edge=keys.size("preproc_image_size", 4 * image_size) if setup.tiles else None,
    )
    return replace(checkpoint, spec=spec, tensors={**checkpoint.tensors, **claimed}, images=setup)


def stored_name(name: str, style: str, per_layer: Mapping[str, str] = _PER_LAYER) -> str:
    return translate(name.removeprefix(VISION), _WHOLE | {"projector": _PROJECTORS[style]}, "v.blk", per_layer)


def _kind(metadata: Settings) -> str | None:
    return metadata.get("clip.projector_type", str) or metadata.get("clip.vision.projector_type", str)


def _style(metadata: Settings, stored: Mapping[str, Tensor]) -> str:
    if not any(name.startswith(VISION_PREFIXES) for name in stored):
        raise ModelFileError(f"{metadata.path} holds no image encoder. Name the model's mmproj file.")
    own = "gemma3" if metadata.get("general.architecture", str) == "gemma3" else "mlp"
    kind = _kind(metadata) or own
    if kind == "mlp" and "mm.2.weight" not in stored:  # LLaVA's projector without its second layer
        return "paligemma"
    if kind not in ("gemma3", "idefics3"):
        raise metadata.unsupported(
            f"the projector {kind!r}", "gemmule runs those of Gemma 3 and 4, PaliGemma and SmolVLM."
        )
    return kind


def _drop_spare_layer(stored: dict[str, Tensor], width: int) -> int:
    """llama.cpp's LLaVA code skips a tower's last layer, so files made for it may end in a spare one."""
    layers = sum(name.endswith(".attn_q.weight") for name in stored)
    last, before = (stored.get(f"v.blk.{index}.attn_q.weight") for index in (layers - 1, layers - 2))
    repeats = last and before and np.array_equal(last.read_rows(0, 1), before.read_rows(0, 1))
    if repeats or (layers, width) == (_SO400M_LAYERS + 1, _SO400M_WIDTH):
        layers -= 1
        for name in [name for name in stored if name.startswith(f"v.blk.{layers}.")]:
            del stored[name]
    return layers
