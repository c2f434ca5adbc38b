"""A whole checkpoint after `quantize` in one file, so that the next start needs neither the work nor the source.

It is MAGIC, the blobs at multiples of 64 bytes, a JSON index, and the index's length and CRC-32.
"""

import contextlib
import dataclasses
import json
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.families import FAMILIES
from gemmule.checkpoints.files import CACHE_MAGIC, MAX_TEXT_FILE_BYTES, WeightFile, damaged, parse_json_object
from gemmule.codecs.formats import FORMATS
from gemmule.codecs.recoding import check_finite
from gemmule.codecs.tensor import Tensor
from gemmule.core.atomic import replacing
from gemmule.core.errors import UnsupportedError
from gemmule.core.spec import AttentionSpec, ExpertsSpec, ImageSetup, LayerSpec, ModelSpec, RopeSpec, VisionSpec
from gemmule.tokenizer.base import MissingTokenizer, TextSetup, Tokenizer

VERSION = 1

_TRAILER = struct.Struct("<QI")
_MODEL_SUFFIXES = (".json", ".safetensors", ".model", ".jinja", ".gguf", ".sbs", ".spm")


def stamp(places: Sequence[str], cache: Path) -> dict[str, list[int]]:
    """The size and time of each of a model's files, among these files and folders."""
    stamps = {}
    for place in map(Path, places):
        files = [path for path in place.iterdir() if path.suffix in _MODEL_SUFFIXES] if place.is_dir() else [place]
        for path in files:
            with contextlib.suppress(OSError):
                if path.resolve() != cache.resolve():
                    stamps[str(path)] = [path.stat().st_size, path.stat().st_mtime_ns]
    return stamps


def write_cache(path: Path, checkpoint: Checkpoint, recipe: Mapping[str, Any]) -> None:
    places, text = [str(place.absolute()) for place in checkpoint.places], checkpoint.load_text()
    state, model = text.tokenizer.state()
    index: dict[str, Any] = {
        "version": VERSION,
        "recipe": recipe,
        "places": places,
        "stamp": stamp(places, path),
        "family": checkpoint.family.name,
        "tuned": checkpoint.tuned,
        "tuned_is_guess": checkpoint.tuned_is_guess,
        "vision_fault": checkpoint.vision_fault,
        "spec": dataclasses.asdict(checkpoint.spec),
        "images": checkpoint.images and dataclasses.asdict(checkpoint.images),
        "text": {
            **vars(text),
            "tokenizer": state,
            "end_tokens": sorted(text.end_tokens),
            "sampling": dict(text.sampling),
        },
    }
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(CACHE_MAGIC)
        entries: dict[int, dict[str, Any]] = {}
        for tensor in checkpoint.tensors.values():
            entries[id(tensor)] = entries.get(id(tensor)) or _write_tensor(file, tensor)
        index["tensors"] = {name: entries[id(tensor)] for name, tensor in checkpoint.tensors.items()}
        index["tokenizer"] = [file.tell(), file.write(model), zlib.crc32(model)]
        encoded = json.dumps(index).encode()
        file.write(encoded + _TRAILER.pack(len(encoded), zlib.crc32(encoded)))


def _write_tensor(file: BinaryIO, tensor: Tensor) -> dict[str, Any]:
    file.write(bytes(-file.tell() % 64))
    start, checksum = file.tell(), 0
    for _, slab in tensor.slabs():
        check_finite(tensor, slab)
        file.write(slab.data)
        checksum = zlib.crc32(slab.data, checksum)
    described = {"shape": tensor.shape, "format": tensor.format.name, "shift": tensor.shift, "scale": tensor.scale}
    return described | {"start": start, "checksum": checksum}


def is_cache(file: WeightFile) -> bool:
    """Whole or damaged: either end may tell. An empty file has nothing to lose."""
    return CACHE_MAGIC.startswith(file.head(len(CACHE_MAGIC))) or _encoded_index(file) is not None


