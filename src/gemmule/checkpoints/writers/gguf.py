"""Writing GGUF by llama.cpp's conventions, with the image encoder in an mmproj file beside it."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from gemmule.checkpoints import gguf_model, gguf_vision
from gemmule.checkpoints.families import GEMMA3, GEMMA4, LLAMA, sliding_layers, with_images
from gemmule.checkpoints.gemma4 import gguf as gemma4
from gemmule.checkpoints.gemma4.names import vision_names
from gemmule.checkpoints.gguf_text import SAMPLING_KEYS
from gemmule.checkpoints.quantizing import chosen_formats
from gemmule.checkpoints.settings import Settings
from gemmule.checkpoints.writers.output import Job, OutputFile, Written
from gemmule.checkpoints.writers.vocabulary import complete_sentencepiece
from gemmule.codecs.formats import FORMATS
from gemmule.codecs.recoding import with_shift
from gemmule.codecs.tensor import Origin, Tensor
from gemmule.core.spec import VISION
from gemmule.tokenizer.huggingface import HuggingFaceTokenizer
from gemmule.tokenizer.sentencepiece_proto import PieceType, read_pieces

ALIGNMENT = 32
# llama.cpp finds Gemma 4's thoughts and calls in the text, where a control token would not show.
_READ_BY_PARSERS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')


def plan_gguf(job: Job) -> list[OutputFile]:
    checkpoint = job.checkpoint
    spec, family = checkpoint.spec, checkpoint.family
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith(VISION)}
    if family is LLAMA:
        tensors |= gguf_model.reordered_heads(spec, tensors, interleave=True)
    final = _in_final_types(job, tensors)
    stored = {gguf_model.stored_name(name): gemma4.as_stored(name, tensor, spec) for name, tensor in final.items()}
    divisors, last = None, spec.layers[-1].attention
    if last.rope.divisors or family is GEMMA4:
        factors = np.array(last.rope.divisors or [1] * (last.head_size // 2), np.float32)
        factors[len(factors) - last.rope.still :] = gemma4.STILL
        divisors = Tensor.computed(factors.shape, factors.copy, Origin())

    metadata = _model_keys(job)
    read_back = gguf_model.read_spec(Settings(job.out, _as_read(metadata)), family, stored, divisors)
    read_back = with_images(read_back, spec.vision, checkpoint.images.style) if checkpoint.images else read_back
    job.require_same("GGUF", read_back, ignore=["two_way"] * (family is GEMMA4))  # its mmproj holds that
    if unknown := tensors.keys() - spec.weight_shapes().keys():
        raise job.cannot("GGUF", f"the weight {min(unknown)}")
    stored |= {"rope_freqs.weight": divisors} if divisors else {}
    files = [OutputFile(job.out, _parts(family.name, metadata | _text_keys(job), stored))]
    if spec.vision:
        files.append(OutputFile(job.out.with_name(f"mmproj-{job.out.name}"), _mmproj(job), "mmproj"))
    return files


def _in_final_types(job: Job, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A matrix whose rows are no whole number of blocks keeps its precision."""
    chosen, storable, converted = chosen_formats(tensors, job.quantize), sorted(FORMATS.keys() - {"sfp"}), {}
    for name, tensor in tensors.items():
        kind = chosen.get(name)
        if len(tensor.shape) == 1 or name.endswith(("patches", "positions", ".router")):
            tensor, kind = with_shift(tensor, 0.0), "f32"
        elif kind is None or tensor.shape[-1] % FORMATS[kind].block_values:
            kind = job.lossless_type(tensor, storable)
        converted[name] = job.recoder.to(tensor, kind)
    return converted


