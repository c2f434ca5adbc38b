"""sentencepiece's ModelProto, read and written directly: the protobuf package takes seconds for 262,144 pieces."""

import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class PieceType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Piece(NamedTuple):
    text: str
    score: float
    type: int


def bpe_model(
    pieces: Sequence[bytes], scores: NDArray[np.float32], types: NDArray[np.int32], byte_fallback: bool, space: bool
) -> bytes:
    trainer = b"\x18\x02\x98\x02" + struct.pack("?", byte_fallback)  # model_type = BPE, byte_fallback
    normalizer = b"\x18" + struct.pack("?", space) + b"\x20\x00"  # add_dummy_prefix, remove_extra_whitespaces = false
    specs = b"\x12" + _varint(len(trainer)) + trainer + b"\x1a" + _varint(len(normalizer)) + normalizer
    return _encode_pieces(pieces, scores, types) + specs


def append_pieces(model: bytes, pieces: Sequence[Piece]) -> bytes:
    """A repeated field may go on anywhere in a message."""
    texts, scores, types = zip(*pieces, strict=True)
    return model + _encode_pieces([text.encode() for text in texts], np.array(scores), np.array(types))


def _encode_pieces(pieces: Sequence[bytes], scores: NDArray[np.float32], types: NDArray[np.int32]) -> bytes:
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
    return b"".join(parts)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def read_pieces(model: bytes) -> list[Piece]:
    pieces = []
    for number, message in _fields(model):
        if number == 1:
            fields = dict(_fields(message))
            (score,) = struct.unpack("<f", fields.get(2, bytes(4)))
            pieces.append(Piece(fields[1].decode(errors="replace"), score, fields.get(3, b"\x01")[0]))
    return pieces


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field's number and bytes, for the wire types and the small field numbers that models use."""
    at = 0
    while at < len(message):
        number, wire_type = divmod(message[at], 8)
        start = at = at + 1
        if wire_type == 5:
            at += 4
        else:
            value = shift = 0
            while True:
                value, shift, at = value | (message[at] & 127) << shift, shift + 7, at + 1
                if message[at - 1] < 128:
                    break
            if wire_type == 2:
                start, at = at, at + value
        yield number, message[start:at]
