"""Models in GGUF, whole or split, by llama.cpp's names and conventions."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from gemmule.checkpoints import families
from gemmule.checkpoints.checkpoint import Checkpoint, claim_tensors, translate, tuned_by_name
from gemmule.checkpoints.families import FAMILIES, GEMMA2, GEMMA3, GEMMA4, LLAMA, Family
from gemmule.checkpoints.files import Located, WeightFile, damaged, identify
from gemmule.checkpoints.gemma4 import gguf as gemma4
from gemmule.checkpoints.gemma4.layers import unused_weights
from gemmule.checkpoints.gemma4.names import text_names
from gemmule.checkpoints.gguf_file import GgufFile, read_gguf
from gemmule.checkpoints.gguf_text import read_text_setup
from gemmule.checkpoints.gguf_vision import VISION_PREFIXES, with_vision
from gemmule.checkpoints.settings import Settings
from gemmule.codecs.tensor import Tensor
from gemmule.core.errors import GemmuleError, ModelFileError
from gemmule.core.spec import ModelSpec, RopeSpec

SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)

_WHOLE = {"embedding": "token_embd", "final_norm": "output_norm", "head": "output"}
_PER_LAYER = {
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "attention_out": "attn_output",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_out_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "mlp_out_norm": "post_ffw_norm",
}
# GGUF has no key for the query scale. The 27B models, known by their depth, use hidden / heads for the head size.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
_LAYERS_OF_GEMMA3_FROM_4B = (34, 48, 62)


def read_model(file: WeightFile, found: Located, tokenizer: Path | None, mmproj: Path | None) -> Checkpoint:
    parts = _parts(file, found.open)
    metadata, path = parts[0].metadata, parts[0].file.path
    family = _family(metadata)
    stored: dict[str, Tensor] = {}
    for part in parts:
        if twice := stored.keys() & (tensors := part.tensors()).keys():
            raise damaged(part.file.path, f"the tensor {min(twice)} is in an earlier part too")
        stored |= tensors

    fused = {name: stored.pop(name) for name in list(stored) if name.startswith(VISION_PREFIXES)}
    stored = gemma4.as_loaded(stored, metadata) if family is GEMMA4 else stored
    spec = read_spec(metadata, family, stored, divisors=stored.pop("rope_freqs.weight", None))
    for name in unused_weights(spec):
        stored.pop(stored_name(name), None)
    tensors = claim_tensors(path, spec.weight_shapes(), stored, stored_name)
    if family is LLAMA:
        tensors |= reordered_heads(spec, tensors, interleave=False)
    names = [metadata.get(key, str) or "" for key in ("general.name", "general.finetune")]
    tuned = True if metadata.has("tokenizer.chat_template") else tuned_by_name(*names)
    text = Checkpoint(path, "gguf", family, spec, tensors, lambda: read_text_setup(metadata, family, tokenizer), tuned)
    text = replace(text, places=tuple(part.file.path for part in parts))
    if mmproj:
        return _with_mmproj(text, found.open(mmproj))
    try:  # text does not depend on an encoder that nobody asked for
        if found.mmproj:
            return _with_mmproj(text, found.open(found.mmproj))
        return with_vision(text, metadata, fused) if fused else text
    except GemmuleError as error:
        return replace(text, vision_fault=str(error))


def stored_name(name: str) -> str:
    return added[1] if (added := text_names(name)) else translate(name, _WHOLE, "blk", _PER_LAYER)


def _with_mmproj(text: Checkpoint, file: WeightFile) -> Checkpoint:
    identify(file)
    projector = read_gguf(file)
    return with_vision(text, projector.metadata, projector.tensors())


def _parts(file: WeightFile, open_file: Callable[[Path], WeightFile]) -> list[GgufFile]:
    """Any part of a split model leads to all of them."""
    given = read_gguf(file)
    count = given.metadata.size("split.count", most=99999) if given.metadata.optional_number("split.count") else 1
    if count == 1:
        return [given]
    if not SPLIT_SUFFIX.search(file.path.name):
        raise ModelFileError(
            f"{file.path} is one of {count} parts, and the others are found by name. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on."
        )
    paths = [file.path.with_name(SPLIT_SUFFIX.sub(f"-{n + 1:05}-of-{count:05}", file.path.name)) for n in range(count)]
    return [given if path == file.path else read_gguf(open_file(path)) for path in paths]


def _family(metadata: Settings) -> Family:
    architecture, kind = metadata.get("general.architecture", str), metadata.get("general.type", str)
    if architecture == "clip" or kind in ("mmproj", "adapter"):
        cure = "" if kind == "adapter" else ", and this one with --mmproj"
        what = "a LoRA adapter" if kind == "adapter" else "a vision projector (mmproj)"
        raise ModelFileError(f"{metadata.path} is {what}, not a model. Name the model's own GGUF{cure}.")
    if architecture is None:
        raise metadata.invalid("general.architecture", "the name of an architecture")
    if architecture not in FAMILIES:
        raise metadata.unsupported(f"the architecture {architecture!r}", families.SUPPORTED)
    return FAMILIES[architecture]


def read_spec(metadata: Settings, family: Family, stored: Mapping[str, Tensor], divisors: Tensor | None) -> ModelSpec:
    keys = metadata.under(f"{family.name}.")
    if family is GEMMA2:
        keys = keys.with_defaults(
            {"attention.sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
        )
    if family is not GEMMA4 and keys.optional_number("expert_count"):
        raise keys.unsupported("a mixture of experts", families.SUPPORTED)
    if "token_embd.weight" not in stored:
        raise damaged(metadata.path, "it lacks the tensor token_embd.weight")

    layers, hidden_size = keys.size("block_count", most=families.MAX_LAYERS), keys.size("embedding_length")
    if family is GEMMA4:
        return gemma4.read_spec(metadata, stored, _windows(keys, family, layers), divisors)
    heads = keys.size("attention.head_count", most=families.MAX_HEADS)
    head_size = keys.size("attention.key_length", hidden_size // heads, most=families.MAX_HEAD_SIZE)
    if keys.size("rope.dimension_count", head_size) != head_size:
        raise keys.unsupported("RoPE on a part of each head", families.SUPPORTED)
    global_rope, sliding_rope = _ropes(keys, family, layers, head_size, divisors)
    # Ollama's first Gemma 3 files carry a logit cap that the model does not have, beside keys of Ollama's own.
    stale_cap = family is GEMMA3 and keys.has("rope.global.freq_base")
    return families.build_spec(
        keys,
        family,
        vocabulary_size=stored["token_embd.weight"].shape[0],
        hidden_size=hidden_size,
        mlp_size=keys.size("feed_forward_length"),
        heads=heads,
        kv_heads=keys.size("attention.head_count_kv", heads),
        head_size=head_size,
        query_scalar=hidden_size / heads if _LAYERS_OF_27B.get(family.name) == layers else head_size,
        windows=_windows(keys, family, layers),
        global_rope=global_rope,
        sliding_rope=sliding_rope,
        activation=family.activation,
        context=keys.size("context_length"),
        norm_epsilon=keys.number("attention.layer_norm_rms_epsilon", 1e-6),
        attention_cap=keys.optional_number("attn_logit_softcapping") if family is GEMMA2 else None,
        logit_cap=None if stale_cap else keys.optional_number("final_logit_softcapping"),
        attention_bias="blk.0.attn_q.bias" in stored,
        mlp_bias="blk.0.ffn_up.bias" in stored,
        tied_head="output.weight" not in stored,
    )


def _windows(keys: Settings, family: Family, layers: int) -> list[int | None]:
    if family.global_every == 1 or not keys.optional_number("attention.sliding_window"):
        return [None] * layers
    key = "attention.sliding_window_pattern"
    if not isinstance(pattern := keys.values.get(key), np.ndarray):
        pattern = families.sliding_layers(layers, keys.size(key, family.global_every))
    elif len(pattern) != layers:
        raise keys.invalid(key, f"a flag for each of {layers} layers")
    return [keys.size("attention.sliding_window") if slides else None for slides in pattern]


def _ropes(
    keys: Settings, family: Family, layers: int, head_size: int, divisors: Tensor | None
) -> tuple[RopeSpec, RopeSpec]:
    scaling = keys.get("rope.scaling.type", str) or "linear"
    if scaling not in ("none", "linear"):
        raise keys.unsupported(f"RoPE scaling of type {scaling!r}", "gemmule has: none, linear, and rope_freqs.")
    factor = keys.optional_number("rope.scaling.factor") or keys.optional_number("rope.scale_linear")
    if factor is None and family is GEMMA3 and layers in _LAYERS_OF_GEMMA3_FROM_4B:
        factor = 8.0  # some converters leave it out
    base = keys.number("rope.freq_base", keys.number("rope.global.freq_base", 1e6 if family is GEMMA3 else 1e4))
    rope = RopeSpec(base, linear_factor=factor if factor and scaling == "linear" else 1.0)
    if divisors is not None:
        if divisors.shape != (head_size // 2,):
            raise damaged(keys.path, f"rope_freqs.weight has shape {list(divisors.shape)}, not [{head_size // 2}]")
        rope = replace(rope, divisors=tuple(divisors.values().tolist()))
    if family is not GEMMA3:
        return rope, rope
    return rope, RopeSpec(keys.number("rope.freq_base_swa", keys.number("rope.local.freq_base", 1e4)))


def reordered_heads(spec: ModelSpec, tensors: Mapping[str, Tensor], interleave: bool) -> dict[str, Tensor]:
    """llama.cpp interleaves the two halves of each Llama query and key head."""
    head = (2, -1) if interleave else (-1, 2)
    order = np.arange(size := spec.layers[0].attention.head_size).reshape(head).T.reshape(-1)
    return {
        name: tensor.reordered(np.add.outer(np.arange(0, tensor.shape[0], size), order).reshape(-1))
        for name, tensor in tensors.items()
        if name.removesuffix(".bias").endswith((".query", ".key"))
    }