def _model_keys(job: Job) -> dict[str, Any]:
    spec, family = job.checkpoint.spec, job.checkpoint.family
    attention, windows = spec.layers[0].attention, [layer.attention.window for layer in spec.layers]
    rope = spec.ropes.get(False, attention.rope)
    keys: dict[str, Any] = {
        "context_length": spec.context,
        "embedding_length": spec.hidden_size,
        "block_count": len(spec.layers),
        "feed_forward_length": spec.layers[0].mlp_size,
        "attention.head_count": attention.heads,
        "attention.head_count_kv": attention.kv_heads,
        "attention.key_length": attention.head_size,
        "attention.value_length": attention.head_size,
        "attention.layer_norm_rms_epsilon": spec.norm_epsilon,
        "rope.dimension_count": attention.head_size,
        "rope.freq_base": rope.base,
        "rope.scaling.type": "linear" if rope.linear_factor != 1 else "none",
        "rope.scaling.factor": rope.linear_factor,
    }
    if family is GEMMA4:
        keys |= gemma4.written_keys(spec)
    elif family.global_every > 1:
        keys |= {
            "attention.sliding_window": max(window or 0 for window in windows),
            "final_logit_softcapping": spec.logit_cap or 0.0,
        }
        keys |= (
            {"rope.freq_base_swa": spec.ropes.get(True, rope).base}
            if family is GEMMA3
            else {"attn_logit_softcapping": attention.soft_cap or 0.0}
        )
        if (pattern := list(map(bool, windows))) != sliding_layers(len(windows), family.global_every):
            keys["attention.sliding_window_pattern"] = pattern
    general = {
        "general.type": "model",
        "general.name": job.out.stem,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    if spec.layer_table_rows:
        general["tokenizer.ggml.padding_token_id"] = spec.pad_token
    if job.quantize:
        general["general.file_type"] = int(
            gguf.LlamaFileType["ALL_F32" if job.quantize == "f32" else f"MOSTLY_{job.quantize.upper()}"]
        )
    return general | {f"{family.name}.{key}": value for key, value in keys.items()}


def _as_read(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key: np.array(value) if isinstance(value, list) else value for key, value in metadata.items()}


def _text_keys(job: Job) -> dict[str, Any]:
    text, tokenizer, rows = job.text, job.text.tokenizer, job.checkpoint.spec.vocabulary_size
    keys: dict[str, Any]
    if isinstance(tokenizer, HuggingFaceTokenizer) and (tokenizer.is_byte_level or job.checkpoint.family is GEMMA4):
        if (splitter := tokenizer.word_splitter() if tokenizer.is_byte_level else "gemma4") is None:
            raise job.cannot("GGUF", "the tokenizer's way of splitting words")
        pieces, merges = tokenizer.pieces(), json.loads(tokenizer.state()[1])["model"]["merges"]
        keys = {"model": "gpt2" if tokenizer.is_byte_level else splitter, "pre": splitter}
        keys["merges"] = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    else:
        model = complete_sentencepiece(job, "GGUF")
        pieces = read_pieces(model)
        keys = {"model": "llama", "pre": "default", "add_space_prefix": tokenizer.adds_leading_space}
        keys["scores"] = ([piece.score for piece in pieces] + [-1000.0] * rows)[:rows]

    tokens, types = [f"[PAD{token}]" for token in range(rows)], [int(PieceType.UNUSED)] * rows
    for token, piece in enumerate(pieces[:rows]):
        is_control = piece.type != PieceType.UNKNOWN and piece.text in tokenizer.control_tokens
        is_control = is_control and piece.text not in _READ_BY_PARSERS
        types[token] = int(PieceType.CONTROL if is_control else piece.type)
        is_literal = types[token] == PieceType.USER_DEFINED and "merges" not in keys
        tokens[token] = piece.text.replace("▁", " ") if is_literal else piece.text
    keys |= {
        "tokens": tokens,
        "token_type": types,
        "add_bos_token": text.adds_bos,
        "bos_token_id": text.bos,
        "eos_token_id": text.eos,
    }
    ends = sorted(token for token in text.end_tokens if token < rows)
    keys |= {"eos_token_ids": ends or None, "eot_token_id": next((token for token in ends if token != text.eos), None)}
    keys["suppress_tokens"] = [int(token) for token in text.sampling.get("logit_bias", ())] or None
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.chat_template": text.template
    }
    sampling = {"temperature": 0.0, **text.sampling}
    for option, key in SAMPLING_KEYS.items():
        if option in sampling:
            metadata[key] = (
                np.int32(sampling[option]) if option in ("top_k", "repeat_last_n") else float(sampling[option])
            )
    return {key: value for key, value in metadata.items() if value is not None}


