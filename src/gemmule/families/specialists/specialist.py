"""What a specialist brings, and what it is known by."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gemmule.chat.format import ChatFormat
from gemmule.chat.judge import Judge
from gemmule.core.capabilities import Capabilities
from gemmule.families.family import Family
from gemmule.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class Evidence:
    """What a model's files hold. The functions may be slow."""

    name: str  # as the user gave it
    folder: Path | None  # if it is a Hugging Face folder
    template: Callable[[], str | None]
    tokenizer: Callable[[], Tokenizer]

    def has_pieces(self, *pieces: str) -> bool:
        return all(self.tokenizer().token_id(piece) is not None for piece in pieces)

    def is_called(self, word: str) -> bool:
        """The last resort, since files get renamed."""
        return word in re.sub(r"[^a-z0-9]", "", Path(self.name).name.lower())


@dataclass(frozen=True, kw_only=True)
class Specialist:
    decoder: Family
    recognises: Callable[[Evidence], bool]
    chat: type[ChatFormat]
    gains: Capabilities = frozenset()
    loses: Capabilities = frozenset()
    judge: Callable[[Evidence], Judge] | None = None
