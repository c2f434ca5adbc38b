"""From transformers' config.json to a spec."""

import math
from typing import Any

from gemmule.checkpoints import families
from gemmule.checkpoints.families import GEMMA, GEMMA2, GEMMA3, GEMMA4, LLAMA, Family
from gemmule.checkpoints.settings import Settings
from gemmule.core.spec import Activation, ModelSpec, RopeSpec

LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")

_MODEL_TYPES = {"gemma": GEMMA, "gemma2": GEMMA2, "gemma3_text": GEMMA3, "llama": LLAMA}
_DECODER_TYPES = {"gemma3": "gemma3_text", "paligemma": "gemma", "idefics3": "llama", "smolvlm": "llama"}
_MODEL_TYPES |= {"gemma4_text": GEMMA4, "gemma4_unified_text": GEMMA4}
_DECODER_TYPES |= {"gemma4": "gemma4_text", "gemma4_unified": "gemma4_unified_text"}
ACTIVATION_NAMES: dict[Activation, str] = {"gelu_tanh": "gelu_pytorch_tanh", "gelu": "gelu", "silu": "silu"}
_ACTIVATIONS: dict[str, Activation] = {
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu": "gelu",
    "silu": "silu",
    "swish": "silu",
}

# Published configs leave out whatever equals transformers' defaults.
_SIZE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)
_DEFAULT_SIZES = {
    "gemma": (256000, 3072, 24576, 28, 16, 16, 256, 8192),
    "gemma2": (256000, 2304, 9216, 26, 8, 4, 256, 8192),
    "gemma3": (262208, 2304, 9216, 26, 8, 4, 256, 131072),
    "llama": (32000, 4096, 11008, 32, 32, None, None, 2048),
}
_OTHER_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma2": {"sliding_window": 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3": {"sliding_window": 4096},
}


def read_family(config: Settings) -> Family:
    """Also refuses what cannot run, so that a download can stop at the config."""
    model_type = config.get("model_type", str)
    if model_type is None:
        raise config.invalid("model_type", "the name of an architecture")
    decoder_type = text_config(config).get("model_type", str) or _DECODER_TYPES.get(model_type, model_type)
    if model_type not in (*_MODEL_TYPES, *_DECODER_TYPES) or decoder_type not in _MODEL_TYPES:
        unknown = decoder_type if model_type in _DECODER_TYPES else model_type
        raise config.unsupported(f"the architecture {unknown!r}", families.SUPPORTED)
    for key in ("quantization_config", "quantization"):
        if config.has(key):
            method = config.section(key).get("quant_method", str) or "MLX"
            raise config.unsupported(f"{method} quantization", "Use the unquantized model with --quantize, or a GGUF.")
    if model_type != "paligemma" and text_config(config).values.get("use_bidirectional_attention") in (True, "all"):
        raise config.unsupported("a two-way embedding model", "Use a model that generates text.")
    return _MODEL_TYPES[decoder_type]


def text_config(config: Settings) -> Settings:
    return config.section("text_config") if config.get("model_type", str) in _DECODER_TYPES else config


