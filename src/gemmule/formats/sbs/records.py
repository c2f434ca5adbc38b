"""The records of a .sbs file: 32-bit words with no tags, in the order of these classes' fields.

Fields are only ever appended, so a record that ends early has the defaults, and surplus words are skipped.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")
MAX_ITEMS = 65536


@dataclass(frozen=True)
class TensorRecord:
    name: str = ""
    type: int = 0
    element_bytes: int = 0
    elements: int = 0
    rows: int = 0
    columns: int = 0
    scale: float = 1.0
    stride: int = 0


@dataclass(frozen=True)
class LayerRecord:
    model_dim: int = 0
    griffin_dim: int = 0
    ff_hidden_dim: int = 0
    heads: int = 0
    kv_heads: int = 0
    qkv_dim: int = 0
    conv1d_width: int = 0
    ff_biases: int = 0
    softmax_attn_output_biases: int = 0
    optimized_gating: int = 1
    post_norm: int = 0
    type: int = 0
    activation: int = 0
    post_qk: int = 0
    use_qk_norm: int = 0


@dataclass(frozen=True)
class VitRecord:
    model_dim: int = 0
    seq_len: int = 0
    num_scales: int = 0
    patch_width: int = 14
    image_size: int = 224
    layers: list[LayerRecord] = field(default_factory=list)
    pool_dim: int = 1


@dataclass(frozen=True)
class ModelRecord:
    version: int = 1
    display_name: str = ""
    model: int = 0
    wrapping: int = 0
    weight: int = 0
    num_layers: int = 0
    model_dim: int = 0
    vocab_size: int = 0
    max_seq_len: int = 0
    num_tensor_scales: int = 0
    att_cap: float = 0.0
    final_cap: float = 0.0
    absolute_pe: int = 0
    use_local_attention: int = 0
    query_scale: int = 0
    layers: list[LayerRecord] = field(default_factory=list)
    windows: list[int] = field(default_factory=list)
    norm_num_groups: int = 1
    vit: VitRecord = field(default_factory=VitRecord)
    pool_dim: int = 1
    eos_id: int = 1
    secondary_eos_id: int = 1
    scale_base_names: list[str] = field(default_factory=list)


_types: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def encode(value: Any, kind: Any = None) -> bytes:
    if is_dataclass(value):
        body = b"".join(encode(getattr(value, name), hint) for name, hint in _types(type(value)).items())
        return encode(len(body) // 4) + body
    if isinstance(value, list):
        return encode(len(value)) + b"".join(map(encode, value))
    if isinstance(value, str):
        words = -(-len(value) // 4)
        return encode(words) + value.encode("ascii").ljust(4 * words, b"\0")
    return struct.pack("<f" if kind is float else "<I", value)


def decode_all(data: bytes, kind: type[T]) -> list[T]:
    """Records that follow one another to the end. Raises ValueError."""
    words = _Words(memoryview(data))
    records = []
    while words.rest:
        records.append(words.value(kind))
    return records


@dataclass
class _Words:
    rest: memoryview

    def take(self, count: int) -> memoryview:
        if 4 * count > len(self.rest):
            raise ValueError("a field runs past the end of its record")
        taken, self.rest = self.rest[: 4 * count], self.rest[4 * count :]
        return taken

    def value(self, kind: Any) -> Any:
        (word,) = struct.unpack("<f" if kind is float else "<I", self.take(1))
        if kind in (int, float):
            return word
        if kind is str:
            return bytes(self.take(word)).rstrip(b"\0").decode("ascii")
        if get_origin(kind) is list:
            if word > MAX_ITEMS:
                raise ValueError(f"a list claims {word:,} items")
            return [self.value(get_args(kind)[0]) for _ in range(word)]
        inner = _Words(self.take(word))
        return kind(**{each.name: inner.value(_types(kind)[each.name]) for each in fields(kind) if inner.rest})
