"""Writing a Hugging Face folder that transformers loads."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from gemmule.checkpoints import hf_config, hf_names, hf_text, hf_vision
from gemmule.checkpoints.families import GEMMA2, GEMMA3, GEMMA4, LLAMA
from gemmule.checkpoints.gemma4 import hf as gemma4
from gemmule.checkpoints.hf_config import ACTIVATION_NAMES
from gemmule.checkpoints.hf_folder import SINGLE_FILE
from gemmule.checkpoints.settings import Settings
from gemmule.checkpoints.writers.output import Job, OutputFile, Written
from gemmule.checkpoints.writers.vocabulary import find_sentencepiece
from gemmule.codecs.recoding import with_shift
from gemmule.codecs.tensor import Tensor
from gemmule.core.spec import VISION, RopeSpec
from gemmule.tokenizer.huggingface import HuggingFaceTokenizer
from gemmule.tokenizer.sentencepiece import SentencePieceTokenizer

_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
_CLASSES = {"paligemma": "PaliGemma", "gemma3": "Gemma3", "idefics3": "Idefics3", "gemma4": "Gemma4"}
_IMAGE_TOKENS = {
    "gemma3": {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
    "gemma4": {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"},
}
_GEMMA4_AUDIO_TOKENS = {
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
}  # its processor asks
# The spellings of the published checkpoints, which every version of transformers reads.
_PREFIXES = {
    "idefics3": {
        "model.": "model.text_model.",
        "vision_tower.": "model.vision_model.",
        "connector.": "model.connector.",
    },
    "gemma4": {
        "model.": "model.language_model.",
        **{prefix: f"model.{prefix}" for prefix in ("vision_tower.", "embed_vision.", "vision_embedder.")},
    },
    "gemma3": {
        "model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
        "vision_tower.": "vision_tower.vision_model.",
    },
}


def plan_folder(job: Job) -> list[OutputFile]:
    checkpoint, weights = job.checkpoint, _weights(job)
    config = _config(job) | {"dtype": _DTYPES[weights[1].tensor.format.name]}  # type: ignore[union-attr]
    read_back = hf_vision.describe(Settings(job.out, config), checkpoint.family, has_head="head" in checkpoint.tensors)
    job.require_same("A Hugging Face config", read_back)
    files: dict[str, Any] = {"config.json": config, **_text_files(job), **_image_files(job)}
    small = {
        name: content if isinstance(content, bytes) else json.dumps(content, indent=2).encode()
        for name, content in files.items()
    }
    return [
        OutputFile(job.out / SINGLE_FILE, weights),
        *(OutputFile(job.out / name, [data]) for name, data in small.items()),
    ]


def _weights(job: Job) -> list[bytes | Written]:
    checkpoint, spec = job.checkpoint, job.checkpoint.spec
    if unknown := checkpoint.tensors.keys() - spec.weight_shapes().keys():
        raise job.cannot("A Hugging Face config", f"the weight {min(unknown)}")
    style = checkpoint.images and checkpoint.images.style
    prefixes = _PREFIXES.get(style, _PREFIXES["gemma3"]) if style else {}
    stored: dict[str, Tensor] = {}
    for name, tensor in checkpoint.tensors.items():
        theirs = hf_names.stored_name(name, spec, checkpoint.family)
        tensor = with_shift(tensor, hf_names.shift_of(theirs, checkpoint.family))
        # The experts' gate and up matrices become one tensor, and so get one type.
        twins = [re.sub("expert_(gate|up)$", half, name) for half in ("expert_gate", "expert_up")]
        parts = [tensor if twin == name else checkpoint.tensors[twin] for twin in twins]
        kinds = {job.lossless_type(part, list(_DTYPES)) for part in parts}
        tensor = job.recoder.to(tensor, job.quantize or (kinds.pop() if len(kinds) == 1 else "f32"))
        if theirs == hf_names.TRANSPOSED:
            tensor = tensor.transposed()
        elif name == VISION + "patches" and spec.vision and style != "gemma4":
            tensor = tensor.reshaped(spec.vision.hidden_size, 3, spec.vision.patch_size, spec.vision.patch_size)
        stored[theirs] = tensor
    written = []
    for theirs, tensor in (gemma4.as_stored(stored, spec) if checkpoint.family is GEMMA4 else stored).items():
        head, dot, rest = theirs.partition(".")
        written.append(Written(prefixes.get(head + dot, head + dot) + rest, tensor, [tensor.origin]))

    written.sort(key=lambda each: -each.tensor.format.block_bytes)  # so that every tensor is aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for each in written:
        start, end = end, end + each.tensor.byte_count
        header[each.name] = {
            "dtype": each.tensor.format.name.upper(),
            "shape": each.tensor.shape,
            "data_offsets": [start, end],
        }
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    return [len(encoded).to_bytes(8, "little") + encoded, *written]


def _config(job: Job) -> dict[str, Any]:
    checkpoint, spec, family = job.checkpoint, job.checkpoint.spec, job.checkpoint.family
    layer, attention, windows = (
        spec.layers[0],
        spec.layers[0].attention,
        [each.attention.window for each in spec.layers],
    )
    shared = {"tie_word_embeddings": spec.tied_head, "bos_token_id": job.text.bos, "eos_token_id": job.text.eos}
    if family is GEMMA4:
        return gemma4.written_config(spec, shared, _image_token_ids(job) if checkpoint.images else {})
    text = shared | {
        "architectures": [f"{family.name.capitalize()}ForCausalLM"],
        "model_type": "gemma3_text" if family is GEMMA3 else family.name,
        "vocab_size": spec.vocabulary_size,
        "hidden_size": spec.hidden_size,
        "intermediate_size": layer.mlp_size,
        "num_hidden_layers": len(spec.layers),
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_dim": attention.head_size,
        "max_position_embeddings": spec.context,
        "rms_norm_eps": float(f"{spec.norm_epsilon:.7g}"),
        "attention_bias": attention.bias,
        "hidden_activation" if family in (GEMMA2, GEMMA3) else "hidden_act": ACTIVATION_NAMES[layer.activation],
        **_rope(spec.ropes.get(False, attention.rope)),
    }
    text |= {"mlp_bias": layer.mlp_bias} if family is LLAMA else {}
    if family in (GEMMA2, GEMMA3):
        text |= {
            "query_pre_attn_scalar": round(attention.scale**-2),
            "sliding_window": max(window or 0 for window in windows) or spec.context,
            "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
            "attn_logit_softcapping": attention.soft_cap,
            "final_logit_softcapping": spec.logit_cap,
        }
    text |= {"rope_local_base_freq": spec.ropes.get(True, attention.rope).base} if family is GEMMA3 else {}
    if not (spec.vision and checkpoint.images):
        return text

    vision, images, ids = spec.vision, checkpoint.images, _image_token_ids(job)
    tower = {
        "hidden_size": vision.hidden_size,
        "intermediate_size": vision.mlp_size,
        "num_hidden_layers": vision.layers,
        "num_attention_heads": vision.heads,
        "image_size": vision.image_size,
        "patch_size": vision.patch_size,
        "layer_norm_eps": float(f"{vision.norm_epsilon:.7g}"),
        "hidden_act": ACTIVATION_NAMES[vision.activation],
        "vision_use_head": False,
    }
    own: dict[str, dict[str, Any]] = {
        "paligemma": {
            "projection_dim": spec.hidden_size,
            "hidden_size": spec.hidden_size,
            "image_token_index": ids["image_token"],
        },
        "gemma3": {"mm_tokens_per_image": vision.tokens, **{f"{name}_index": token for name, token in ids.items()}},
        "idefics3": {"scale_factor": vision.merge, "image_token_id": ids["image_token"], "pad_token_id": job.text.eos},
    }
    whole = {"architectures": [f"{_CLASSES[images.style]}ForConditionalGeneration"], "model_type": images.style}
    return whole | shared | own[images.style] | {"text_config": text, "vision_config": tower}


def _rope(rope: RopeSpec) -> dict[str, Any]:
    """In the older keys, which new versions of transformers read too."""
    scaling: Mapping[str, Any] | None = None
    if rope.divisors:  # GGUF keeps only these, so the published Llamas' settings are tried
        factor, few, many, context = rope.llama3 or (round(max(rope.divisors)), 1.0, 4.0, 8192)
        scaling = dict(
            zip(hf_config.LLAMA3_KEYS, (float(factor), few, many, int(context)), strict=True), rope_type="llama3"
        )
    elif not math.isclose(rope.linear_factor, 1):
        scaling = {"rope_type": "linear", "factor": rope.linear_factor}
    return {"rope_theta": rope.base, "rope_scaling": scaling}


def _image_token_ids(job: Job) -> dict[str, int]:
    """A slot that the tokenizer lacks takes the id after its last, where transformers will add it."""
    images, tokenizer = job.checkpoint.images, job.text.tokenizer
    assert images
    pieces = _IMAGE_TOKENS.get(images.style, {"image_token": "<image>"})
    stated = {"image_token": images.slot_token, "boi_token": images.begin_token, "eoi_token": images.end_token}
    return {name: tokenizer.token_id(piece) or stated[name] or tokenizer.size for name, piece in pieces.items()}


def _text_files(job: Job) -> dict[str, Any]:
    text, tokenizer, family = job.text, job.text.tokenizer, job.checkpoint.family
    sampling = {name: value for name, value in text.sampling.items() if name in hf_text.SAMPLING_OPTIONS}
    sampling = (
        sampling | {"do_sample": True}
        if sampling.get("temperature")
        else {name: value for name, value in sampling.items() if name == "repetition_penalty"}
    )
    files: dict[str, Any] = {
        "generation_config.json": {"bos_token_id": text.bos, "eos_token_id": sorted(text.end_tokens), **sampling}
    }
    if banned := text.sampling.get("logit_bias"):
        files["generation_config.json"]["suppress_tokens"] = list(map(int, banned))
    if text.template:
        files["chat_template.jinja"] = text.template.encode()
    if not tokenizer.size:
        return files

    named = {
        f"{name}_token": tokenizer.token_bytes(token).decode()
        for name, token in (("bos", text.bos), ("eos", text.eos))
        if token is not None
    }
    settings: dict[str, Any] = {**named, "add_bos_token": text.adds_bos, "clean_up_tokenization_spaces": False}
    byte_level = isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.is_byte_level
    settings["tokenizer_class"] = (
        "PreTrainedTokenizerFast" if byte_level else "GemmaTokenizer" if family.is_gemma else "LlamaTokenizer"
    )
    if job.checkpoint.images and (image_tokens := _IMAGE_TOKENS.get(job.checkpoint.images.style)):
        settings["extra_special_tokens"] = image_tokens | (_GEMMA4_AUDIO_TOKENS if family is GEMMA4 else {})
    if isinstance(tokenizer, SentencePieceTokenizer):
        whole = {**tokenizer.added_tokens, **tokenizer.control_tokens}
        settings["added_tokens_decoder"] = {
            token: {"content": piece, "special": piece in tokenizer.control_tokens, "normalized": False}
            for piece, token in sorted(whole.items(), key=lambda item: item[1])
        }
    else:
        files["tokenizer.json"] = tokenizer.state()[1]
    if not byte_level and (model := find_sentencepiece(job)):
        files["tokenizer.model"] = model
    return files | {"tokenizer_config.json": settings}


def _image_files(job: Job) -> dict[str, Any]:
    images, vision = job.checkpoint.images, job.checkpoint.spec.vision
    if not (images and vision):
        return {}
    name, side = _CLASSES[images.style] + "Unified" * (vision.design == "direct"), vision.image_size
    processor = {
        "processor_class": f"{name}Processor",
        "image_seq_len" if images.style == "idefics3" else "image_seq_length": vision.tokens,
    }
    settings = processor | {
        "image_processor_type": f"{'Siglip' if images.style == 'paligemma' else name}ImageProcessor",
        "size": {"height": side, "width": side},
        "resample": images.resample,
        "rescale_factor": images.rescale,
        "image_mean": images.mean,
        "image_std": images.std,
    }
    if images.style == "gemma3":
        settings |= {
            "do_pan_and_scan": images.pan_and_scan,
            "pan_and_scan_min_crop_size": images.min_crop_size,
            "pan_and_scan_max_num_crops": images.max_crops,
            "pan_and_scan_min_ratio_to_activate": images.min_crop_ratio,
        }
    elif images.style == "gemma4":
        del settings["size"]
        settings |= {"patch_size": vision.patch_size, "pooling_kernel_size": vision.merge, "do_normalize": True}
        settings["max_soft_tokens"] = images.token_budget
        processor["feature_extractor"] = {"feature_extractor_type": f"{name}AudioFeatureExtractor"}
        processor["video_processor"] = {"video_processor_type": f"{name}VideoProcessor"}
    elif images.style == "idefics3":
        settings |= {"size": {"longest_edge": images.longest_edge or side}, "max_image_size": {"longest_edge": side}}
        settings |= {"do_resize": bool(images.longest_edge), "do_image_splitting": images.tiles}
    return {"preprocessor_config.json": settings, "processor_config.json": processor}