def read_spec(config: Settings, family: Family, has_head: bool) -> ModelSpec:
    defaults = dict(zip(_SIZE_KEYS, _DEFAULT_SIZES[family.name], strict=True)) | _OTHER_DEFAULTS.get(family.name, {})
    text = text_config(config).with_defaults(defaults)
    hidden_size, heads = text.size("hidden_size"), text.size("num_attention_heads", most=families.MAX_HEADS)
    head_size = text.size("head_dim", hidden_size // heads, most=families.MAX_HEAD_SIZE)
    tied = config.get("tie_word_embeddings", bool)
    later_gemma = family in (GEMMA2, GEMMA3)
    return families.build_spec(
        text,
        family,
        vocabulary_size=text.size("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=text.size("intermediate_size"),
        heads=heads,
        kv_heads=text.size("num_key_value_heads", heads),
        head_size=head_size,
        query_scalar=text.number("query_pre_attn_scalar", 256) if later_gemma else head_size,
        windows=read_windows(text, family),
        global_rope=_rope(text, family, "full_attention", head_size),
        sliding_rope=_rope(text, family, "sliding_attention", head_size),
        activation=_activation(text, family),
        context=text.size("max_position_embeddings"),
        norm_epsilon=text.number("rms_norm_eps", 1e-6),
        attention_cap=text.optional_number("attn_logit_softcapping") if family is GEMMA2 else None,
        logit_cap=text.optional_number("final_logit_softcapping") if later_gemma else None,
        attention_bias=bool(text.get("attention_bias", bool)),
        mlp_bias=family is LLAMA and bool(text.get("mlp_bias", bool)),
        tied_head=not has_head and (family.is_gemma if tied is None else tied),
    )


def _activation(text: Settings, family: Family) -> Activation:
    activation = read_activation(
        text, "hidden_activation" if family in (GEMMA2, GEMMA3) else "hidden_act", family.activation
    )
    # The first Gemmas say "gelu" and mean the tanh form.
    return "gelu_tanh" if family is GEMMA and activation == "gelu" else activation


def read_activation(config: Settings, key: str, default: Activation) -> Activation:
    name = config.get(key, str)
    if name is not None and name not in _ACTIVATIONS:
        raise config.unsupported(f"the activation {name!r}", f"gemmule has: {', '.join(_ACTIVATIONS)}.")
    return default if name is None else _ACTIVATIONS[name]


def read_windows(text: Settings, family: Family) -> list[int | None]:
    count = text.size("num_hidden_layers", most=families.MAX_LAYERS)
    if family.global_every == 1:
        return [None] * count
    if (types := text.get("layer_types", list)) is None:
        every = text.size("sliding_window_pattern", family.global_every) if family is GEMMA3 else family.global_every
        sliding = families.sliding_layers(count, every)
    elif len(types) == count and all(kind in ("sliding_attention", "full_attention") for kind in types):
        sliding = [kind == "sliding_attention" for kind in types]
    else:
        raise text.invalid("layer_types", f"{count} of 'sliding_attention' or 'full_attention'")
    window = text.size("sliding_window") if text.has("sliding_window") else None
    return [window if slides else None for slides in sliding]


def _rope(text: Settings, family: Family, layer_type: str, head_size: int) -> RopeSpec:
    """New configs have `rope_parameters`, per layer type for Gemma 3; old ones `rope_theta` and `rope_scaling`."""
    local = family is GEMMA3 and layer_type == "sliding_attention"
    rope = text.section("rope_parameters")
    if rope.has("full_attention") or rope.has("sliding_attention"):
        rope = rope.section(layer_type)
    elif local:
        rope = Settings(text.path, {})
    if text.has("rope_scaling") and not local:
        rope = text.section("rope_scaling").with_defaults(rope.values)
    old_base = (
        text.number("rope_local_base_freq", 1e4)
        if local
        else text.number("rope_theta", 1e6 if family is GEMMA3 else 1e4)
    )
    base = rope.number("rope_theta", old_base)

    match rope.get("rope_type", str) or rope.get("type", str) or "default":
        case "default":
            return RopeSpec(base)
        case "linear":
            return RopeSpec(base, linear_factor=rope.number("factor"))
        case "llama3":
            settings = tuple(map(rope.number, LLAMA3_KEYS))
            return RopeSpec(base, divisors=_llama3_divisors(rope, base, head_size), llama3=settings)
        case other:
            raise text.unsupported(f"RoPE scaling of type {other!r}", "gemmule has: default, linear, llama3.")


def _llama3_divisors(rope: Settings, base: float, head_size: int) -> tuple[float, ...]:
    """Dimensions that turn often within the original context keep their speed; slow ones are slowed by `factor`."""
    factor, few, many, context = map(rope.number, LLAMA3_KEYS)
    if many <= few:
        raise rope.invalid("high_freq_factor", "greater than low_freq_factor")
    divisors = []
    for index in range(0, head_size, 2):
        turns = context / (2 * math.pi * base ** (index / head_size))
        kept = min(1.0, max(0.0, (turns - few) / (many - few)))
        divisors.append(1 / (kept + (1 - kept) / factor))
    return tuple(divisors)