def _mmproj(job: Job) -> list[bytes | Written]:
    vision, images = job.checkpoint.spec.vision, job.checkpoint.images
    assert vision and images
    if (
        vision.activation != "gelu_tanh"
        or not np.isclose(images.rescale, 1 / 255)
        or (images.style == "idefics3") != images.tiles
        or (images.style == "gemma4" and (vision.rope_base, *images.mean, *images.std) != (100, 0, 0, 0, 1, 1, 1))
    ):
        raise job.cannot("GGUF", "the image encoder's activation or preprocessing")
    tensors = {name: tensor for name, tensor in job.checkpoint.tensors.items() if name.startswith(VISION)}
    stored = {}
    if images.style == "gemma3":  # llama.cpp wants it transposed, and so in no block format
        projector = tensors.pop(VISION + "projector")
        stored[gguf_vision.stored_name(VISION + "projector", images.style)] = job.recoder.to(
            projector, "f32"
        ).transposed()
    for name, tensor in _in_final_types(job, tensors).items():
        if images.style == "gemma4":
            stored[vision_names(name, vision)[1]] = gemma4.as_stored(name, tensor, job.checkpoint.spec)
            continue
        kernel = (vision.hidden_size, 3, vision.patch_size, vision.patch_size)
        stored[gguf_vision.stored_name(name, images.style)] = (
            tensor.reshaped(*kernel) if name.endswith("patches") else tensor
        )
    keys = {
        "image_size": vision.image_size,
        "patch_size": vision.patch_size,
        "embedding_length": vision.hidden_size,
        "feed_forward_length": vision.mlp_size,
        "block_count": vision.layers,
        "attention.head_count": vision.heads,
        "attention.layer_norm_epsilon": vision.norm_epsilon,
        "projection_dim": job.checkpoint.spec.hidden_size,
        "projector.scale_factor": vision.merge,
        "image_mean": list(images.mean),
        "image_std": list(images.std),
        **({"preproc_image_size": images.longest_edge} if images.longest_edge else {}),
    }
    general = {"general.type": "mmproj", "clip.has_vision_encoder": True, "clip.use_gelu": True}
    if images.style == "gemma4":
        general |= gemma4.written_vision_keys(vision, images, two_way=bool(job.checkpoint.spec.two_way))
    else:
        general["clip.projector_type"] = "mlp" if images.style == "paligemma" else images.style
    return _parts("clip", general | {f"clip.vision.{key}": value for key, value in keys.items()}, stored)


def _parts(architecture: str, metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> list[bytes | Written]:
    with tempfile.TemporaryDirectory() as folder:  # the library writes headers to files only
        writer = gguf.GGUFWriter(path := Path(folder) / "header", architecture)
        for key, value in metadata.items():
            kinds = {int: gguf.GGUFValueType.UINT32, np.int32: gguf.GGUFValueType.INT32}
            writer.add_key_value(key, value, kinds.get(type(value)) or gguf.GGUFValueType.get_type(value))
        for name, tensor in tensors.items():
            kind = gguf.GGMLQuantizationType[tensor.format.name.upper()]
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.byte_count, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()
        header = path.read_bytes()
    parts: list[bytes | Written] = [header, bytes(-len(header) % ALIGNMENT)]
    for name, tensor in tensors.items():
        parts += [Written(name, tensor, [tensor.origin]), bytes(-tensor.byte_count % ALIGNMENT)]
    return parts
