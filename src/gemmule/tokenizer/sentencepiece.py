"""Tokenizers run by the sentencepiece library: `tokenizer.model` files, and the same vocabularies inside GGUF."""

import struct
from collections.abc import Mapping, Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray
from sentencepiece import SentencePieceProcessor

from gemmule.tokenizer.base import SPACE_MARK, PieceFinder, Tokenizer, sentencepiece_bytes


class PieceType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, model: bytes, added: Mapping[str, int], control: Mapping[str, int] | None = None) -> None:
        """`added` tokens are matched before the model sees the text. Without `control`, the model's are used."""
        self._model = SentencePieceProcessor(model_proto=model)
        self._size: int = self._model.get_piece_size()
        self._added = dict(added)
        self._added_by_id = {token: piece for piece, token in added.items()}
        self.size = max([self._size - 1, *added.values()]) + 1
        self.adds_leading_space = "".join(self._model.encode("a", out_type=str)).startswith(SPACE_MARK)
        if control is None:
            flagged = np.flatnonzero(self._model.is_control(list(range(self._size)))).tolist()
            control = {self._model.id_to_piece(token): token for token in (*flagged, self._model.unk_id())}
        self.set_control_tokens(control)

    def set_control_tokens(self, control: Mapping[str, int]) -> None:
        self.control_tokens = control
        self._whole = {**self._added, **control}
        self._find_whole = PieceFinder(self._whole)
        self._find_ordinary = PieceFinder(self._added.keys() - control.keys())

    def encode(self, text: str) -> list[int]:
        return self._encode(text, self._find_whole)

    def encode_ordinary(self, text: str) -> list[int]:
        return self._encode(text, self._find_ordinary)

    def _encode(self, text: str, finder: PieceFinder) -> list[int]:
        tokens: list[int] = []
        for part, whole in finder.split(text):
            tokens += [self._whole[part]] if whole else self._model.encode(part)
        return tokens

    def token_id(self, piece: str) -> int | None:
        if piece in self._whole:
            return self._whole[piece]
        token: int = self._model.piece_to_id(piece)
        return token if self._model.id_to_piece(token) == piece else None

    def token_bytes(self, token: int) -> bytes:
        piece = self._added_by_id.get(token) or (self._model.id_to_piece(token) if token < self._size else "")
        return sentencepiece_bytes(piece)


def from_vocabulary(
    pieces: Sequence[bytes], scores: NDArray[np.float32], types: NDArray[np.int32], unknown: int, leading_space: bool
) -> SentencePieceTokenizer:
    """Rebuild the BPE model that a GGUF's vocabulary came from."""
    pieces, types = list(pieces), types.copy()
    control = {
        pieces[token].decode(errors="replace"): token
        for token in np.flatnonzero((types == PieceType.CONTROL) | (types == PieceType.UNKNOWN)).tolist()[::-1]
    }
    for token in np.flatnonzero(types == PieceType.USER_DEFINED).tolist():
        pieces[token] = pieces[token].replace(b" ", SPACE_MARK.encode())  # GGUF stores their spaces literally

    # The library insists on exactly one unknown piece, and on pieces that are distinct and not empty.
    types[types == PieceType.UNKNOWN] = PieceType.CONTROL
    types[unknown] = PieceType.UNKNOWN
    aliases = {}
    if len(distinct := set(pieces)) < len(pieces) or b"" in distinct:
        seen = {b""}
        for token, piece in enumerate(pieces):
            if piece in seen:
                aliases[token] = piece.decode(errors="replace")
                pieces[token], types[token] = b"<duplicate %d>" % token, PieceType.CONTROL
            seen.add(piece)

    byte_fallback = bool((types == PieceType.BYTE).any())
    tokenizer = SentencePieceTokenizer(_model_proto(pieces, scores, types, byte_fallback, leading_space), {}, control)
    tokenizer._added_by_id |= aliases
    return tokenizer


def _model_proto(
    pieces: Sequence[bytes], scores: NDArray[np.float32], types: NDArray[np.int32], byte_fallback: bool, space: bool
) -> bytes:
    """sentencepiece's ModelProto, written directly: the protobuf package takes seconds for 262,144 pieces."""
    tails = np.zeros(len(pieces), [("score_tag", "u1"), ("score", "<f4"), ("type_tag", "u1"), ("type", "u1")])
    tails["score_tag"], tails["score"], tails["type_tag"], tails["type"] = 0x15, scores, 0x18, types
    heads = {
        size: b"\x0a" + _varint(1 + len(_varint(size)) + size + tails.itemsize) + b"\x0a" + _varint(size)
        for size in set(map(len, pieces))
    }
    parts = [b""] * (3 * len(pieces))
    parts[0::3] = [heads[size] for size in map(len, pieces)]
    parts[1::3] = pieces
    parts[2::3] = tails.view(f"V{tails.itemsize}").tolist()
    trainer = b"\x18\x02\x98\x02" + struct.pack("?", byte_fallback)  # model_type = BPE, byte_fallback
    normalizer = b"\x18" + struct.pack("?", space) + b"\x20\x00"  # add_dummy_prefix, remove_extra_whitespaces = false
    return b"".join([*parts, b"\x12", _varint(len(trainer)), trainer, b"\x1a", _varint(len(normalizer)), normalizer])


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