def _encoded_index(file: WeightFile) -> bytes | None:
    if (end := file.size - _TRAILER.size) < 0:
        return None
    size, checksum = _TRAILER.unpack(file.read(end, _TRAILER.size).tobytes())
    if not 0 < size <= min(MAX_TEXT_FILE_BYTES, end):
        return None
    encoded = file.read(end - size, size).tobytes()
    return encoded if zlib.crc32(encoded) == checksum else None


def read_index(file: WeightFile) -> dict[str, Any]:
    if file.head(len(CACHE_MAGIC)) != CACHE_MAGIC or (encoded := _encoded_index(file)) is None:
        raise damaged(file.path, "it does not start and end as a weights cache does")
    if (index := parse_json_object(file.path, encoded)).get("version") != VERSION:
        raise UnsupportedError(f"{file.path} was written by a later gemmule. Upgrade, or load the model's source.")
    return index


def read_cache(file: WeightFile, index: Mapping[str, Any], check: bool) -> Checkpoint:
    """With `check`, every byte is tested against its checksum first."""
    try:
        by_start: dict[int, Tensor] = {}
        for name, entry in index["tensors"].items():
            if entry["start"] not in by_start:
                tensor = file.tensor(name, tuple(entry["shape"]), FORMATS[entry["format"]], entry["start"])
                by_start[entry["start"]] = dataclasses.replace(tensor, shift=entry["shift"], scale=entry["scale"])
                if check and _checksum(tensor) != entry["checksum"]:
                    raise damaged(file.path, f"the tensor {name} fails its checksum")
        tensors = {name: by_start[entry["start"]] for name, entry in index["tensors"].items()}
        start, size, checksum = index["tokenizer"]
        if zlib.crc32(model := file.read(start, size).tobytes()) != checksum:
            raise damaged(file.path, "its tokenizer fails its checksum")
        spec, text = _spec(index["spec"]), index["text"]
        if any(tensors[name].shape != shape for name, shape in spec.weight_shapes().items()):
            raise damaged(file.path, "its tensors do not fit its config")
        images = ImageSetup(**_with_tuples(index["images"])) if index["images"] else None
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(file.path, f"its index is malformed ({error})") from error

    def load_text() -> TextSetup:
        tokenizer = _tokenizer(text["tokenizer"], model, file.path)
        return TextSetup(**text | {"tokenizer": tokenizer, "end_tokens": frozenset(text["end_tokens"])})

    family, fault, guess = FAMILIES[index["family"]], index["vision_fault"], index.get("tuned_is_guess", False)
    return Checkpoint(file.path, "cache", family, spec, tensors, load_text, index["tuned"], images, fault, guess)


def _checksum(tensor: Tensor) -> int:
    checksum = 0
    for _, slab in tensor.slabs():
        checksum = zlib.crc32(slab.data, checksum)
    return checksum


def _with_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}


def _spec(values: Any) -> ModelSpec:
    def layer(fields: Any) -> LayerSpec:
        rope = RopeSpec(**_with_tuples(fields["attention"]["rope"]))
        experts = ExpertsSpec(**fields["experts"]) if fields.get("experts") else None
        if fields["attention"].pop("blocks_override_window", False):  # the earlier name of this choice
            fields["attention"]["blocks"] = "override"
        attention = AttentionSpec(**fields["attention"] | {"rope": rope})
        return LayerSpec(**fields | {"attention": attention, "experts": experts})

    vision = values["vision"] and VisionSpec(**values["vision"])
    return ModelSpec(**values | {"layers": tuple(map(layer, values["layers"])), "vision": vision})


def _tokenizer(state: Mapping[str, Any], model: bytes, path: Path) -> Tokenizer:
    from gemmule.tokenizer import huggingface, sentencepiece

    if state["kind"] == "sentencepiece":
        aliases = {int(token): piece for token, piece in state["aliases"].items()}
        return sentencepiece.SentencePieceTokenizer(model, state["added"], state["control"], aliases)
    return huggingface.from_json(model.decode()) if state["kind"] == "json" else MissingTokenizer(str(path))
