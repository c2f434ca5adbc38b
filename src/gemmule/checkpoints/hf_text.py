"""The tokenizer, chat template and generation config of a Hugging Face folder."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gemmule.checkpoints.checkpoint import sampling_defaults, text_setup
from gemmule.checkpoints.families import Family
from gemmule.checkpoints.files import damaged, read_bytes, read_text
from gemmule.checkpoints.hf_config import text_config
from gemmule.checkpoints.settings import Settings
from gemmule.core.errors import GemmuleError, ModelFileError
from gemmule.tokenizer.base import MissingTokenizer, TextSetup, Tokenizer
from gemmule.tokenizer.sentencepiece import SentencePieceTokenizer

SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
SENTENCEPIECE_FILES = ("tokenizer.model", "tokenizer.spm")
TOKENIZER_FILES = ("tokenizer.json", *SENTENCEPIECE_FILES)  # fine-tunes update the first, so it comes first
SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)


def find_tokenizer(place: Path) -> Path | None:
    candidates = [place / name for name in TOKENIZER_FILES] if place.is_dir() else [place]
    return next((path for path in candidates if path.exists()), None)


def require_tokenizer(place: Path) -> Path:
    if (path := find_tokenizer(place)) is None:
        raise ModelFileError(f"No tokenizer at {place}. Name a tokenizer.json, a tokenizer.model, or their folder.")
    return path


@contextmanager
def building_tokenizer(path: Path) -> Iterator[None]:
    """The libraries raise plain exceptions, and tokenizers even a Rust panic, which is no `Exception`."""
    try:
        yield
    except (GemmuleError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        raise damaged(path, f"its tokenizer cannot be built ({str(error)[:200]})") from error


def read_tokenizer(path: Path) -> tuple[Tokenizer, bool]:
    """The tokenizer, and whether it puts a BOS before a text by itself."""
    content = read_bytes(path)
    with building_tokenizer(path):
        # A SentencePiece model starts with a piece's tag and length, and then the tag of its text.
        if content[0:3:2] != b"\n\n":
            from gemmule.tokenizer.huggingface import from_json

            fast = from_json(read_text(path))
            return fast, bool(fast.leading_tokens())

        listed = _tokenizer_settings(path.parent).get("added_tokens_decoder", dict) or {}
        added = {entry["content"]: int(token) for token, entry in listed.items()}
        extra = Settings.read(path.parent / "added_tokens.json", optional=True).values
        special = {entry["content"]: int(token) for token, entry in listed.items() if entry.get("special")}
        return sentencepiece_tokenizer(content, {**extra, **added}, special), True


def sentencepiece_tokenizer(model: bytes, added: Mapping[str, int], special: Mapping[str, int]) -> Tokenizer:
    """Gemma's own model types its turn markers as ordinary pieces."""
    tokenizer = SentencePieceTokenizer(model, added)
    turns = {piece: token for piece in ("<start_of_turn>", "<end_of_turn>") if (token := tokenizer.token_id(piece))}
    tokenizer.set_control_tokens({**tokenizer.control_tokens, **turns, **special})
    return tokenizer


def _tokenizer_settings(folder: Path) -> Settings:
    fallback = Settings.read(folder / "special_tokens_map.json", optional=True)
    return Settings.read(folder / "tokenizer_config.json", optional=True).with_defaults(fallback.values)


def read_template(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    for settings in (_tokenizer_settings(folder), Settings.read(folder / "chat_template.json", optional=True)):
        if isinstance(named := settings.values.get("chat_template"), list):
            defaults = [entry for entry in named if isinstance(entry, dict) and entry.get("name") == "default"]
            return Settings(settings.path, defaults[0] if defaults else {}).get("template", str)
        if template := settings.get("chat_template", str):
            return template
    return None


def read_text_setup(folder: Path, config: Settings, family: Family, override: Path | None) -> TextSetup:
    path = require_tokenizer(override) if override else find_tokenizer(folder)
    tokenizer, adds_bos = read_tokenizer(path) if path else (MissingTokenizer(str(folder)), False)
    settings = _tokenizer_settings(path.parent if path else folder)
    generation = Settings.read(folder / "generation_config.json", optional=True)
    configs = (generation, config, text_config(config))

    def special(name: str, usual: str) -> int | None:
        entry: Any = settings.values.get(f"{name}_token")
        piece = entry.get("content") if isinstance(entry, dict) else entry
        named = tokenizer.token_id(piece) if isinstance(piece, str) else None
        numbered = (token for source in configs for token in source.token_ids(f"{name}_token_id"))
        return named if named is not None else next(numbered, tokenizer.token_id(usual))

    flag = settings.get("add_bos_token", bool)
    return text_setup(
        family,
        tokenizer,
        bos=special("bos", "<s>"),
        eos=special("eos", "</s>"),
        adds_bos=adds_bos if flag is None else flag,
        end_tokens=[token for source in configs for token in source.token_ids("eos_token_id")],
        template=(read_template(path.parent) if path and override else None) or read_template(folder),
        sampling=_sampling(generation) if generation.values else None,
        suppressed=generation.token_ids("suppress_tokens"),
    )


def _sampling(generation: Settings) -> dict[str, float]:
    options = sampling_defaults(generation.values, {name: name for name in SAMPLING_OPTIONS})
    return {"temperature": 1.0} | options if generation.get("do_sample", bool) else options | {"temperature": 0.0}
