"""The tokenizer, chat template and sampling defaults in a GGUF's metadata."""

from pathlib import Path

import numpy as np

from gemmule.checkpoints import hf_text
from gemmule.checkpoints.checkpoint import sampling_defaults, text_setup
from gemmule.checkpoints.families import Family
from gemmule.checkpoints.settings import Settings
from gemmule.tokenizer.base import MissingTokenizer, TextSetup, Tokenizer
from gemmule.tokenizer.sentencepiece import from_vocabulary
from gemmule.tokenizer.sentencepiece_proto import PieceType

SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
    "repeat_last_n": "general.sampling.penalty_last_n",
}
_USE_ANOTHER = "Name the model's tokenizer.json with --tokenizer (tokenizer= in Python)."


def read_text_setup(metadata: Settings, family: Family, override: Path | None) -> TextSetup:
    template = metadata.get("tokenizer.chat_template", str)
    if override:
        path = hf_text.require_tokenizer(override)
        tokenizer, adds_bos = hf_text.read_tokenizer(path)
        template = hf_text.read_template(path.parent) or template
    else:
        with hf_text.building_tokenizer(metadata.path):
            tokenizer = _tokenizer(metadata, family)
        adds_bos = _text(metadata, "model") == "llama" or _text(metadata, "pre").startswith("llama")

    def ids(name: str) -> list[int]:
        return metadata.token_ids(f"tokenizer.ggml.{name}_token_id")

    more_ends = metadata.get("tokenizer.ggml.eos_token_ids", np.ndarray)
    suppressed = metadata.get("tokenizer.ggml.suppress_tokens", np.ndarray)
    flag = metadata.get("tokenizer.ggml.add_bos_token", bool)
    sampling = sampling_defaults(metadata.values, SAMPLING_KEYS)
    return text_setup(
        family,
        tokenizer,
        bos=next(iter(ids("bos")), tokenizer.token_id("<s>")),
        eos=next(iter(ids("eos")), tokenizer.token_id("</s>")),
        adds_bos=adds_bos if flag is None else flag,
        end_tokens=[*ids("eos"), *ids("eot"), *ids("eom"), *([] if more_ends is None else more_ends.tolist())],
        template=template,
        sampling={"temperature": 1.0} | sampling if sampling else None,
        suppressed=[] if suppressed is None else suppressed.tolist(),
    )


def _text(metadata: Settings, key: str) -> str:
    return metadata.get(f"tokenizer.ggml.{key}", str) or ""


def _tokenizer(metadata: Settings, family: Family) -> Tokenizer:
    pieces, model = metadata.get("tokenizer.ggml.tokens", list), _text(metadata, "model")
    if not pieces:
        return MissingTokenizer(str(metadata.path))

    def per_token(key: str, default: float) -> np.ndarray:
        values = metadata.get(f"tokenizer.ggml.{key}", np.ndarray)
        if values is not None and len(values) != len(pieces):
            raise metadata.invalid(f"tokenizer.ggml.{key}", f"one value for each of {len(pieces):,} tokens")
        return np.full(len(pieces), default) if values is None else values

    types = per_token("token_type", PieceType.NORMAL).astype(np.int32)
    if model == "llama":
        unknown = [
            *np.flatnonzero(types == PieceType.UNKNOWN).tolist(),
            *metadata.token_ids("tokenizer.ggml.unknown_token_id"),
        ] or [pieces.index(b"<unk>") if b"<unk>" in pieces else 0]
        space = not family.is_gemma and metadata.get("tokenizer.ggml.add_space_prefix", bool) is not False
        return from_vocabulary(pieces, per_token("scores", 0.0).astype(np.float32), types, unknown[0], space)
    if model not in ("gpt2", "gemma4"):
        raise metadata.unsupported(f"the tokenizer model {model!r}", _USE_ANOTHER)

    from gemmule.tokenizer.huggingface import WORD_SPLITTERS, from_merges

    if model == "gpt2" and _text(metadata, "pre") not in WORD_SPLITTERS:
        raise metadata.unsupported(f"the pre-tokenizer {_text(metadata, 'pre')!r}", _USE_ANOTHER)
    return from_merges(
        [piece.decode(errors="replace") for piece in pieces],
        (merge.decode(errors="replace") for merge in metadata.get("tokenizer.ggml.merges", list) or []),
        control=np.flatnonzero((types == PieceType.CONTROL) | (types == PieceType.UNKNOWN)).tolist(),
        user_defined=np.flatnonzero(types == PieceType.USER_DEFINED).tolist(),
        splitter=_text(metadata, "pre") if model == "gpt2" else None,
    )
