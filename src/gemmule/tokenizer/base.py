"""What every tokenizer offers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gemmule.core.errors import ModelFileError

SPACE_MARK = "▁"
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer(ABC):
    size: int
    control_tokens: Mapping[str, int]  # they stand for no text
    adds_leading_space: bool = False

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Control tokens in the text become their ids. Nothing is added."""

    @abstractmethod
    def encode_ordinary(self, text: str) -> list[int]:
        """Control tokens in the text are spelled out."""

    @abstractmethod
    def token_id(self, piece: str) -> int | None: ...

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 that a token stands for, which may be part of a character. Empty for an id past the last."""

    @abstractmethod
    def state(self) -> tuple[dict[str, Any], bytes]:
        """What it takes to build this tokenizer again: values for JSON, and its library's own file."""


class MissingTokenizer(Tokenizer):
    """Lets a model without a tokenizer still work on token ids."""

    def __init__(self, source: str) -> None:
        self.size, self.control_tokens = 0, {}
        self.message = (
            f"{source} has no tokenizer, so it takes and gives token ids only. "
            "Name its tokenizer.json, tokenizer.model or tokenizer.spm with --tokenizer (tokenizer= in Python)."
        )

    def encode(self, text: str) -> list[int]:
        raise ModelFileError(self.message)

    encode_ordinary = encode

    def token_id(self, piece: str) -> int | None:
        return None

    def token_bytes(self, token: int) -> bytes:
        return b""

    def state(self) -> tuple[dict[str, Any], bytes]:
        return {"kind": None}, b""


@dataclass(frozen=True)
class TextSetup:
    """Everything that a checkpoint says about text."""

    tokenizer: Tokenizer
    bos: int | None
    eos: int | None
    adds_bos: bool  # to raw prompts
    chats_need_bos: bool  # even if the template writes none
    end_tokens: frozenset[int]
    template: str | None
    sampling: Mapping[str, Any]
    system: str | None = None  # for chats that bring none


class PieceFinder:
    """Finds any of thousands of strings, longest first. One regular expression of them all is slow to compile."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self._pieces = frozenset(pieces) - {""}
        self._lengths = sorted({len(piece) for piece in self._pieces}, reverse=True)
        starts = "".join({re.escape(piece[0]) for piece in self._pieces})
        self._start = re.compile(f"[{starts}]" if starts else "(?!)")

    def split(self, text: str) -> Iterator[tuple[str, bool]]:
        """The text in non-empty parts, each with whether it is one of the strings."""
        done = 0
        for candidate in self._start.finditer(text):
            if (at := candidate.start()) < done:
                continue
            for length in self._lengths:
                if (piece := text[at : at + length]) in self._pieces:
                    if at > done:
                        yield text[done:at], False
                    yield piece, True
                    done = at + len(piece)
                    break
        if done < len(text):
            yield text[done:], False


def sentencepiece_bytes(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace(SPACE_MARK, " ").encode()
